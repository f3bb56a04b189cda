"""Turn the ranks' totals into a record and steps, and say why a tag is absent. This runs off the training thread."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import Any

from ..alerts import StepFacts
from ..catalog import Catalog
from ..metrics.base import BaseMetric, Totals
from ..record import StepRecord
from ..signals.statistics import Key
from ..signals.table import Row
from ..steps import Step
from .absences import AbsenceCheck
from .advice import Advice
from .collector import Collector
from .failures import Place
from .metric_set import GAP

_ELSEWHERE = "another rank could not measure it; see that rank's coverage()"


class Assembler:
    """Calls each metric's `read_step` and `compute`, and contains their failures."""

    def __init__(self, collector: Collector, catalog: Catalog, advice: Advice) -> None:
        self._collector, self._catalog, self._advice = collector, catalog, advice
        self._absences = AbsenceCheck(collector.context)
        self._gaps: set[tuple[str, str]] = set()  # the metrics and layers that the last record lacks on some rank

    def assemble(
        self, step: int, statistics: dict[Key, list[float]], steps: list[Step]
    ) -> tuple[StepRecord, StepFacts]:
        """A sampled step's record, and what the rules get beside it. `steps` are those since the record before."""
        by_metric: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
        for key, values in statistics.items():
            by_metric[key.metric][key.layer][key.name] = values
        record = StepRecord(step=step, scalars={}, vectors={}, alerts=[])
        facts: dict[str, Any] = {}
        for metric in self._collector.metrics.all:
            layers = by_metric[metric.name]
            whole = {} if GAP in layers.get("", ()) else {k: stats for k, stats in layers.items() if GAP not in stats}
            totals = Totals(step, whole, len(whole) < len(layers), record["scalars"], steps, facts)
            try:
                computed = list(metric.compute(totals))
            except BaseException as error:  # not even a user's sys.exit() may cost the other metrics their record
                self._collector.metrics.disable([metric], "", error, step)
                continue
            for tag, value in computed:
                if isinstance(value, list):
                    record["vectors"][tag] = value
                else:
                    record["scalars"][tag] = value
        self._gaps = {(key.metric, key.layer) for key in statistics if key.name == GAP}
        record["scalars"].update(self._catalog.summaries(record["scalars"]))
        return record, self.step_facts(steps, **facts)

    def read_steps(self, rows: list[Row]) -> list[Step]:
        """Turn the window's rows into steps."""
        steps = [Step(row.step, logged=row.logged) for row in rows]
        for metric in self._collector.metrics.with_columns if rows else ():
            try:
                names = {column.name: f"{metric.name}/{column.name}" for column in metric.columns()}
                for (_, columns, _), step in zip(rows, steps, strict=True):
                    if columns[f"{metric.name}/{GAP}"][0] <= 0:
                        metric.read_step({name: columns[full] for name, full in names.items() if full in columns}, step)
            except Exception as error:
                self._collector.metrics.disable([metric], "", error, steps[-1].number)
        return steps

    def step_facts(self, steps: list[Step], **facts: Any) -> StepFacts:
        """What the rules get beside a record."""
        training = self._collector.context.training
        return StepFacts(steps=steps, loss_scaled=training.scales_loss, adam_eps=training.adam_eps, **facts)

    def absence_warner(self, unreadable: Mapping[Place, str], *, trained: bool) -> Callable[[StepRecord], None]:
        """As a step that ran the model ends: a function that warns of the flags that gave its record nothing."""
        has_values = self._collector.context.stats.device.type != "meta"

        def unwarned_reason(metric: BaseMetric, tag: str, layer: str) -> str | None:
            reason = self._reason(metric, tag, layer, unreadable)
            if reason is None or reason == _ELSEWHERE or self._collector.metrics.failures.has_warned_of(metric):
                return None
            return None if self._advice.has_given(reason) else reason

        def warn(record: StepRecord) -> None:
            if has_values and (trained or record["scalars"].get("tokens/step") != 0):  # only padding proves nothing
                self._absences.check(record, self._collector.metrics.all, unwarned_reason, trained=trained)

        return warn

    def reasons(self, present: Container[str], unreadable: Mapping[Place, str]) -> dict[str, str | None]:
        """Every tag that this rank should give, with the reason for it if it is not `present`."""
        return {
            tag: None if tag in present else self._reason(metric, tag, layer, unreadable)
            for metric in self._collector.metrics.all
            for tag, layer in metric.tags()
        }

    def _reason(self, metric: BaseMetric, tag: str, layer: str, unreadable: Mapping[Place, str]) -> str | None:
        is_elsewhere = not self._gaps.isdisjoint({(metric.name, layer), (metric.name, "")})
        own = self._collector.metrics.failures.reason(metric, layer)
        own = own or unreadable.get((metric, layer)) or unreadable.get((metric, ""))
        return own or (_ELSEWHERE if is_elsewhere else metric.why_absent(tag, layer))
