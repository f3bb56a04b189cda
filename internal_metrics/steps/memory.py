"""What the check of memory hands to its rule."""

from typing import NamedTuple

COLUMNS = tuple(f"memory/{name}" for name in ("host", "allocated", "reserved", "peak", "host_rank", "device_rank"))
"""Its names in the history."""


class Level(NamedTuple):
    """One kind of memory as a step ends, in bytes, on the rank that has the most."""

    used: float
    room: float
    """How much more the rank with the least could get."""
    rank: int | None


class MemoryLevels(NamedTuple):
    """Of one step."""

    levels: dict[str, Level]
    """For "host", and for "device" if there is one."""
    graphs: int
    """The most earlier steps whose autograd graphs a rank still holds."""
    batch: float
    """The elements of the largest input."""
