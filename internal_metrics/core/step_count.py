"""Which step this is, and what tells the ranks whether they still count alike."""

from ..signals.exchange import SAMPLE, Label


class StepCount:
    """A step that raises is not counted, unless other ranks may have completed it.

    They have if this rank's optimizer still ran, in that step or after it. Otherwise the rank is taken to try the step
    again. The labels of the next exchange show whether that was right.
    """

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self.is_open = self.sampled = False
        self.restart(0)

    def restart(self, done: int) -> None:
        """Go on after this many steps."""
        self.done = done
        self._was_late = False
        self.raised = False
        """Whether the latest step raised, and has not been counted."""
        self._sample_next = True
        self._updates = self._updates_outside = self._uncounted = 0

    def begin(self, *, last: bool, updated_since: bool) -> None:
        """`updated_since`: whether the optimizer has run since the step before ended."""
        updated_since &= not self._was_late
        self._updates += updated_since
        self._updates_outside += updated_since
        self._uncounted += self.raised
        self.is_open, self.raised = True, False
        self.sampled = last or self._sample_next or (self.done + 1) % self._interval == 0

    def abandon(self) -> None:
        """The step raised."""
        self.is_open, self.raised = False, True

    def end(self, *, updated: bool) -> Label:
        """Count the step, and give the label of its exchange."""
        self.done, self._updates = self.done + 1, self._updates + updated
        label = Label(SAMPLE, self.done, 0, self._updates, self._updates_outside, self._uncounted, self.raised)
        self._was_late = self.raised
        self.is_open = self.raised = self._sample_next = False
        if self.sampled:
            self._updates = self._updates_outside = self._uncounted = 0
        return label
