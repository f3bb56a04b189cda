"""Choose the steps whose per-block values reach the disk: those around an alert or a note, and the last."""

from collections import deque
from collections.abc import Iterable

from ..record import Alert
from ..steps import Step

_KEPT = 512  # a rule may take many steps to decide
_MARGIN = 8
_ONSET = 32  # the most steps written from the beginning of a long incident


class StepDetails:
    """Keeps the latest steps on the host. Each is handed out once."""

    def __init__(self) -> None:
        self._unwritten: deque[Step] = deque(maxlen=_KEPT)
        self._wanted: set[int] = set()
        self._latest = 0

    def add(self, steps: Iterable[Step], findings: Iterable[Alert]) -> list[Step]:
        """Take new steps, and the alerts and notes that came with them. Gives the steps to write now."""
        for finding in findings:
            step = finding["step"]
            since = finding.get("since") or step
            self._wanted.update(
                range(since - _MARGIN, min(step, since + _ONSET)), range(step - _MARGIN, step + _MARGIN + 1)
            )
        held = [*self._unwritten, *(step for step in steps if step.grad_norms or step.act_rms)]
        chosen = [step for step in held if step.number in self._wanted]
        self._unwritten = deque((step for step in held if step.number not in self._wanted), _KEPT)
        self._latest = max([self._latest, *(step.number for step in held[-1:])])
        self._wanted = {number for number in self._wanted if number > self._latest}
        return chosen

    def last(self) -> list[Step]:
        """Those of the run's last steps that have not been handed out."""
        return [step for step in self._unwritten if step.number > self._latest - 2 * _MARGIN]
