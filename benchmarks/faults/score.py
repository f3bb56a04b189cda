"""A fault's outcome, against what was expected of it."""

from dataclasses import dataclass

from internal_metrics.runfile.diagnosis import Explanation, by_harm
from internal_metrics.runfile.kinds import complete

from .cases import Case
from .trial import Outcome

DEADLINE, LONG_DEADLINE = 30, 500


@dataclass(frozen=True)
class Verdict:
    first: str | None = None
    """The kind of the first alert from the onset on."""
    delay: int | None = None
    """From the onset to the record that has that alert."""
    early: bool = False
    """Whether an alert came before the onset."""
    kind: bool = False
    place: bool = False
    in_time: bool = False
    diagnosis: str | None = None
    """The cause that the run's verdict names."""
    is_diagnosed: bool = False

    @property
    def found(self) -> bool:
        return self.first is not None

    @property
    def hit(self) -> bool:
        return self.kind and self.place and self.in_time


def judge(case: Case, outcome: Outcome) -> Verdict:
    """Only the first alert counts: the earliest of the first record that has one."""
    early = any(alert["step"] < case.onset for alert in outcome.alerts)
    later = [alert for alert in outcome.alerts if alert["step"] >= case.onset]
    if outcome.error or not later:
        return Verdict(early=early)
    first = min(later, key=lambda alert: (alert["record"], alert["step"]))
    kind, delay = first["kind"] in case.kinds and not early, first["record"] - case.onset
    place, in_time = kind and case.place.holds(first), delay <= _deadline(case)
    alerts = [complete(dict(alert)) for alert in outcome.alerts]
    named = Explanation(min(alerts, key=by_harm), alerts, outcome.notes).cause
    is_right = named == case.cause if case.cause else named in case.kinds
    return Verdict(first["kind"], delay, early, kind, place, in_time, named, is_right)


def _deadline(case: Case) -> int:
    return LONG_DEADLINE if case.is_long else DEADLINE


def fires_in_time(case: Case, fired: list[int]) -> bool:
    """For a baseline, which names neither cause nor place. What it does before the onset is not held against it."""
    return any(case.onset <= step <= case.onset + _deadline(case) for step in fired)
