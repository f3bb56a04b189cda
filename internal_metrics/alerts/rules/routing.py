"""Rules over mixture-of-experts layers."""

import math
from collections.abc import Iterator

from ..finding import Finding
from ..levels import grown
from ..rule import rule
from ..sample import BuiltinSample

_MIN_TOKENS = 16
_MIN_MEAN_LOAD = 8  # with fewer tokens an expert, chance alone leaves some without any
_RISE = 0.2
_TOTAL = 0.98


def concentration(load: list[float], top_k: int) -> float:
    """MaxVio over the largest that it can be: 0 for an even load, 1 when one expert gets every token."""
    return (max(load) * len(load) / sum(load) - 1) / (len(load) / top_k - 1)


@rule(evidence="maxvio", patient=True, index_name="expert", symptom="a router collapsed")
def router_collapse(sample: BuiltinSample) -> Iterator[Finding]:
    """Check that the balancing loss or bias is on; try a larger weight for it, or a lower learning rate.

    Fires when one expert gets nearly every token, or many get none. A router that was always skewed is no alarm,
    unless its collapse is total.
    """
    limits, memory = sample.thresholds, sample.memory
    for layer, load in sample.vectors.get("expert_load", {}).items():
        top_k, total = sample.facts.top_k.get(layer, 1), sum(load)
        if not math.isfinite(total) or top_k >= len(load) or total < _MIN_TOKENS * top_k:
            continue
        skew = concentration(load, top_k)
        dead = load.count(0) / len(load) if total >= _MIN_MEAN_LOAD * len(load) else 0.0
        best_skew, fewest_dead = memory.get(layer, (skew, dead))
        memory[layer] = [min(best_skew, skew), min(fewest_dead, dead)]
        limit = max(limits.router_concentration, min(best_skew + _RISE, _TOTAL))
        dead_limit = max(limits.dead_experts, fewest_dead + _RISE)
        busiest = load.index(max(load))
        text = (
            f"the busiest expert gets {max(load) * top_k / total:.0%} of the tokens where {top_k / len(load):.0%} "
            f"is even, and {load.count(0)} of {len(load)} experts get none"
        )
        if skew >= limit:
            text += f" (concentration {skew:.2f}, limit {limit:.2f})"
            yield Finding(layer, skew, limit, text, index=busiest, severity=skew)
        elif dead >= dead_limit:
            yield Finding(layer, dead, dead_limit, f"{text} (limit {dead_limit:.0%})", index=busiest, severity=skew)


@rule(evidence="expert_act_max_ratio", index_name="expert", symptom="an expert ran away")
def expert_blowup(sample: BuiltinSample) -> Iterator[Finding]:
    """Try clamping the activations inside the experts, more weight decay, or a lower learning rate.

    Fires when one expert's output is far larger than the median expert's, and was not at the start.
    """
    ratios = sample.finite("expert_act_max_ratio")
    for layer, limit in grown(ratios, sample.memory, sample.thresholds.expert_ratio, sample.thresholds.growth).items():
        ratio, expert = ratios[layer], sample.extreme("expert_act_rms", layer)
        text = f"its output RMS is {ratio:.3g} times the median expert's (limit {limit:.3g})"
        yield Finding(layer, ratio, limit, text, index=expert, severity=ratio / limit)
