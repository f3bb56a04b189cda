"""A step's loss, from what its backward passes began with."""

import math

import torch
from torch import Tensor

from ..compat.loss_graph import Root
from ..signals.table import mean


class BackwardLoss:
    """The mean loss of a step's micro-batches, whether or not the loop has divided each by their number."""

    def __init__(self) -> None:
        self._counts: set[int] = set()  # of micro-batches, by which the loop is known to divide
        self.clear()

    def clear(self) -> None:
        """The step is over."""
        self._roots: dict[int, list[Root]] = {}

    def add(self, root: Root, forwards: int) -> None:
        """Passes with no forward pass between them are terms of one micro-batch's loss."""
        self._roots.setdefault(forwards, []).append(root)

    def total(self, device: torch.device) -> tuple[Tensor | float, bool] | None:
        """The loss, and whether it may be only a multiple of what the loop would call its loss."""
        if not self._roots:
            return None
        roots = [root for terms in self._roots.values() for root in terms]
        factors, count = [terms[0].factor for terms in self._roots.values()], len(self._roots)
        total = mean([root.value for root in roots], device) * len(roots)
        weight, is_known = self._weight(factors, count)
        return total * weight, not is_known or any(root.is_scale_guessed for root in roots)

    def _weight(self, factors: list[float | Tensor], count: int) -> tuple[float, bool]:
        numbers = [factor for factor in factors if not isinstance(factor, Tensor)]
        if len(numbers) < count:  # the count of the whole step's tokens, or each micro-batch's own
            is_shared = not numbers and len({factor.data_ptr() for factor in factors}) == 1  # type: ignore[union-attr]
            return 1.0 if is_shared else 1 / count, True
        if math.isclose(sum(numbers), 1):
            self._counts.add(count)
            return 1.0, True
        if len(set(numbers)) > 1:
            return 1 / count, False
        if any(math.isclose(numbers[0] * known, 1) for known in (1, *self._counts)):  # also an epoch's last few
            return 1 / (count * numbers[0]), True
        return 1.0, count == 1
