"""The rule over packed documents."""

from collections.abc import Iterator

from ...steps.packing import Packing
from ..finding import Finding
from ..rule import check
from ..sample import BuiltinSample

_CAUSES = {
    "no mask": "The attention call got neither cu_seqlens nor a mask that tells the documents apart",
    "mask": "The attention call's mask does not hide the other documents",
    "boundaries": "The attention kernel's cu_seqlens lack these boundaries",
}


@check(per_layer=False)
def packing_leak(sample: BuiltinSample) -> Iterator[Finding]:
    """Give attention a block-diagonal mask, or each document's cu_seqlens. With transformers, pass no attention_mask
    beside packed position_ids, not even one of all ones, and set use_cache=False.

    Fires when the first token of a packed document can see the last token of the one before.
    """
    packing = sample.fact(Packing)
    layers = {} if packing is None else packing.layers
    some_keep_apart = any(not layer.crossed for layer in layers.values())
    for order, (name, (boundaries, crossed, both_ways, cause)) in enumerate(layers.items()):
        # Beside layers that keep documents apart, one that looks both ways is cross-attention under another name.
        if crossed and not (some_keep_apart and both_ways == crossed):
            text = (
                f"position_ids restart within a row, but attention crosses {crossed} of {boundaries} such boundaries, "
                f"so packed documents see each other. {_CAUSES[cause]}"
            )
            yield Finding(name, crossed / boundaries, 0, text, severity=-order)
