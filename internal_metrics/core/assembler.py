"""Turn the ranks' totals into a record and steps, and say why a tag is absent. This runs off the training thread."""

import functools
import re
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from ..alerts import StepFacts
from ..catalog import Catalog
from ..engines.topology import UNSTATED_SPLIT
from ..guard import Guard
from ..metrics.base import BaseMetric, Totals, TrainingFacts
from ..record import StepRecord
from ..signals.exchange import Label
from ..signals.reduction import Reduced
from ..signals.signal import Key
from ..steps import Step
from .failures import Place
from .metric_set import GAP, MetricSet

ELSEWHERE = "another rank could not measure it; see that rank's coverage()"

_NEED_THE_SPLIT = re.compile(
    r"tokens/(?!padding)|throughput/(tokens|samples|tflops|mfu)|(grad|weight)_|\w+_by_head/|expert_load"
    r"|(change|update)_ratio/"
)
"""The tags whose value depends on which ranks share their tokens, and which their weights."""


class Handover(NamedTuple):
    """All that our thread gets of some steps. The training thread goes on without changing any of it."""

    label: Label | None
    """None if the numbers are to stay this rank's."""
    reduced: Reduced | None
    """None if this rank could not pack them."""
    metrics: MetricSet
    """For their `read_step` and `compute`, which do not touch the training thread's `Context`."""
    training: TrainingFacts
    unreadable: Mapping[Place, str]
    ran_the_model: bool
    trained: bool


class Assembler:
    """Calls each metric's `read_step` and `compute`, and contains their failures."""

    def __init__(self, catalog: Catalog, may_be_split: bool = False) -> None:
        self._catalog, self._may_be_split = catalog, may_be_split
        self.is_split = False
        """As `StepFacts.is_split`, for the latest record."""
        self._gaps: set[tuple[str, str]] = set()  # the metrics and layers that the last record lacks on some rank

    def assemble(
        self, handover: Handover, step: int, signals: dict[Key, list[float]], steps: list[Step]
    ) -> tuple[StepRecord, StepFacts]:
        """A sampled step's record, and what the rules get beside it. `steps` are those since the record before."""
        by_metric: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
        for key, values in signals.items():
            by_metric[key.metric][key.layer][key.name] = values
        record = StepRecord(step=step, scalars={}, vectors={}, alerts=[])
        facts: dict[str, Any] = {}
        for metric in handover.metrics.all:
            layers = by_metric[metric.name]
            whole = {} if GAP in layers.get("", ()) else {k: stats for k, stats in layers.items() if GAP not in stats}
            totals = Totals(step, whole, len(whole) < len(layers), record["scalars"], steps, handover.training, facts)
            try:
                computed = list(metric.compute(totals))
            except BaseException as error:  # not even a user's sys.exit() may cost the other metrics their record
                handover.metrics.disable([metric], "", error, step)
                continue
            for tag, value in computed:
                if isinstance(value, list):
                    record["vectors"][tag] = value
                else:
                    record["scalars"][tag] = value
        self._gaps = {(key.metric, key.layer) for key in signals if key.name == GAP}
        facts["is_split"] = self.is_split = facts.get("is_split", self._may_be_split)
        for tags in (record["scalars"], record["vectors"]) if self.is_split else ():
            for tag in list(filter(_NEED_THE_SPLIT.match, tags)):
                del tags[tag]
        self.drop_unknown(steps)
        record["scalars"].update(self._catalog.summaries(record["scalars"]))
        return record, step_facts(handover, steps, **facts)

    def drop_unknown(self, steps: list[Step]) -> list[Step]:
        """Take out of the history what `is_split` makes unknown."""
        for step in steps if self.is_split else ():
            step.history = {name: value for name, value in step.history.items() if name not in ("tokens", "grad_norm")}
        return steps

    def reasons(
        self, metrics: MetricSet, present: Container[str], unreadable: Mapping[Place, str]
    ) -> dict[str, str | None]:
        """Every tag that this rank should give, with the reason for it if it is not `present`."""
        return {
            tag: None if tag in present else self.reason(metrics, unreadable, metric, tag, layer)
            for metric in metrics.all
            for tag, layer in metric.tags()
        }

    def reason(
        self, metrics: MetricSet, unreadable: Mapping[Place, str], metric: BaseMetric, tag: str, layer: str
    ) -> str | None:
        """Why the last record lacks a tag."""
        if self.is_split and _NEED_THE_SPLIT.match(tag):
            return UNSTATED_SPLIT
        is_elsewhere = not self._gaps.isdisjoint({(metric.name, layer), (metric.name, "")})
        own = metrics.failures.reason(metric, layer) or unreadable.get((metric, layer)) or unreadable.get((metric, ""))
        return own or (ELSEWHERE if is_elsewhere else metric.why_absent(tag, layer))


def read_steps(metrics: MetricSet, steps: list[Step]) -> list[Step]:
    """Have the metrics fill in steps from their signals, which are then dropped."""
    for metric, names in metrics.table_names.items() if steps else ():
        full = {name: f"{metric.name}/{name}" for name in names}
        with Guard(functools.partial(metrics.disable, [metric], "", step=steps[-1].number)):
            for step in (step for step in steps if step.signals[full[GAP]][0] <= 0):
                metric.read_step({name: step.signals[key] for name, key in full.items() if key in step.signals}, step)
    for step in steps:
        step.signals = {}
    return steps


def step_facts(handover: Handover, steps: list[Step], **facts: Any) -> StepFacts:
    """What the rules get beside a record."""
    training = handover.training
    return StepFacts(steps=steps, loss_scaled=training.loss_scaled, adam_eps=training.adam_eps, **facts)
