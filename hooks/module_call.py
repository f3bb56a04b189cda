"""What is kept of a module's call, to count its FLOPs when the step is over."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..compat.patching import never_compiled_alone
from .batch import Batch


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One forward call. Recomputation adds none."""

    module: nn.Module
    batch: Batch
    source: Sequence[int]
    """The shape of its first floating-point input; empty if it has none."""
    result: Sequence[int]
    """Likewise for its output."""
    source_requires_grad: bool = False
    reached: int = 0
    """How many backward passes have come to its output. Inside a compiled graph, 1 if that requires a gradient."""
    compiled: bool = False
    unreadable: str | None = None
    """Why some work at this point of the step cannot be counted."""

    @never_compiled_alone
    def reach(self, _: Any) -> None:
        """An autograd hook."""
        self.reached += 1
