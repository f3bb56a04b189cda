"""The questions that an engine can answer about a run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat.patching import Patches
from .shards import Gradient, Place, Shard
from .topology import Topology

LossScales = Callable[[Any], Tensor | float]
"""From `Shard.parameter` to the factor that is on its gradient now."""
GradientReader = Callable[[Shard], Gradient | None]


class Setup(NamedTuple):
    """What the user gave to the monitor."""

    model: nn.Module
    """With its wrappers."""
    optimizers: list[Any]
    """Each is followed by those that it wraps."""
    scaler: Any


class Adapter:
    """All that we know of one engine. Override the methods for which it differs from plain PyTorch.

    Every run builds every adapter. So an adapter does not import its engine, and where that is not in use, it gives
    the same answers as this class.
    """

    def __init__(self, setup: Setup) -> None:
        self.model = setup.model

    def mesh(self) -> Any:
        """The `DeviceMesh` over all ranks, if the engine keeps one."""
        return None

    def parameter_meshes(self) -> Mapping[Place, Any]:
        """For parameters that it has sharded over data-parallel ranks, the mesh that each had before, or None."""
        return {}

    def compute_device(self) -> torch.device | None:
        """Where the forward pass runs, if the engine may keep the parameters elsewhere."""
        return None

    def shards(self, topology: Topology) -> Mapping[Place, Shard | None]:
        """The shards that the engine keeps apart from the modules. None hides a parameter that it has added."""
        return {}

    def shard_of(self, parameter: Any, topology: Topology, ranks: int) -> Shard | None:
        """This rank's part of a module's parameter, if the engine has cut it. `ranks` ranks hold it between them."""
        return None

    def master_of(self, shard: Shard) -> Shard | None:
        """This rank's part of the float32 copy that the optimizer updates, if the engine keeps one."""
        return None

    def optimizers(self) -> Iterable[Any]:
        """The optimizers that the engine owns."""
        return ()

    @property
    def finishes_gradients(self) -> bool:
        """Whether gradients can be read only when `watch_gradients` says so, and not as a backward pass ends."""
        return False

    def watch_gradients(self, patches: Patches, on_final: Callable[[], object]) -> bool:
        """Until the patches close, call `on_final` when the engine has finished the gradients. False if that fails."""
        return True

    def watch_replays(self, patches: Patches, on_replay: Callable[[], object]) -> None:
        """Until the patches close, call `on_replay` when recorded work runs without our hooks."""

    def gradient_reader(self) -> GradientReader | None:
        """How to find the gradients that have just become final, if `Shard.gradient` cannot."""
        return None

    def loss_scales(self) -> LossScales | None:
        """The loss scale on the gradients, if the engine applies one. It must not wait for the device."""
        return None

    @property
    def scales_loss(self) -> bool:
        """Whether overflowing gradients are routine: their steps are skipped, and the loss scale is lowered."""
        return False


def with_wrapped(optimizer: Any) -> list[Any]:
    """An optimizer and those that it wraps, from the outside in."""
    return [] if optimizer is None else [optimizer, *with_wrapped(vars(optimizer).get("optimizer"))]
