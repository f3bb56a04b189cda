"""Raise a cause alone: drop the alerts that it explains, and keep back those that it may turn out to explain."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..record import Alert
from .held import Held
from .rule import Rule


class Span(NamedTuple):
    """The steps on which a rule has found one place at fault."""

    kind: str
    layer: str | None
    since: int
    until: int
    confirmed: bool
    """Whether it has lasted long enough for an alert."""

    def explains(self, rules: Mapping[str, Rule], kind: str, layer: str | None, step: int | None) -> bool:
        """Without a `step`, the symptom is a sample's, and may stem from any step since the sample before."""
        if kind == self.kind or kind not in rules or self.kind not in rules:
            return False
        if step is not None and not self.since <= step <= self.until:
            return False
        cause, symptom = rules[self.kind], rules[kind]
        if "*" in cause.explains or kind in cause.explains or self.kind in symptom.explained_by:
            return True
        return kind in cause.explains_in_layer and _overlap(self.layer, layer)


class Causes:
    """The faults that were found since the last record, or lasted until it, and the alerts that wait for them."""

    def __init__(self, rules: Mapping[str, Rule], spans: Iterable[Span] = (), waiting: Held | None = None) -> None:
        self._spans, self._waiting = list(spans), waiting or Held()
        self._rules = rules
        self._causes = {kind for kind, rule in rules.items() if rule.explains or rule.explains_in_layer}
        self._causes.update(*(rule.explained_by for rule in rules.values()))

    @classmethod
    def from_state(cls, rules: Mapping[str, Rule], state: Mapping[str, Any]) -> "Causes":
        return cls(rules, (Span(*span) for span in state["spans"]), Held.from_state(state["waiting"]))

    def state_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        return {"spans": [list(span) for span in self._spans], "waiting": self._waiting.state_dict()}

    def add(self, span: Span) -> None:
        """A fault is present. With the `since` of an earlier span, it prolongs that one."""
        if span.kind not in self._causes:
            return
        for place, old in enumerate(self._spans):
            if old[:3] == span[:3]:
                self._spans[place] = span._replace(confirmed=span.confirmed or old.confirmed)
                return
        self._spans.append(span)

    def explain(self, kind: str, layer: str | None, step: int | None) -> bool:
        """Whether a confirmed fault explains this symptom."""
        since = self._waiting.until or 0
        recent = (span for span in self._spans if step is not None or span.until > since)
        return any(span.confirmed and span.explains(self._rules, kind, layer, step) for span in recent)

    def settle(
        self, step: int, alerts: Sequence[Alert], notes: Sequence[Alert], *, is_end: bool
    ) -> tuple[list[Alert], list[Alert]]:
        """Of these and of those that waited, the alerts and notes to give with the record of `step`."""
        lasting = [span for span in self._spans if span.until >= step]

        def split(found: Iterable[Alert]) -> tuple[list[Alert], list[Alert]]:
            given: list[Alert] = []
            waiting: list[Alert] = []
            for one in found:
                symptom = one["kind"], one["layer"], one["step"]
                if not self.explain(*symptom):
                    undecided = not is_end and any(span.explains(self._rules, *symptom) for span in lasting)
                    (waiting if undecided else given).append(one)
            return given, waiting

        alerts, later_alerts = split([*self._waiting.alerts, *alerts])
        notes, later_notes = split([*self._waiting.notes, *notes])
        self._spans, self._waiting = lasting, Held(step, later_alerts, later_notes)
        return alerts, notes


def _overlap(one: str | None, other: str | None) -> bool:
    if one is None or other is None:
        return one is None
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")
