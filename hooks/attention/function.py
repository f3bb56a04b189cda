"""`attention()`: one call over several backends, which can also return the LSE and the largest logits."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...compat.dispatch import unobserved
from ...compat.patching import Patches
from ...notices import Notices
from ..batch import Batch
from ..types import AttnOutput, Wanted
from .backends import Call, backend_for
from .backends.functions import make_python_kernels_visible
from .backends.sdpa import SdpaArguments
from .readings import Readable, as_output

_FLASH_MODULES = {"flash2": "flash_attn", "flash3": "flash_attn_interface", "flash4": "flash_attn.cute"}
BACKENDS = ("auto", "eager", "sdpa", "flex", "varlen", *_FLASH_MODULES)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    return_max_logits: bool = False,
    backend: str = "auto",
) -> AttnOutput:
    """Softmax attention over several backends, which can also return the LSE and the largest logits.

    Args:
        q: Queries, [batch, heads, queries, dim].
        k: Keys, [batch, key heads, keys, dim]. `q`'s heads must be a multiple of these.
        v: Values, [batch, key heads, keys, value dim].
        attn_mask: As in `scaled_dot_product_attention`: true where a key is visible, or a bias to add.
        is_causal: Hide later keys. It cannot be combined with `attn_mask`.
        scale: The factor on q·k. By default 1 / √dim.
        dropout_p: The probability of dropping an attention weight. The statistics are taken before dropout.
        return_lse: Also give "softmax_lse".
        return_max_logits: Also give "max_logits".
        backend: "auto" or "sdpa", which picks its own fastest kernel; or "eager", "flex", "varlen", "flash2",
            "flash3" or "flash4".

    Returns:
        An `AttnOutput`. Its "output" is differentiable, and the statistics are not.

    Example:
        >>> result = attention(q, k, v, is_causal=True, return_max_logits=True)
        >>> result["output"].shape, result["max_logits"].shape  # [batch, heads, queries, dim], [heads]
    """
    _check(q, k, v, attn_mask, is_causal, dropout_p, backend)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    wanted = Wanted(return_lse, return_max_logits)
    run = {"eager": _eager, "flex": _flex, "sdpa": _sdpa, "auto": _sdpa}.get(backend) or _flash(backend)
    if not any(wanted):
        return {"output": run(q, k, v, attn_mask, is_causal, scale, dropout_p)}
    noted = None
    if torch.compiler.is_compiling() or backend in ("eager", "flex"):
        output = run(q, k, v, attn_mask, is_causal, scale, dropout_p)
    else:
        with contextlib.closing(Patches(Notices())) as patches, _KernelWatch(wanted) as watch:
            if run is not _sdpa:
                make_python_kernels_visible(patches)
            output = run(q, k, v, attn_mask, is_causal, scale, dropout_p)
        noted = watch.noted
    if noted is None:
        lse, largest = _statistics(q.detach(), k.detach(), output.detach(), _detached(attn_mask), is_causal, scale)
    else:
        found = _read(noted, Wanted(True, return_max_logits))
        lse, largest = found.get("softmax_lse"), found.get("max_logits")
        if lse is not None and backend == "varlen":
            lse = lse[0].unflatten(1, (len(q), -1)).transpose(0, 1)
    result: AttnOutput = {"output": output}  # Dynamo cannot call a TypedDict that has optional keys
    if return_lse:
        result["softmax_lse"] = lse
    if return_max_logits:
        result["max_logits"] = largest
    return result


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: float, backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"Unknown attention backend {backend!r}. Use one of: {', '.join(BACKENDS)}.")
    if q.ndim != 4 or k.ndim != 4 or k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1] or q.shape[3] != k.shape[3]:
        raise ValueError(
            "attention() takes [batch, heads, length, dim] tensors, with q's heads a multiple of k's and v's; "
            f"got q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}."
        )
    if causal and mask is not None:
        raise ValueError("Pass attn_mask or is_causal, not both: put the causal pattern into the mask.")
    if backend in ("varlen", *_FLASH_MODULES) and (mask is not None or (causal and q.shape[2] != k.shape[2])):
        raise ValueError(
            f"The {backend} backend takes no attn_mask, and is_causal only with equal lengths. Use 'sdpa'."
        )
    if dropout and backend in ("flex", "varlen", "flash3", "flash4"):
        raise ValueError(f"The {backend} backend has no dropout. Use 'sdpa', or dropout_p=0.")


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


@torch.library.custom_op("internal_metrics::attention_statistics", mutates_args=())
def _statistics(
    q: Tensor, k: Tensor, output: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    found = _read(SdpaArguments(q, k, output, mask, causal, scale), Wanted(lse=True, max_logits=True))
    return found["softmax_lse"].contiguous(), found["max_logits"]


@_statistics.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape[:3], dtype=torch.float32), q.new_empty(q.shape[1], dtype=torch.float32)


def _read(noted: Readable, wanted: Wanted) -> AttnOutput:
    with unobserved():
        reading = noted.read(wanted, Batch(is_training=True))
        if reading.advice:
            Notices()(reading.advice)
        return as_output(reading, Batch(is_training=True), wanted)


class _KernelWatch(TorchFunctionMode):
    """Notes the kernel that a call ends in."""

    def __init__(self, wanted: Wanted) -> None:
        self.wanted = wanted
        self.noted: Readable | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if (backend := backend_for(func)) is None:
            return func(*args, **(kwargs or {}))
        call = Call(func, args, kwargs or {}, self.wanted)
        result, spy = backend.run(call)
        self.noted = backend.note(call, result, spy)
        return result


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float) -> Tensor:
    return functional.scaled_dot_product_attention(
        q, k, v, mask, dropout, causal, scale=scale, enable_gqa=bool(q.shape[1] != k.shape[1])
    )


def _eager(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float) -> Tensor:
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = q @ k.mT * scale
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    least = torch.finfo(scores.dtype).min
    if mask is not None:
        scores = (scores + mask).clamp(min=least) if mask.is_floating_point() else scores.masked_fill(~mask, least)
    weights = scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(v.dtype)
    return functional.dropout(weights.masked_fill(scores == least, 0), dropout) @ v


def _flex(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    full = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if full is None:
            return torch.where(i >= j, score, -torch.inf) if causal else score
        return (
            score + full[b, h, i, j] if full.is_floating_point() else torch.where(full[b, h, i, j], score, -torch.inf)
        )

    return flex_attention(q, k, v, score_mod, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


def _varlen(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    cu_q, cu_k = (torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * t.shape[2] for t in (q, k))
    queries, keys, values = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))
    window = (-1, 0 if causal else -1)
    output: Any = varlen_attn(
        queries, keys, values, cu_q, cu_k, q.shape[2], k.shape[2], scale=scale, window_size=window
    )
    return output.unflatten(0, (len(q), -1)).transpose(1, 2)


def _flash(backend: str) -> Callable[..., Tensor]:
    if backend == "varlen":
        return _varlen
    try:
        function = importlib.import_module(_FLASH_MODULES[backend]).flash_attn_func
    except ImportError as error:
        raise ImportError(
            f"The {backend} backend needs {_FLASH_MODULES[backend]}, which did not import ({error}). "
            "Install that version of flash-attn, or use backend='sdpa'."
        ) from error

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float) -> Tensor:
        options = {"dropout_p": dropout} if dropout else {}
        result = function(*(t.transpose(1, 2) for t in (q, k, v)), softmax_scale=scale, causal=causal, **options)
        return (result if isinstance(result, Tensor) else result[0]).transpose(1, 2)

    return run
