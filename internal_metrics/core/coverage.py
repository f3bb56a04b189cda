"""Which tags a run has, and why it lacks the others: for `coverage()`, the run file, and a flag that gives nothing."""

from collections.abc import Callable, Mapping, Sequence

from ..catalog import FLAGS, Flag
from ..config import MetricsConfig
from ..metrics.base import BaseMetric
from ..notices import Notices
from ..record import StepRecord
from ..sinks.group import SinkGroup
from .assembler import ELSEWHERE, Assembler, Handover
from .failures import Place
from .metric_set import MetricSet

_NO_SAMPLE = "no step has been sampled yet"
_FIXES = {
    "Attention": "See register_attention() and AttnOutput",
    "Routing": "See register_router() and RouterOutput",
}
_ANY_FIX = "Only a forward pass in training mode, with gradients, inside a step and outside backward is measured"


class Coverage:
    """Asking every metric for its reasons takes a while, so the run file hears of them only when they may be new."""

    def __init__(
        self, assembler: Assembler, sinks: SinkGroup, config: MetricsConfig, say: Notices, *, is_pipeline: bool
    ) -> None:
        self._assembler, self._sinks, self._config, self._say = assembler, sinks, config, say
        self._is_pipeline, self._samples = is_pipeline, 0
        self._tags: set[str] = set()
        self._unjudged = [flag for flag in FLAGS if flag.families and getattr(config, flag.name)]

    def of(
        self,
        metrics: MetricSet,
        record: StepRecord | None,
        stopped: str | None,
        unreadable: Mapping[Place, str] | None = None,
    ) -> dict[str, str | None]:
        """For each tag: None if the last `record` has it, else the reason. `unreadable` is as its step left it."""
        tags, prefix = [] if record is None else [*record["scalars"], *record["vectors"]], self._config.tag_prefix
        found = self._assembler.reasons(metrics, {tag.removeprefix(prefix) for tag in tags}, unreadable or {})
        reasons = {prefix + tag: reason for tag, reason in found.items()}
        if record is None or stopped:
            self._samples = self._samples if record else 0
            return dict.fromkeys(reasons, f"the monitor has stopped: {stopped}" if stopped else _NO_SAMPLE)
        return reasons | dict.fromkeys(tags)

    def follow(self, handover: Handover, record: StepRecord) -> None:
        """Bring the run file up to date if the tags have changed, and on samples 1, 2, 4... for the checks."""
        if self._sinks.has_run_file:
            self._samples += 1
            before, self._tags = self._tags, {*record["scalars"], *record["vectors"]}
            if before != self._tags or self._samples.bit_count() == 1:
                self._sinks.write_coverage(self.of(handover.metrics, record, None, handover.unreadable))

    def warn_of_idle_flags(self, handover: Handover, record: StepRecord) -> None:
        """Judge each flag once, at the first sampled step that could have given it something. Tags have no prefix."""
        if not handover.trained and record["scalars"].get("tokens/step") == 0:  # only padding proves nothing
            return

        def unsaid_reason(metric: BaseMetric, tag: str, layer: str) -> str | None:
            reason = self._assembler.reason(handover.metrics, handover.unreadable, metric, tag, layer)
            if reason is None or reason == ELSEWHERE or handover.metrics.failures.has_warned_of(metric):
                return None
            return None if self._say.has_mentioned(reason.removeprefix("it ")) else reason  # "it" stands for a layer

        due = [flag for flag in self._unjudged if handover.trained or not flag.needs_training]
        self._unjudged = [flag for flag in self._unjudged if flag not in due]
        present = {tag.partition("/")[0] for tag in (*record["scalars"], *record["vectors"])}
        by_reason: dict[tuple[str, str], list[str]] = {}
        for flag in due:
            if present.isdisjoint(_prefixes(flag)) and (why := self._why(flag, handover.metrics.all, unsaid_reason)):
                by_reason.setdefault((why, _FIXES.get(flag.families[0].section, _ANY_FIX)), []).append(flag.name)
        for (why, fix), names in by_reason.items():
            gives, off = "gives" if len(names) == 1 else "give", ", ".join(f"{name}=False" for name in names)
            absence = f"{', '.join(names)} {gives} nothing at step {record['step']}: {why}"
            self._say(f"{absence}. {fix}. To silence this, set {off}", f"flag {names[0]}")

    def _why(
        self, flag: Flag, metrics: Sequence[BaseMetric], reason: Callable[[BaseMetric, str, str], str | None]
    ) -> str | None:
        expected = (
            (metric, tag, layer)
            for metric in metrics
            if metric.suits_the_model() or flag.name in self._config.model_fields_set
            for tag, layer in metric.tags()
            if tag.partition("/")[0] in _prefixes(flag)
        )
        if first := next(expected, None):
            return reason(*first)
        # A preset turns on flags for layers that many models lack, such as routers. Only one given by name is missed.
        is_missed = flag.name in self._config.model_fields_set and flag.families[0].axis != "run"
        return "it has no such layer that is watched" if is_missed and not self._is_pipeline else None


def _prefixes(flag: Flag) -> set[str]:
    return {family.name.partition("/")[0] for family in flag.families}
