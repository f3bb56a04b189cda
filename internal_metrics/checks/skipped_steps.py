"""`skipped_steps`: the loss scaler skips far more steps than it needs to find its scale."""

import itertools
import math
from collections.abc import Iterator

from ..alerts.finding import Finding, Ongoing
from ..alerts.rule import check
from ..alerts.sample import BuiltinSample
from ..steps import Step

_SKIPS_AT_THE_START = 25  # enough to halve a scale of 2³² down to 2⁸
_SKIPS, _AMONG_STEPS = 14, 30
_LONGEST_GAP = 5
_SYMPTOMS = ("stalled_weights", "no_gradient", "stale_gradients", "optimizer_reset", "grad_vanishing")


@check(evidence="grad_norm", consequence="steps were skipped", every_step=True, explains=_SYMPTOMS)
def skipped_steps(sample: BuiltinSample) -> Iterator[Finding]:
    """If the scale keeps falling, no scale will help: look there for a root, a logarithm, a norm or a division at 0,
    or train in bf16. If the scale is fixed, lower it.

    Fires when the loss scaler skips far more steps than it needs to find its scale.
    """
    step, memory = sample.current, sample.memory
    if not sample.facts.loss_scaled:
        return
    norm = step.history.get("grad_norm")
    # A NaN in the forward pass is for `nonfinite` to report.
    skipped = norm is not None and not math.isfinite(norm) and not _has_a_bad_forward(step)
    if norm is not None and math.isfinite(norm) and not memory.get("has_stepped"):
        memory |= {"has_stepped": True} | ({} if "alert" in memory else {"skips": []})
    skips = memory["skips"] = [n for n in memory.get("skips", []) if n > step.number - _AMONG_STEPS]
    skips += [step.number] if skipped else []
    limit = _SKIPS if memory.get("has_stepped") else _SKIPS_AT_THE_START
    if "alert" in memory and len(skips) < _SKIPS // 2:
        del memory["alert"]
    if "alert" in memory:
        layer, since = memory["alert"]
        yield Ongoing(layer, len(skips), limit, "", since=since)
    elif skipped and len(skips) >= limit:
        streak = _last_streak(skips)
        layer, since = memory["alert"] = [_origin(step), streak[0]]
        text = f"the loss scaler has skipped {len(streak)} of the last {step.number - since + 1} steps"
        text += ", and the NaN or Inf in the gradients begins in this block" if layer else ""
        yield Finding(layer, len(skips), limit, text, since=since)
    elif skipped:
        yield Ongoing(None, len(skips), limit, "", since=skips[0])


def _last_streak(skips: list[int]) -> list[int]:
    """Without the routine skips that came before the fault."""
    starts = (place for place in range(len(skips) // 2, 0, -1) if skips[place] - skips[place - 1] > _LONGEST_GAP)
    return skips[next(starts, 0) :]


def _has_a_bad_forward(step: Step) -> bool:
    return step.nonfinite is not None and step.nonfinite.where != "backward"


def _origin(step: Step) -> str | None:
    """A NaN flows backwards, and reaches a later block only through a tied weight, such as the head's."""
    blocks = itertools.dropwhile(lambda block: math.isfinite(step.grad_norms[block]), step.grad_norms)
    bad = list(itertools.takewhile(lambda block: not math.isfinite(step.grad_norms[block]), blocks))
    return bad[-1] if bad else None
