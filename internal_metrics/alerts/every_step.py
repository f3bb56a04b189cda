"""Run the rules that see every step."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from ..config.thresholds import Thresholds
from ..record import Alert
from ..steps import Step
from .causes import Causes, Span
from .finding import Note, Ongoing
from .message import as_alert
from .rule import Rule
from .sample import StepFacts, StepSample
from .spikes import SpikeTracker

_NOTES_AT_ONCE, _STEPS_PER_NOTE = 25, 200


@dataclass
class EveryStep:
    """All that these rules remember."""

    tracker: SpikeTracker = field(default_factory=SpikeTracker)
    memory: dict[str, dict[str, Any]] = field(default_factory=dict)
    paid_until: dict[str, int] = field(default_factory=dict)
    """By kind: each note costs some steps, and only so many notes can be given on credit."""

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "EveryStep":
        return _adapter().validate_python(json.loads(json.dumps(state)))

    def state_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        return json.loads(json.dumps(dataclasses.asdict(self)))

    def run(
        self, rules: Sequence[Rule], facts: StepFacts, thresholds: Thresholds, causes: Causes, end: int | None
    ) -> tuple[list[Alert], list[Alert]]:
        """The alerts and notes that `facts.steps` settle. `end` is the run's last step, if it is over."""
        alerts, notes = [], []
        for sample in self._samples(facts, thresholds, end):
            number = sample.step.number
            for rule in rules:
                sample.memory = self.memory.get(rule.kind, {})
                for finding in rule.findings(sample):
                    if not isinstance(finding, Note):
                        is_alert = not isinstance(finding, Ongoing)
                        causes.add(Span(rule.kind, finding.layer, finding.since or number, number, is_alert))
                        alerts += [as_alert(rule, number, [(finding, number)])] if is_alert else []
                    elif self._has_room_for_note(rule.kind, number):
                        notes.append(as_alert(rule, number, [(finding, number)]))
                self.memory[rule.kind] = sample.memory
        return alerts, notes

    def _samples(self, facts: StepFacts, thresholds: Thresholds, end: int | None) -> Iterator[StepSample]:
        for step in facts.steps:
            yield StepSample(step, thresholds, self.tracker.observe(step, thresholds, facts.loss_scaled), facts)
        if end is not None:
            yield StepSample(Step(end), thresholds, self.tracker.finish(), facts, is_end=True)

    def _has_room_for_note(self, kind: str, step: int) -> bool:
        paid_until = max(self.paid_until.get(kind, step), step) + _STEPS_PER_NOTE
        if paid_until > step + _NOTES_AT_ONCE * _STEPS_PER_NOTE:
            return False
        self.paid_until[kind] = paid_until
        return True


@functools.cache
def _adapter() -> TypeAdapter[EveryStep]:
    return TypeAdapter(EveryStep)
