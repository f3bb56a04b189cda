"""Facts about number formats."""

from typing import NamedTuple


class OutputRanges(NamedTuple):
    """The largest finite value of the dtype of each block's output."""

    by_block: dict[str, float]


class Rate(NamedTuple):
    """The step's learning rate, the highest of any rank. While it rises, outputs may grow faster."""

    value: float
