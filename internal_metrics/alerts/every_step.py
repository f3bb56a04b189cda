"""Run the rules that see every step."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from ..config.thresholds import Thresholds
from ..record import Alert
from ..steps import Step
from ..steps.reported import Reported
from .anomalies import Tracker
from .causes import Causes, Span
from .changes import Changes
from .finding import Note, Ongoing
from .incidents import Incident
from .message import as_alert
from .migrate import every_step_state
from .objective import Objective
from .rule import Rule
from .sample import BuiltinSample, StepFacts

_NOTES_AT_ONCE, _STEPS_PER_NOTE = 25, 200


@dataclass
class EveryStep:
    """All that is remembered of the steps."""

    tracker: Tracker = field(default_factory=Tracker)
    changes: Changes = field(default_factory=Changes)
    objective: Objective = field(default_factory=Objective)
    incident: Incident = field(default_factory=Incident)
    memory: dict[str, dict[str, Any]] = field(default_factory=dict)
    paid_until: dict[str, int] = field(default_factory=dict)
    """A rate limit for each kind: a burst of 25 notes, then one in 200 steps."""

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "EveryStep":
        return _STATE.validate_python(every_step_state(json.loads(json.dumps(state))))

    def state_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        changes = dataclasses.replace(self.changes, batches=self.changes.batches.to_save())
        return json.loads(json.dumps(dataclasses.asdict(dataclasses.replace(self, changes=changes))))

    def sample(self, facts: StepFacts, thresholds: Thresholds) -> BuiltinSample:
        """For the rules, which the caller points at a step or a record."""
        sample = BuiltinSample(facts, thresholds, self.changes)
        if facts.is_rl is not None:
            self.objective = Objective(facts.is_rl)
        sample.is_rl, sample.is_guessed = bool(self.objective.is_rl), self.objective.is_guessed
        sample.recent_norms = list(map(math.exp, self.tracker.gradient.detector.baseline))
        return sample

    def run(
        self, rules: Sequence[Rule], facts: StepFacts, thresholds: Thresholds, causes: Causes, end: int | None
    ) -> tuple[list[Alert], list[Alert]]:
        """The alerts and notes that `facts.steps` settle. `end` is the run's last step, if it is over."""
        alerts, notes, sample = list[Alert](), list[Alert](), self.sample(facts, thresholds)
        always = [rule for rule in rules if not rule.words_anomalies]
        for step in facts.steps:
            if self.objective.is_rl is None and math.isfinite(loss := step.history.get("loss", math.nan)):
                self.objective.add(loss)
            if facts.is_rl is None and (reported := step.fact(Reported)) and "reward" in reported.values:
                self.objective = Objective(True)
            self.changes.add(step, is_rl=bool(self.objective.is_rl))
            sample.step, sample.current, sample.is_rl = step.number, step, bool(self.objective.is_rl)
            sample.anomalies = self.tracker.observe(
                step,
                thresholds,
                loss_scaled=facts.loss_scaled,
                is_rl=sample.is_rl,
                warms_up=self.changes.warms_up(step.number),
            )
            self._judge(rules if sample.anomalies else always, sample, causes, alerts, notes)
        if end is not None:
            sample.step, sample.current, sample.is_end = end, Step(end, facts={Reported: facts.late}), True
            sample.anomalies = self.tracker.finish(thresholds)
            self._judge(rules, sample, causes, alerts, notes)
        return alerts, notes

    def _judge(
        self, rules: Sequence[Rule], sample: BuiltinSample, causes: Causes, alerts: list[Alert], notes: list[Alert]
    ) -> None:
        number = sample.step
        for rule in rules:
            sample.memory = self.memory.get(rule.kind, {})
            for finding in rule.check(sample) or ():
                if not isinstance(finding, Note):
                    is_alert = not isinstance(finding, Ongoing)
                    causes.add(Span(rule.kind, finding.layer, finding.since or number, number, is_alert))
                    alerts += (
                        [as_alert(rule, number, [(finding, number)], self.changes, now=number)] if is_alert else []
                    )
                elif self._has_room_for_note(rule.kind, number):
                    notes.append(as_alert(rule, number, [(finding, number)], self.changes))
            self.memory[rule.kind] = sample.memory

    def _has_room_for_note(self, kind: str, step: int) -> bool:
        paid_until = max(self.paid_until.get(kind, step), step) + _STEPS_PER_NOTE
        if paid_until > step + _NOTES_AT_ONCE * _STEPS_PER_NOTE:
            return False
        self.paid_until[kind] = paid_until
        return True


_STATE = TypeAdapter(EveryStep)  # not in mid-run: pydantic swallows a Ctrl-C that lands while it builds this
