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
        self._have_differed: Tensor | bool = False  # whether the micro-batches' divisors have, in any step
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
        return total * (weight.to(device) if isinstance(weight, Tensor) else weight), not is_known or any(
            root.is_scale_guessed for root in roots
        )

    def _weight(self, factors: list[float | Tensor], count: int) -> tuple[Tensor | float, bool]:
        numbers = [factor for factor in factors if not isinstance(factor, Tensor)]
        if tensors := [factor for factor in factors if isinstance(factor, Tensor)]:
            if numbers or len({factor.data_ptr() for factor in tensors}) == 1:
                return 1 / count if numbers else 1.0, count == 1 or not numbers
            # Copies of the whole step's count of tokens are always equal, and the micro-batches' own counts may be.
            values = torch.cat([factor.detach().reshape(1) for factor in tensors])
            self._have_differed = (values != values[0]).any() | self._have_differed
            return torch.where(self._have_differed, 1 / count, 1.0), False
        if math.isclose(sum(numbers), 1):
            self._counts.add(count)
            return 1.0, True
        if len(set(numbers)) > 1:
            return 1 / count, False
        if any(math.isclose(numbers[0] * known, 1) for known in (1, *self._counts)):  # also an epoch's last few
            return 1 / (count * numbers[0]), True
        return 1.0, count == 1
