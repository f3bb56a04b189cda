"""A rule: a function of a sample, named after its kind of alert, whose docstring begins with the advice."""

import enum
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .finding import Finding

RuleFunction = Callable[[Any], Iterable[Finding] | None]
"""Takes a `Sample`."""


class Harm(enum.IntEnum):
    """How bad a kind of alert is. A run's verdict leads with the worst."""

    SPEED = enum.auto()
    SPIKE = enum.auto()
    """A few bad steps, from which a run may recover by itself."""
    DRIFT = enum.auto()
    """A part of the model is going wrong."""
    TRAINING = enum.auto()
    """The run does not learn what it should."""
    NONFINITE = enum.auto()


@dataclass(frozen=True)
class Rule:
    """A rule's function, and how its findings become alerts."""

    check: RuleFunction
    evidence: str | None = None
    """The family on whose charts the report marks the alert."""
    harm: Harm = Harm.DRIFT
    symptom: str | None = None
    """For a kind that does not say why: what happened, as in "the loss jumped". Its alerts get a diagnosis."""
    consequence: str | None = None
    """The same, for a kind that has causes of its own, but may also follow from an incident that still lasts."""
    per_layer: bool = True
    """Each layer has episodes of its own. Otherwise the run has one at a time."""
    patient: bool = False
    """Fires only after `thresholds.patience` samples in a row."""
    every_step: bool = False
    """It runs on each step, sampled or not, and gets no tags. Each of its findings is an alert or a note."""
    words_anomalies: bool = False
    """It only puts the detector's anomalies into words, so a step without any need not call it."""
    index_name: str = "index"
    """What a finding's `index` counts."""
    flags: tuple[str, ...] = ("alerts",)
    """It runs if any of these flags is on."""
    explains: tuple[str, ...] = ()
    """The kinds that are only its symptoms, and give nothing while it lasts. "*" stands for all built-in kinds."""
    explains_in_layer: tuple[str, ...] = ()
    """The same, but only for symptoms in, or around, the layer of one of its findings."""
    explained_by: tuple[str, ...] = ()
    """The kinds whose symptom it is, as if they had named it in `explains`."""

    @functools.cached_property
    def kind(self) -> str:
        return self.check.__name__

    @property
    def advice(self) -> str:
        return " ".join((inspect.getdoc(self.check) or "").partition("\n\n")[0].split())

    def findings(self, sample: Any) -> list[Finding]:
        """Run the function to its end."""
        result = self.check(sample)
        if result is None:
            return []
        found = list(result) if isinstance(result, Iterable) and not isinstance(result, str) else [result]
        if wrong := [item for item in found if not isinstance(item, Finding)]:
            raise TypeError(f"it gave {wrong[0]!r}, but a rule yields Finding(layer, value, threshold, text)")
        return found


def rule(**options: Any) -> Callable[[RuleFunction], Rule]:
    """Make a `Rule` of a function, for the list in `rules/__init__.py`. `options` are the fields of `Rule`."""
    return functools.partial(Rule, **options)


def check(**options: Any) -> Callable[[RuleFunction], Rule]:
    """As `rule`, for one that runs under the flag `checks`."""
    return rule(flags=("checks",), **{"harm": Harm.TRAINING, **options})
