"""Rules over gradients."""

import math
from collections.abc import Iterator

from ..anomalies import NEGLIGIBLE_NORM
from ..finding import Finding, Note
from ..layers import outermost
from ..rule import rule
from ..sample import BuiltinSample

_DEFAULT_EPS = 1e-8
_STEPS_THAT_END_A_STRETCH = 20
_MOST_STEPS_OF_TIES = 100


@rule(evidence="grad_norm", every_step=True)
def zero_gradient(sample: BuiltinSample) -> Iterator[Finding]:
    """That is normal when all of a group's rewards tie, or a batch has no label. If it lasts, check the rewards or
    the labels.

    Notes the first step of a stretch in which steps without a learning signal occur.
    """
    norm = sample.current.history.get("grad_norm")
    if norm == 0:
        if not sample.memory:
            yield Note(None, 0.0, 0.0, "the gradient is exactly 0, so this step has no learning signal")
        sample.memory["steps_with_signal"] = 0
    elif norm is not None and sample.memory:
        sample.memory["steps_with_signal"] += 1
        if sample.memory["steps_with_signal"] >= _STEPS_THAT_END_A_STRETCH:
            sample.memory.clear()


@rule(evidence="grad_rms", patient=True, consequence="gradients vanished")
def grad_vanishing(sample: BuiltinSample) -> Iterator[Finding]:
    """Try a smaller epsilon; look for a detached or saturated path, or fp16 without loss scaling.

    Fires when a block's gradient RMS is below Adam's epsilon, where its updates shrink towards nothing.
    """
    total = sample.scalars.get("grad_norm", {}).get("total")
    if total is not None and not 0 < total < math.inf:
        return
    scale = 1.0 if total is None else _weakness(sample, total)
    floor = sample.thresholds.grad_rms or sample.facts.adam_eps or _DEFAULT_EPS
    name = "Adam's epsilon" if floor == sample.facts.adam_eps else "the limit"
    low = {layer: rms for layer, rms in sample.finite("grad_rms").items() if rms * scale < floor}
    low = {layer: rms for layer, rms in low.items() if layer not in sample.facts.outside_blocks}
    # Gradients vanish backwards too, so the last such block leads.
    for depth, layer in enumerate(outermost(low)):
        text = f"the gradient RMS is {low[layer]:.3g}, below {name} of {floor:.3g}"
        yield Finding(layer, low[layer], floor, text, severity=depth)


def _weakness(sample: BuiltinSample, total: float) -> float:
    """How many times weaker than the strongest recent step this one is, if its batch may have had little to teach.

    When rewards tie, only a KL term is left, and the loss is near 0. Without a loss, this holds only for a while.
    """
    for step in sample.facts.steps:
        if step.history.get("grad_norm", 0.0) >= NEGLIGIBLE_NORM:
            sample.memory["last_signal"] = step.number
    steps_without = sample.step - sample.memory.setdefault("last_signal", sample.step)
    loss = sample.facts.steps[-1].history.get("loss") if sample.facts.steps else None
    may_be_tied = steps_without < _MOST_STEPS_OF_TIES if loss is None else sample.is_rl
    if not may_be_tied:
        return 1.0
    return math.inf if total < NEGLIGIBLE_NORM else max([total, *sample.recent_norms]) / total
