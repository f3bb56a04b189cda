"""Rules over attention layers."""

from collections.abc import Iterator

from ..finding import Finding
from ..levels import follow, grown
from ..rule import rule
from ..sample import BuiltinSample


@rule(evidence="attn_max_logits", index_name="head", symptom="attention logits grew")
def attn_logit_growth(sample: BuiltinSample) -> Iterator[Finding]:
    """Try a lower learning rate, QK-norm, or capping the logits.

    Fires when a layer's largest logit is high, and well above where it started. Without logits, it reads the LSE.
    """
    logits = sample.finite("attn_max_logits")
    values = sample.finite("attn_max_lse") | logits
    for layer, limit in grown(values, sample.memory, sample.thresholds.attn_logit, sample.thresholds.growth).items():
        value, start = values[layer], sample.memory[layer][0]
        family, name = ("attn_max_logits", "logit") if layer in logits else ("attn_max_lse", "log-sum-exp")
        text = f"the largest attention {name} is {value:.4g} (limit {limit:.4g}), up from {start:.3g} at the start"
        head = sample.extreme(f"{family}_by_head", layer)
        yield Finding(layer, value, limit, text, index=head, severity=value / limit)


@rule(evidence="attn_min_entropy", patient=True, index_name="head", symptom="attention collapsed")
def attn_entropy_collapse(sample: BuiltinSample) -> Iterator[Finding]:
    """Try a lower learning rate, a longer warm-up, or QK-norm.

    Fires when a whole layer has come to attend to single keys, or one head has done so suddenly. One head that
    sharpens gradually is no alarm: healthy models learn heads that look only at the previous token.
    """
    floor, fall = sample.thresholds.attn_entropy, sample.thresholds.attn_entropy_fall
    lowest_heads = sample.finite("attn_min_entropy")
    for layer, mean in sample.finite("attn_entropy").items():
        lowest = lowest_heads.get(layer, mean)
        start, recent = sample.memory.get(layer, (mean, max(lowest, floor)))
        head = sample.extreme("attn_entropy_by_head", layer, lowest=True)
        if mean < min(floor, start - fall):
            text = f"the layer's attention entropy is {mean:.3g} nats (limit {floor:.3g}), down from {start:.3g}"
            yield Finding(layer, mean, floor, text, index=head, severity=start - mean)
        elif lowest < min(floor, recent - fall):
            text = f"one head's attention entropy is {lowest:.3g} nats (limit {floor:.3g}), down from {recent:.3g}"
            yield Finding(layer, lowest, floor, text, index=head, severity=recent - lowest)
        else:
            sample.memory[layer] = [start, follow(recent, max(lowest, floor))]
