"""Tell a plain loop's checkpoints from whatever else it gives to `torch.save`."""

import collections
import contextlib
import itertools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

_DEEPEST, _WIDEST = 3, 64


class Saved(NamedTuple):
    """A checkpoint's file, as it was just after the save."""

    path: str
    inode: int
    step: int

    def renamed_to(self) -> str | None:
        """Careful scripts save under a temporary name."""
        with contextlib.suppress(OSError):
            if not os.path.exists(self.path):
                with os.scandir(os.path.dirname(self.path)) as entries:
                    return next((entry.path for entry in entries if entry.inode() == self.inode), None)
        return None


def path_of(target: Any) -> str | None:
    """Of a path or an open file. None for a buffer."""
    name = target if isinstance(target, str | bytes | os.PathLike) else getattr(target, "name", None)
    return os.path.realpath(os.fsdecode(name)) if isinstance(name, str | bytes | os.PathLike) else None


def holds_the_weights(value: Any, model: nn.Module, depth: int = _DEEPEST) -> bool:
    """Whether it has the model, or a state dict with a tensor for each of the model's trainable parameters.

    Wrappers and adapters change the names, and FSDP the shapes, so either will do.
    """
    if isinstance(value, nn.Module):
        return any(part is model for part in value.modules())
    if isinstance(value, Mapping):
        tensors = {key: part for key, part in value.items() if isinstance(key, str) and isinstance(part, Tensor)}
        if tensors and _matches(tensors, model):
            return True
        value = list(itertools.islice(value.values(), _WIDEST))
    is_container = depth > 0 and isinstance(value, list | tuple)
    return is_container and any(holds_the_weights(part, model, depth - 1) for part in value[:_WIDEST])


def _matches(tensors: dict[str, Tensor], model: nn.Module) -> bool:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if any(
        hasattr(module, "_fsdp_wrapped_module") or hasattr(module, "ds_grads_remaining") for module in model.modules()
    ):
        leaves = {name.rpartition(".")[2] for name, _ in model.named_modules() if name}
        return len(tensors) >= len(trained) and all(
            not leaves.isdisjoint(key.split(".")) for key in tensors if "." in key
        )
    shapes = collections.Counter(parameter.shape for parameter in trained)
    return bool(trained) and shapes <= collections.Counter(tensor.shape for tensor in tensors.values())
