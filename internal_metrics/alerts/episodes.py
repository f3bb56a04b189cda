"""Turn a rule's findings on successive samples into one alert for each episode."""

from collections.abc import Mapping
from typing import NamedTuple

from ..config.thresholds import Thresholds
from ..record import Alert
from .causes import Causes, Span
from .changes import Changes
from .finding import Diagnosis, Finding, Note, Ongoing, severity
from .message import as_alert
from .rule import Rule


class Episode(NamedTuple):
    """A stretch of samples on which a rule finds the same layer at fault."""

    since: int
    bad: int = 0
    healthy: int = 0
    """Samples in a row without a finding."""
    fired: bool = False


class Verdict:
    """What one rule found on one sample, given its episodes `before`."""

    def __init__(
        self, rule: Rule, findings: list[Finding], step: int, before: Mapping[str, Episode], thresholds: Thresholds
    ) -> None:
        self.rule, self._step, self._before, self._thresholds = rule, step, before, thresholds
        self._findings = sorted(findings, key=severity, reverse=True)

    def spans(self) -> list[Span]:
        """Where and since when there is a fault, which may explain what other rules found."""
        return [
            Span(
                self.rule.kind, one.layer, one.since or one.step or self._episode(one).since, self._step, self._due(one)
            )
            for one in self._findings
            if not isinstance(one, Note)
        ]

    def advance(
        self, causes: Causes, changes: Changes, gap: int
    ) -> tuple[dict[str, Episode], list[Alert], list[Alert]]:
        """The episodes after this sample, and the alert and the note of those that fire now."""
        episodes = {
            key: episode._replace(healthy=episode.healthy + 1)
            for key, episode in self._before.items()
            if episode.fired and episode.healthy + 1 < self._thresholds.recovery
        }
        worst: dict[str, Finding] = {}
        for finding in self._findings:
            if not causes.explain(self.rule.kind, finding.layer, finding.step):
                worst.setdefault(self._key(finding), finding)
        alerts: list[tuple[Finding, int]] = []
        notes: list[tuple[Finding, int]] = []
        for key, finding in worst.items():
            episode, due = self._episode(finding), self._due(finding)
            if due and not episode.fired:
                (notes if isinstance(finding, Note) else alerts).append((finding, episode.since))
            episodes[key] = Episode(episode.since, episode.bad + 1, 0, episode.fired or due)
        raised, noted = ([as_alert(self.rule, self._step, new, changes, gap)] if new else [] for new in (alerts, notes))
        return episodes, raised, noted

    def _key(self, finding: Finding) -> str:
        layer = (finding.layer or "") if self.rule.per_layer else ""
        key = finding.cause if isinstance(finding, Diagnosis) else layer
        return f"(note) {key}" if isinstance(finding, Note) else key

    def _episode(self, finding: Finding) -> Episode:
        return self._before.get(self._key(finding), Episode(since=self._step))

    def _due(self, finding: Finding) -> bool:
        episode, needed = (
            self._episode(finding),
            self._thresholds.patience if self.rule.patient else getattr(finding, "needs", 1),
        )
        return episode.fired or (not isinstance(finding, Ongoing) and episode.bad + 1 >= needed)
