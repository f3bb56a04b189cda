"""Which tags a run has and why it lacks the others, for `Monitor.coverage()` and the run file."""

from collections.abc import Mapping

from ..record import StepRecord
from ..sinks.group import SinkGroup
from .assembler import Assembler
from .failures import Place

_NO_SAMPLE = "no step has been sampled yet"


class Coverage:
    """Asking every metric for its reasons takes a while, so the run file hears of them only when they may be new."""

    def __init__(self, assembler: Assembler, sinks: SinkGroup, prefix: str) -> None:
        self._assembler, self._sinks, self._prefix = assembler, sinks, prefix
        self._samples = 0
        self._tags: set[str] = set()

    def of(
        self, record: StepRecord | None, disabled: str | None, unreadable: Mapping[Place, str] | None = None
    ) -> dict[str, str | None]:
        """For each tag: None if the last `record` has it, else the reason. `unreadable` is as its step left it."""
        tags = [] if record is None else [*record["scalars"], *record["vectors"]]
        present = {tag.removeprefix(self._prefix) for tag in tags}
        found = self._assembler.reasons(present, unreadable or {})
        reasons = {self._prefix + tag: reason for tag, reason in found.items()}
        if record is None or disabled:
            return dict.fromkeys(reasons, f"the monitor has stopped: {disabled}" if disabled else _NO_SAMPLE)
        return reasons | dict.fromkeys(tags)

    def write(self, record: StepRecord | None, disabled: str | None) -> None:
        """On the training thread, with no record pending: bring the run file up to date."""
        if self._sinks.has_run_file:
            self._samples = self._samples if record else 0
            self._sinks.write_coverage(self.of(record, disabled))

    def follow(self, record: StepRecord, unreadable: Mapping[Place, str]) -> None:
        """On the recorder's thread: do so if the tags have changed, and on samples 1, 2, 4... for the checks."""
        if self._sinks.has_run_file:
            self._samples += 1
            before, self._tags = self._tags, {*record["scalars"], *record["vectors"]}
            if before != self._tags or self._samples.bit_count() == 1:
                self._sinks.write_coverage(self.of(record, None, unreadable))
