"""What is known of every step, sampled or not. Nothing here needs torch.

The other files of this folder declare the facts that several rules read.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

Fact = TypeVar("Fact")


class Outlier(NamedTuple):
    """The row with the highest score among all of a step's rows. Whether it really stands out is for a rule to say."""

    rank: int
    micro_batch: int
    row: int
    rows: int
    """How many rows had a score, on all ranks. At least 2."""
    ratio: float
    """Its score over the geometric mean of the others'."""
    spread: float
    """The standard deviation of the logarithms of the others' scores. 0 if there is only one other."""


class NonFinite(NamedTuple):
    """A step's first NaN or Inf."""

    step: int
    layer: str | None
    where: Literal["forward", "loss", "backward", "weights"]
    rank: int | None = None
    micro_batch: int | None = None
    row: int | None = None
    """None if several rows have it, or it is not known."""


@dataclass
class Step:
    """One optimizer step on all ranks. What was not measured is absent."""

    number: int
    history: dict[str, float] = field(default_factory=dict)
    """By name: "loss", "grad_norm", "tokens", "seconds" and "wait_seconds". All ranks have the same first three."""
    logged: dict[str, float] = field(default_factory=dict)
    """This rank's "lr", and whatever it logged."""
    samples: int | None = None
    """The rows of all its micro-batches."""
    grad_norms: dict[str, float] = field(default_factory=dict)
    """By block, in the model's order."""
    act_rms: dict[str, float] = field(default_factory=dict)
    """By block, in the model's order, on real tokens. The output head has none."""
    worst_predicted: Outlier | None = None
    """Scored by exp(Σ g·h / Σ |g|) over a row's tokens, where h is the model's last hidden state and g its gradient.
    That grows with the loss that the model did not expect, and is there under a fused loss too. Where h is not at
    hand, as in a compiled graph, the score is the mean of |g| over the labelled tokens."""
    largest_gradient: Outlier | None = None
    """Scored by the RMS, over a row's tokens, of the gradient's norm at the earliest block that has one."""
    nonfinite: NonFinite | None = None
    is_single_process: bool = False
    """Whether its rows are known to come from a run with one rank, which is not worth naming."""
    signals: dict[str, list[float]] = field(default_factory=dict)
    """Its row of the table of steps, until the metrics have read it. A sum that no rank gave is 0, a maximum -inf."""
    facts: dict[type, Any] = field(default_factory=dict)
    """What the checks' metrics hand to their rules, by its class. It is neither saved nor written."""

    def add_fact(self, fact: object) -> None:
        """Hand the rules an object of a class of the check's own. It must be the same on all ranks."""
        self.facts[type(fact)] = fact

    def fact(self, kind: type[Fact]) -> Fact | None:
        """The fact of this class, if the step has one."""
        return self.facts.get(kind)

    def has_only_a_nan_loss(self) -> bool:
        """Whether the loss is not finite although the outputs and gradients are, which leaves the weights unharmed."""
        if math.isfinite(self.history.get("loss", 0.0)):
            return False
        if self.nonfinite not in (None, NonFinite(self.number, None, "loss")):
            return False
        return all(map(math.isfinite, [self.history.get("grad_norm", math.nan), *self.act_rms.values()]))

    def as_seen_by_one_of(self, ranks: int) -> "Step":
        """A step that was not reduced has only one rank's share of each squared norm. Take the others' to be alike."""
        norms = {block: norm * ranks**0.5 for block, norm in self.grad_norms.items()}
        history = {name: value * ranks**0.5 if name == "grad_norm" else value for name, value in self.history.items()}
        return replace(self, grad_norms=norms, history=history)
