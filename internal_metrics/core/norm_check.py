"""Compare our gradient norm with the trainer's own, where it logs one."""

import math
from collections.abc import Callable, Iterable

from torch import Tensor

from ..steps import Step

_TOLERANCE = 0.05  # a trainer's norm may be summed in bfloat16
_MOST_HELD = 1024


class NormCheck:
    """Either number of a step may come first. It lives on our own thread, since it waits for the device."""

    def __init__(self, advise: Callable[[str, str], None]) -> None:
        self._advise = advise
        self._ours: dict[int, float] = {}
        self._theirs: dict[int, float] = {}

    def add_ours(self, steps: Iterable[Step]) -> None:
        """Steps that have been reduced."""
        self._ours = {step.number: step.history["grad_norm"] for step in steps if "grad_norm" in step.history}
        self._compare()
        self._theirs.clear()

    def add_theirs(self, step: int, norm: Tensor | float) -> None:
        """What the trainer logged for a step."""
        if len(self._theirs) < _MOST_HELD:
            self._theirs[step] = float(norm)
        self._compare(step)

    def _compare(self, *steps: int) -> None:
        for step in steps or sorted(self._theirs):
            ours, theirs = self._ours.get(step, math.nan), self._theirs.get(step, math.nan)
            if math.isfinite(ours + theirs) and theirs > 0 and not math.isclose(ours, theirs, rel_tol=_TOLERANCE):
                self._advise(
                    f"at step {step} our gradient norm is {ours:.4g}, and the trainer's is {theirs:.4g}. Ours is "
                    "over all of the model's parameters, without the loss scale and before clipping. If the trainer's "
                    "is too, something changes the gradients after backward: call monitor.read_gradients() after that",
                    "the trainer's norm",
                )
