"""Log to the MLflow run that a trainer has started."""

import re
import time
import zlib
from typing import Any

from ..record import StepRecord
from .base import UnservedTracker
from .scalars import ScalarSink

SECTION = "internal_metrics/"
"""MLflow's file store makes a path of each name. Our `grad_norm/total` would leave no room for the `grad_norm` of
the trainer, whose logging would fail."""
MAX_NAME_BYTES = 250
MAX_BATCH = 1_000


class MlflowSink(ScalarSink):
    """Sends many steps in one request, on the sink's own thread.

    Args:
        client: An `MlflowClient`.
        run_id: The run.
    """

    def __init__(self, client: Any, run_id: str) -> None:
        super().__init__(lambda scalars, step: self._log_rows([(step, scalars)]), "MLflow")
        self._client, self._run_id = client, run_id
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        self.with_layers = False
        """Whether each layer's tags are sent too. They can fill a server's quota, which ends the Trainer's run."""

    def write(self, record: StepRecord) -> None:
        scalars = {tag: value for tag, value in record["scalars"].items() if self.with_layers or self._is_runs(tag)}
        super().write({**record, "scalars": scalars})

    def _is_runs(self, tag: str) -> bool:
        parts = self._catalog.parse(tag)
        family = parts and self._catalog.families.get(parts.family)
        return not (parts and family) or family.axis == "run" or parts.layer == "total"

    def _send(self) -> None:
        while self._rows:
            rows: list[tuple[int, dict[str, float]]] = []
            size = 0
            for row in self._rows:
                if (size := size + len(row[1])) > MAX_BATCH and rows:
                    break
                rows.append(row)
            self._log_rows(rows)
            for _ in rows:
                self._rows.popleft()

    def _log_rows(self, rows: list[tuple[int, dict[str, float]]]) -> None:
        from mlflow.entities import Metric  # type: ignore[import-not-found,unused-ignore]

        now = int(time.time() * 1000)
        metrics = [Metric(self._name(tag), value, now, step) for step, row in rows for tag, value in row.items()]
        self._client.log_batch(self._run_id, metrics=metrics)  # it splits a row that is too large

    def _name(self, tag: str) -> str:
        """A name that MLflow takes, that no other tag has, and that is not the folder of another."""
        if tag not in self._names:
            prefix = self._catalog.prefix or ""
            family, slash, rest = tag.removeprefix(prefix).partition("/")
            parts = (prefix + family + slash + rest.replace("/", ".")).split("/")
            name = SECTION + "/".join(re.sub(r"[^\w.\- ]|^\.{0,2}$", "_", part) for part in parts)
            if name in self._taken or len(name.encode()) > MAX_NAME_BYTES:
                name = f"{name.encode()[: MAX_NAME_BYTES - 9].decode(errors='ignore')}-{zlib.crc32(tag.encode()):08x}"
            self._names[tag] = name
            self._taken.add(name)
        return self._names[tag]


def from_transformers(callback: Any) -> MlflowSink:
    import mlflow  # type: ignore[import-not-found,unused-ignore]

    if (run := mlflow.active_run()) is None:  # each thread has its own, so the sink cannot ask later
        raise UnservedTracker("it has not started its run. List InternalMetricsCallback after it")
    return MlflowSink(mlflow.MlflowClient(), run.info.run_id)


def from_lightning(logger: Any) -> MlflowSink:
    return MlflowSink(logger.experiment, logger.run_id)
