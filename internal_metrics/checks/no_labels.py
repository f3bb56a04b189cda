"""`no_labels`: every label is an ignored one."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..alerts.finding import Finding, Ongoing
from ..alerts.rule import check
from ..alerts.sample import BuiltinSample
from ..hooks.events import LabelsEvent
from ..metrics.base import Context
from ..signals.signal import Reduce, Signal, When
from ..steps import Step
from ..steps.inputs import LargestLabel
from .base import Check

SIGNED = (torch.int64, torch.int32, torch.int16, torch.int8)
_IGNORED = -100
_STEPS_WITHOUT_LABELS, _STEPS_OF_A_SHORT_RUN = 10, 3


class Labels(Check):
    """Each step's largest label, at one operation for each micro-batch."""

    every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._largest: Tensor | None = None
        self._was_checked = False

    def kinds(self) -> list[str]:
        return ["no_labels"]

    def why_unchecked(self, kind: str) -> str | None:
        return None if self._was_checked else "no training forward of this step took labels"

    def signals(self) -> Iterator[Signal]:
        yield Signal("largest", Reduce.MAX, When.EVERY_STEP)

    def on_labels(self, event: LabelsEvent) -> None:
        labels = event.batch.labels
        if labels is None or labels.is_nested or not labels.numel():
            return
        if labels.dtype in SIGNED:
            largest = labels.max()
            self._largest = largest if self._largest is None else torch.maximum(self._largest, largest)
            self.keep("largest", self._largest)
        else:  # targets of a regression, say, which have no value that means "ignore"
            self.keep("largest", 0)

    def release(self) -> None:
        self._largest = None

    def read_step(self, signals: Mapping[str, list[float]], step: Step) -> None:
        self._was_checked = math.isfinite(signals["largest"][0])
        if self._was_checked:
            step.add_fact(LargestLabel(int(signals["largest"][0])))


@check(every_step=True, explains=("*",))
def no_labels(sample: BuiltinSample) -> Iterator[Finding]:
    """Print one batch's labels. Usually the mask of the prompt covers the answer too, because the response template
    is not found in the tokens, or `max_length` cuts the answer off.

    Fires when no rank has a label for many steps in a row. A run that has had such steps before needs twice as many.
    """
    step, memory = sample.current, sample.memory
    label = step.fact(LargestLabel)
    if label is not None and (label.value == _IGNORED or (label.value < 0 and not _has_signal(step))):
        memory.setdefault("since", step.number)
        memory["steps"] = memory.get("steps", 0) + 1
    elif label is not None or step.history:  # otherwise nothing is known, as of a distributed run's last steps
        longest = 0 if memory.get("fired") else memory.get("steps", 0)
        sample.memory = {"longest": max(longest, memory.get("longest", 0)), "had_labels": True}
        return
    if "since" not in memory:
        return
    steps, longest = memory["steps"], memory.get("longest", 0)
    limit = 2 * max(_STEPS_WITHOUT_LABELS, longest) if longest else _STEPS_WITHOUT_LABELS
    if sample.is_end and not memory.get("had_labels"):
        limit = _STEPS_OF_A_SHORT_RUN
    if steps >= limit and not memory.get("fired"):
        memory["fired"] = True
        text = f"for {steps} steps every label has been an ignored one, so the labels teach the model nothing"
        yield Finding(None, steps, limit, text, since=memory["since"])
    else:
        yield Ongoing(None, steps, limit, "", since=memory["since"])


def _has_signal(step: Step) -> bool:
    """Then a label such as −1 is a class, and does not mean "ignore"."""
    return all(0 < abs(step.history.get(name, 1.0)) < math.inf for name in ("loss", "grad_norm"))
