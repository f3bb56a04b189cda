"""What a rule is given."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config.thresholds import Thresholds
from ..record import StepRecord
from ..steps import Fact, Step
from .spikes import Spike


@dataclass(frozen=True)
class StepFacts:
    """What the rules need to know that is not in a record."""

    loss_scaled: bool = False
    """An fp16 loss scaler is on, so a gradient that is not finite is an overflow that it skips."""
    adam_eps: float | None = None
    top_k: Mapping[str, int] = field(default_factory=dict)
    """Experts chosen per token, by router."""
    steps: Sequence[Step] = ()
    """Every step since the record before, in order."""
    outside_blocks: Sequence[str] = ()
    """The layers that hold the remaining parameters, such as a final norm or a mask token."""
    is_split: bool = False
    """Whether the ranks hold slices of some weights, in a way that no mesh states."""


class Sample:
    """One sampled step, as a rule sees it. Tags have no prefix, and the values are the same on all ranks.

    The monitor builds one for each call of a rule. Build one yourself to test a rule, or to try it on a finished run.

    Args:
        record: The step's record. It is copied, so a rule cannot change it.
        memory: What the rule kept from earlier samples.

    Attributes:
        step: The optimizer step, counted from 1.
        scalars: Family -> layer -> value, NaN and Inf included. `tokens/step` is `scalars["tokens"]["step"]`.
        vectors: Family -> layer -> one value per head or expert.
        memory: A dict in which the rule may keep JSON values for its next call. It is saved in checkpoints, under
            the rule's name.

    Example:
        A rule is named after its kind of alert, and the first paragraph of its docstring is the advice::

            def large_activations(sample):
                '''Try bf16, or a lower learning rate.'''
                for layer, value in sample.finite("act_max").items():
                    if value > 30_000:
                        yield Finding(layer, value, 30_000, f"the largest activation is {value:.0f}")

            Monitor(model, rules=[large_activations])
    """

    def __init__(self, record: StepRecord, memory: dict[str, Any] | None = None) -> None:
        self.step = record["step"]
        self.scalars: dict[str, dict[str, float]] = _by_family(record["scalars"])
        self.vectors: dict[str, dict[str, list[float]]] = _by_family(
            {tag: list(values) for tag, values in record["vectors"].items()}
        )
        self.memory = {} if memory is None else memory

    def finite(self, family: str) -> dict[str, float]:
        """A family's finite values by layer, with "total" where it has one. Empty if the step has none.

        Args:
            family: The first part of the tags, such as "act_max".
        """
        return {layer: value for layer, value in self.scalars.get(family, {}).items() if math.isfinite(value)}


class UserSample(Sample):
    """Notes the families that a user's rule asks for."""

    def __init__(self, record: StepRecord, memory: dict[str, Any]) -> None:
        super().__init__(record, memory)
        self.families_read: list[str] = []

    def finite(self, family: str) -> dict[str, float]:
        values = super().finite(family)
        self.families_read.append(str(family))
        return values


class BuiltinSample(Sample):
    """Adds what only the built-in rules need. They share one, and change nothing but `memory`."""

    def __init__(
        self, record: StepRecord, facts: StepFacts, thresholds: Thresholds, age: int, norms: Sequence[float] = ()
    ) -> None:
        super().__init__(record)
        self.facts = facts
        self.thresholds = thresholds
        self.age = age
        """Samples before this one since training started or resumed."""
        self.recent_norms = norms
        """The total gradient norm of the last steps that had one, sampled or not."""

    def fact(self, kind: type[Fact]) -> Fact | None:
        """What a check's metric added to the sampled step. Earlier steps' facts are in `facts.steps`."""
        steps = self.facts.steps
        return steps[-1].fact(kind) if steps and steps[-1].number == self.step else None

    def extreme(self, family: str, layer: str, *, lowest: bool = False) -> int | None:
        """The head or expert with the highest value in a layer's vector, or the lowest."""
        values = self.vectors.get(family, {}).get(layer, ())
        indices = (index for index, value in enumerate(values) if math.isfinite(value))
        return (min if lowest else max)(indices, key=values.__getitem__, default=None)


@dataclass
class StepSample:
    """One step, as an every-step rule sees it."""

    step: Step
    thresholds: Thresholds
    verdicts: Sequence[Spike]
    """Those that this step settles. They may be about earlier steps."""
    facts: StepFacts = field(default_factory=StepFacts)
    is_end: bool = False
    """Whether the run is over. `step` then holds only the last step's number."""
    memory: dict[str, Any] = field(default_factory=dict)

    def spikes(self, signal: str) -> list[Spike]:
        """The verdicts on one signal."""
        return [spike for spike in self.verdicts if spike.signal == signal]


def _by_family(tagged: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    families: dict[str, dict[str, Any]] = {}
    for tag, value in tagged.items():
        family, _, layer = tag.partition("/")
        families.setdefault(family, {})[layer] = value
    return families
