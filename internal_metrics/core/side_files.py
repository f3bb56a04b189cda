"""What only one rank knows, and so writes itself, beside the run file: a bad row's tokens, and its last steps."""

import logging
from collections.abc import Iterable
from typing import Any

from ..record import Alert, Sink
from ..runfile.blocks import steps_to_json
from ..sinks import JsonlSink
from ..steps import Step
from .saved_rows import RecentRows

logger = logging.getLogger("internal_metrics")


class SideFiles:
    """Writes into the folder of this rank's first `JsonlSink`. A failure costs only that file."""

    def __init__(self, sinks: Iterable[Sink], rank: int, save_rows: bool) -> None:
        self._sink, self._rank = next((sink for sink in sinks if isinstance(sink, JsonlSink)), None), rank
        if save_rows and self._sink is None:
            raise ValueError("save_rows=True writes beside the run file. Give every rank sinks=[JsonlSink(folder)].")
        self.folder = self._sink.folder if self._sink else None
        self.recent_rows = RecentRows() if save_rows else None

    def save_rows(self, findings: list[Alert]) -> None:
        """Write the rows that alerts and notes name, if they are this rank's."""
        for finding in findings:
            step, micro_batch, row = finding["step"], finding.get("micro_batch") or 0, finding.get("row")
            if self.recent_rows is None or row is None or finding.get("rank") not in (None, self._rank):
                continue
            place = {"step": step, "rank": self._rank, "micro_batch": micro_batch, "row": row}
            if tokens := self.recent_rows.row(step, micro_batch, row):
                self._write(f"row-step-{step}-rank-{self._rank}", {"kind": finding["kind"], **place, **tokens})
            else:
                logger.warning("internal-metrics: the row of step %d was not saved: its token ids are not held.", step)

    def save_window(self, steps: list[Step]) -> None:
        """Write this rank's last steps."""
        if steps:
            self._write(f"window-step-{steps[-1].number}-rank-{self._rank}", steps_to_json(steps))

    def _write(self, name: str, value: Any) -> None:
        try:
            if self._sink is not None:
                self._sink.write_beside(name, value)
        except OSError as error:
            logger.warning("internal-metrics: could not write %s.json (%s).", name, error)
