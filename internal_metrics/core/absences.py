"""Warn of a flag that is on, and gives nothing for this model."""

from collections.abc import Callable, Sequence

from ..catalog import FLAGS, Flag
from ..metrics.base import BaseMetric, Context
from ..record import StepRecord

_FIXES = {
    "Attention": "See register_attention() and AttnOutput",
    "Routing": "See register_router() and RouterOutput",
}
_ANY_FIX = "Only a forward pass in training mode, with gradients, inside a step and outside backward is measured"


class AbsenceCheck:
    """Judges each flag once, at the first sampled step that could have given it something."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._unjudged = [flag for flag in FLAGS if flag.families and getattr(context.config, flag.name)]

    def check(
        self,
        record: StepRecord,
        metrics: Sequence[BaseMetric],
        reason: Callable[[BaseMetric, str, str], str | None],
        *,
        trained: bool,
    ) -> None:
        """`reason(metric, tag, layer)` says why a tag is absent, or gives None if that has had its warning."""
        due = [flag for flag in self._unjudged if trained or not flag.needs_training]
        self._unjudged = [flag for flag in self._unjudged if flag not in due]
        present = {tag.partition("/")[0] for tag in (*record["scalars"], *record["vectors"])}
        by_reason: dict[tuple[str, str], list[str]] = {}
        for flag in due:
            if present.isdisjoint(_prefixes(flag)) and (why := self._why(flag, metrics, reason)):
                by_reason.setdefault((why, _FIXES.get(flag.families[0].section, _ANY_FIX)), []).append(flag.name)
        for (why, fix), names in by_reason.items():
            gives, off = "gives" if len(names) == 1 else "give", ", ".join(f"{name}=False" for name in names)
            absence = f"{', '.join(names)} {gives} nothing at step {record['step']}: {why}"
            self._context.advise(f"{absence}. {fix}. To silence this, set {off}", f"flag {names[0]}")

    def _why(
        self, flag: Flag, metrics: Sequence[BaseMetric], reason: Callable[[BaseMetric, str, str], str | None]
    ) -> str | None:
        expected = (
            (metric, tag, layer)
            for metric in metrics
            if metric.suits_the_model() or flag.name in self._context.config.model_fields_set
            for tag, layer in metric.tags()
            if tag.partition("/")[0] in _prefixes(flag)
        )
        if first := next(expected, None):
            return reason(*first)
        # A preset turns on flags for layers that many models lack, such as routers. Only one given by name is missed.
        is_missed = flag.name in self._context.config.model_fields_set and flag.families[0].axis != "run"
        return (
            "it has no such layer that is watched" if is_missed and self._context.topology.pipeline.size == 1 else None
        )


def _prefixes(flag: Flag) -> set[str]:
    return {family.name.partition("/")[0] for family in flag.families}
