"""Tell a rank that has stopped from one that is at work on something long."""

import statistics
from collections import deque

from ..runfile.status import Phase

_LOOK_AFTER = 1.0  # seconds without a step, from which on the stack is looked at
_REPORT_AFTER = 2.0
_SHORTEST, _LONGEST = 10.0, 300.0  # the bounds on how long a rank may be still
_TIMES_THE_LONGEST = 10
_LOOKS, _PLACES_OF_A_WAIT = 20, 4  # a thread that polls is found in a few places, and one at work in many
_TAKE_LONG: tuple[Phase, ...] = ("compilation", "saving", "evaluation")


class Stall:
    """A rank is *still* while no step ends, the model is not called, and its stack hardly changes.

    All times are `time.monotonic()`. `timeout` is that of the job's collectives.
    """

    def __init__(self, now: float, done: int, timeout: float) -> None:
        self._longest_allowed = min(_LONGEST, timeout / 2)
        self._done, self._steps_seen = done, 0
        self._step_ended = self._at_work = now
        self._longest_gap = self._longest_still = 0.0
        self._step_seconds: deque[float] = deque(maxlen=32)
        self._stacks: deque[int] = deque(maxlen=_LOOKS)

    @property
    def usual(self) -> float | None:
        """The seconds of a step."""
        return statistics.median(self._step_seconds) if self._step_seconds else None

    def waited(self, now: float) -> float:
        """Since the last step ended."""
        return now - self._step_ended

    def note_steps(self, now: float, done: int) -> None:
        """The first step says nothing of the others, since it may compile."""
        if done != self._done:
            self.note_work(now)
            if self._steps_seen and done > self._done:
                self._longest_gap = max(self._longest_gap, self.waited(now))
                self._step_seconds.append(self.waited(now) / (done - self._done))
            self._steps_seen, self._done, self._step_ended = self._steps_seen + abs(done - self._done), done, now
            self._stacks.clear()

    def note_work(self, now: float) -> None:
        """A sign of life."""
        if self._steps_seen:
            self._longest_still = max(self._longest_still, now - self._at_work)
        self._at_work = now

    def wants_stack(self, now: float) -> bool:
        """Whether `note_stack` is due."""
        return self.waited(now) > min(_LOOK_AFTER, self._longest_allowed / 2)

    def note_stack(self, now: float, signature: int, phase: Phase | None) -> None:
        """A single pass that never ends is no work, however busy."""
        self._stacks.append(signature)
        if len(set(self._stacks)) > _PLACES_OF_A_WAIT and phase not in ("forward", "backward"):
            self.note_work(now)

    def is_late(self, now: float) -> bool:
        """Whether the rank should say where it is. That is well before any rank is overdue."""
        return self.waited(now) > min(max(_REPORT_AFTER, 2 * self._longest_gap), self._patience(None) / 2)

    def is_overdue(self, now: float, phase: Phase | None) -> bool:
        """Whether it is taken to hang."""
        return now - self._at_work > self._patience(phase)

    def _patience(self, phase: Phase | None) -> float:
        is_known = self._steps_seen > 1 and phase not in _TAKE_LONG
        seconds = max(_SHORTEST, _TIMES_THE_LONGEST * self._longest_still) if is_known else _LONGEST
        return max(min(seconds, self._longest_allowed), 1.5 * self._longest_still)
