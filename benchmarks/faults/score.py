"""A fault's outcome, against what was expected of it."""

from dataclasses import dataclass

from .cases import Case
from .trial import Outcome

DEADLINE = 30


@dataclass(frozen=True)
class Verdict:
    first: str | None = None
    """The kind of the first alert from the onset on."""
    delay: int | None = None
    """From the onset to the record that has that alert."""
    early: bool = False
    """Whether an alert came before the onset."""
    cause: bool = False
    place: bool = False

    @property
    def found(self) -> bool:
        return self.first is not None

    @property
    def hit(self) -> bool:
        return self.cause and self.place and self.delay <= DEADLINE


def judge(case: Case, outcome: Outcome) -> Verdict:
    """Only the first alert counts: the earliest of the first record that has one."""
    early = any(alert["step"] < case.onset for alert in outcome.alerts)
    later = [alert for alert in outcome.alerts if alert["step"] >= case.onset]
    if outcome.error or not later:
        return Verdict(early=early)
    first = min(later, key=lambda alert: (alert["record"], alert["step"]))
    cause = first["kind"] in case.kinds and not early
    return Verdict(first["kind"], first["record"] - case.onset, early, cause, cause and case.place.holds(first))


def fires_in_time(case: Case, fired: list[int]) -> bool:
    """For a baseline, which names neither cause nor place. What it does before the onset is not held against it."""
    return any(case.onset <= step <= case.onset + DEADLINE for step in fired)
