"""Facts about the time that each rank takes by itself."""

from typing import NamedTuple

RECENT_STEPS = 10


class Lag(NamedTuple):
    """The slowest rank in one part of the step."""

    rank: int
    seconds: float
    """It took at least this long on most recent steps."""
    others: float
    """What the other ranks usually took, on average."""


class Pace(NamedTuple):
    """By part of the step: "wait", "lead" and "forward", each also as "until <part>", and "blocks".

    "wait" lies between two steps, and "lead" between a step's beginning and its first forward pass. "until" adds the
    time before that part, back to the last point at which the ranks are likely to have been in step. All cover
    `RECENT_STEPS`, except "blocks": the sampled step's time from each attention call to the end of its block.
    """

    lags: dict[str, Lag]
    ranks: int
