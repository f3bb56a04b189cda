"""transformers' own tensor and expert parallelism."""

from typing import Any

from torch import nn

from ..hooks.discovery.wrappers import unwrap
from .base import Adapter


class Transformers(Adapter):
    """Knows the mesh that `from_pretrained` sharded a model over."""

    def mesh(self) -> Any:
        return transformers_mesh(unwrap(self.model))


def transformers_mesh(model: nn.Module) -> Any:
    """The mesh that transformers sharded a model over, or None."""
    return getattr(model, "_device_mesh", None)
