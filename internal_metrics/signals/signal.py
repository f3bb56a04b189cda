"""`Signal`: how a metric declares a number that it measures."""

from enum import Enum
from typing import NamedTuple


class Reduce(Enum):
    """How two values become one, over layer calls, micro-batches and ranks. NaN stays NaN."""

    SUM = "sum"
    MAX = "max"
    ARGMAX = "argmax"
    """As MAX. Each element also comes back with "<name> rank", the highest rank that has it, and "<name> ties", the
    number of ranks that have it."""
    LOCAL = "local"
    """Summed on this rank, and not over ranks."""

    @property
    def keeps_largest(self) -> bool:
        """Whether it is one of the two maxima."""
        return self is Reduce.MAX or self is Reduce.ARGMAX


class When(Enum):
    """Which steps have a value."""

    SAMPLED = "sampled"
    EVERY_STEP = "every step"
    RECENT_STEPS = "recent steps"
    """A sum of every step that may be dropped for older steps, as the per-block values are."""


class Signal(NamedTuple):
    """A number, or one for each head, expert or block. All ranks of a pipeline stage declare the same signals."""

    name: str
    reduce: Reduce = Reduce.SUM
    when: When = When.SAMPLED
    size: int = 1
    layer: str = ""
    """For a sampled signal. "" is the whole model."""

    @property
    def names_of_results(self) -> list[str]:
        """What a metric gets back for it."""
        return [self.name, *(f"{self.name} {part}" for part in ("rank", "ties") if self.reduce is Reduce.ARGMAX)]


class Key(NamedTuple):
    """Where a sampled signal's value is kept."""

    metric: str
    layer: str
    name: str
    reduce: Reduce
