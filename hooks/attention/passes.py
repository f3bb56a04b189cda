"""What a fused kernel's own LSE tells, and what more passes of the kernel do.

With its scale multiplied by `SHARPNESS`, a kernel's LSE over `SHARPNESS` is the largest score. With the keys as its
values, its output is the mean key, and the entropy is LSE − scale · q · mean key.

A mask of floats cannot be told from a bias without reading the device, so it is taken for one: it is sharpened with
the scores, and one more pass gives its mean, which the entropy also loses.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...compat.dispatch import efficient_attention_lse
from ...guard import contain
from ..types import Wanted
from .kernels import KernelCall
from .masks import is_like_a_mask, stored
from .softmax import RowStats

SHARPNESS = 2.0**14  # the error in the largest score is at most ln(keys) / SHARPNESS
_MASK_ELEMENTS = 2**26  # of the part of a mask that is converted at a time


def checked_lse(call: KernelCall, outputs: Sequence[Any]) -> Tensor:
    """A kernel's LSE, with -inf for a query without keys, and NaN where its query or any key of its head is not finite.

    Kernels hide a NaN score. flash-attn 2 writes +inf and versions 3 and 4 -inf, as for a query without keys; where
    they split the keys, the part with the NaN drops out. The CPU kernel may write 0 for both the LSE and the output.
    So only the inputs can tell.
    """
    lse = call.keeping_lse().lse_of(outputs)
    assert lse is not None
    q, k = call.bhld(call.get("q")), call.bhld(call.get("k"))
    lse = call.lse_rows(lse)
    if _may_lack_keys(call):
        lse = lse.nan_to_num(torch.nan, posinf=-torch.inf, neginf=-torch.inf)
    queries, keys = q.sum(3, dtype=torch.float32), k.sum((2, 3), dtype=torch.float32)
    by_key_head = (k.shape[1], -1)
    lse = torch.addcmul(
        lse.unflatten(1, by_key_head), queries.unflatten(1, by_key_head), keys[..., None, None], value=0
    ).flatten(1, 2)  # 0 × NaN is NaN
    keyless = call.keyless_queries()
    return lse if keyless is None else lse.masked_fill(keyless, -torch.inf)


def stats_by_passes(call: KernelCall, outputs: Sequence[Any] | None, wanted: Wanted) -> RowStats:
    """As much as the kernel can tell. `outputs` are the model's own, if their LSE is over the keys alone."""
    repeatable = call.repeatable and call.get("alibi_slopes") is None
    if outputs is not None:
        lse = checked_lse(call, outputs)
    elif repeatable:
        lse = checked_lse(call, call.repeat())
    else:
        return RowStats()
    if not repeatable or call.used(("softcap", "score_mod")):  # the scores are not proportional to q·k
        return RowStats(lse)
    mean_score: Callable[[KernelCall], Tensor] = _mean_score
    if call.get("bias") is not None and call.mask is None:
        is_fit = call.name.startswith("aten::_scaled_dot_product") and not call.get("causal")
        if not (is_fit and is_like_a_mask(call.get("bias"))):
            return RowStats(lse)
        top = stored(call.get("bias")).amax(-1)
        lse = lse + top.where(top.isnan(), 0)  # kernels hide a NaN of the mask too
        mean_score = functools.partial(_mean_masked_score, lse=lse, top=top)
    largest = entropy = None
    if wanted.max_logits and (sharp := _unless_refused(_sharpened_lse, call)) is not None:
        largest = torch.minimum(sharp / SHARPNESS, lse)  # the LSE also brings its NaN, and its -inf without keys
    if wanted.entropy and call.get("q").element_size() > 1 and (mean := _unless_refused(mean_score, call)) is not None:
        entropy = lse - mean
    return RowStats(lse, largest, entropy)


def _may_lack_keys(call: KernelCall) -> bool:
    """Whether a query that `keyless_queries` does not name may see no key. SDPA has neither windows nor documents."""
    if not call.name.startswith("aten::_scaled_dot_product"):
        return True
    return bool(call.get("causal")) and (
        call.get("bias") is not None or call.get("q").shape[2] > call.get("k").shape[2]
    )


def _unless_refused(another_pass: Callable[[KernelCall], Tensor], call: KernelCall) -> Tensor | None:
    """A kernel that refuses one pass must not cost the other statistics."""
    try:
        return another_pass(call)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        contain(error)
        return None


def _mean_score(call: KernelCall) -> Tensor:
    """Values may be narrower than keys, as in MLA, and kernels accept few pairs of widths. So keep the model's."""
    q, width = call.bhld(call.get("q")), call.get("v").shape[-1]
    total = None
    for queries, keys in zip(q.split(width, -1), call.get("k").split(width, -1), strict=True):
        values = keys if keys.shape[-1] == width else functional.pad(keys, (0, width - keys.shape[-1]))
        mean_key = call.bhld(call.repeat(v=values)[0])[..., : keys.shape[-1]]
        part = torch.linalg.vecdot(queries.float(), mean_key.float())
        total = part if total is None else total + part
    assert total is not None
    return total * call.scale


def _mean_masked_score(call: KernelCall, lse: Tensor, top: Tensor) -> Tensor:
    """`top` is each row's largest bias. Adding log(1 + gap) to a score weights its key by 1 + gap, gap = top − bias."""

    def weighted(bias: Tensor, out: Tensor) -> None:
        gap = bias.amax(-1, keepdim=True) - bias
        torch.nan_to_num(gap.log1p().sub_(gap), -torch.inf, neginf=-torch.inf, out=out)

    mean_gap = (_efficient_lse(call, call.get("bias"), weighted, call.scale) - (lse - top)).expm1()
    return _mean_score(call) + (top - mean_gap)


def _sharpened_lse(call: KernelCall) -> Tensor:
    scale = call.scale * SHARPNESS
    if call.mask is None and (bias := call.get("bias")) is not None:
        return _efficient_lse(call, bias, lambda part, out: torch.mul(part, SHARPNESS, out=out), scale)
    if call.mask is not None and "cudnn" in call.name:
        # cuDNN gets its mask as a finite bias, which sharpened scores would overcome. The efficient kernel takes -inf.
        return _efficient_lse(call, call.mask, lambda visible, out: torch.log(visible, out=out), scale)
    return call.lse_rows(call.repeat(scale=scale)[1])


def _efficient_lse(call: KernelCall, mask: Tensor, as_bias: Callable[[Tensor, Tensor], Any], scale: float) -> Tensor:
    """SDPA's efficient kernel on a call's queries and keys. `as_bias(part of the mask, out)` writes its bias."""
    q, k, mask = call.get("q"), call.get("k"), stored(mask)
    keys = k.shape[2]
    k = k if k.shape[1] == q.shape[1] else k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    mask = mask.expand(*(mask.shape[:-1] or (1,)), keys)
    rows = q.shape[2] if mask.shape[-2] == 1 else max(1, _MASK_ELEMENTS // (mask.numel() // q.shape[2]))
    parts = []
    for queries, part in zip(q.split(rows, 2), mask.split(rows, -2), strict=True):
        bias = q.new_empty(*part.shape[:-1], keys + -keys % 16)[..., :keys]  # the kernel needs aligned rows
        as_bias(part, bias)
        parts.append(efficient_attention_lse(queries, k, bias.expand(*queries.shape[:3], keys), scale))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)
