"""Tell blocks from the layers inside them, and find the one in which a NaN began."""

import math
from collections.abc import Collection, Mapping

from ..steps import NonFinite

_FAMILIES = {
    "weights": ("weight_rms", "adapter_rms"),
    "forward": ("act_max", "attn_max_lse", "attn_max_logits", "router_logits_max"),
    "backward": ("grad_norm",),
}


def outermost(layers: Collection[str]) -> list[str]:
    """Those of `layers` that lie in no other."""
    return [
        layer
        for layer in layers
        if not any(layer.rsplit(".", cuts)[0] in layers for cuts in range(1, layer.count(".") + 1))
    ]


def first_in_scalars(step: int, scalars: Mapping[str, Mapping[str, float]]) -> NonFinite | None:
    """Where a sample's NaN or Inf began. `scalars` are by family and layer."""
    for where in ("weights", "forward", "backward"):
        for family in _FAMILIES[where]:
            values = scalars.get(family, {})
            if layers := outermost([layer for layer, value in values.items() if not math.isfinite(value)]):
                blocks = (layer for layer in (layers[::-1] if where == "backward" else layers) if layer != "total")
                return NonFinite(step, next(blocks, None), where)
    return None
