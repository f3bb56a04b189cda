"""`scaled_dot_product_attention`, which picks a kernel and drops its LSE, and `nn.MultiheadAttention`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ....compat.dispatch import LightMode, bind_operator, call_under, composite_kernel, operator_name
from ....compat.patching import never_compiled_alone
from ....guard import contain
from ...batch import Batch, by_name
from ...channel import local
from ...types import AttnMask, AttnShape, Unreadable, Wanted
from .. import softmax
from ..fused import read_kernel, stats_by_formula
from ..kernels import KernelCall
from ..masks import is_like_a_mask, stored
from ..readings import MaterializedScores, NotReadable, Readable, Reading
from ..softmax import RowStats, Scores
from .base import Backend, Call
from .fused_kernels import kernel_call, kernel_class

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


class KernelSpy(LightMode):
    """Open around one SDPA call: notes the fused kernel that it chose, or the scores of its math path."""

    def __init__(self) -> None:
        super().__init__()
        self.call: KernelCall | None = None
        self.outputs: Sequence[Any] = ()
        self.scores: Tensor | None = None
        self.error: Exception | None = None  # of ours. It waits here, so that the model's call goes on

    @never_compiled_alone
    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        choose, call, kwargs = None, None, kwargs or {}
        try:
            name = operator_name(func)
            if name == "aten::scaled_dot_product_attention":
                choose = composite_kernel(func)
            elif kernel_class(name):
                given = kernel_call(name, func, bind_operator(func, args, kwargs))
                self.call = call = given.keeping_lse()  # without gradients, some kernels would leave it unwritten
                args, kwargs = (args, kwargs) if call is given else ((), dict(call.arguments))
            elif name in ("aten::_safe_softmax", "aten::_softmax"):
                self.scores = args[0]
        except Exception as error:
            contain(error)
            self.error = error
        if choose:  # below autograd, as inside an operator or in inference mode, it has yet to pick its kernel
            return call_under(self, choose, args, kwargs)
        result = func(*args, **kwargs)
        if call is not None:
            self.outputs = result
        return result


class SpiedCall(NamedTuple):
    """What a `KernelSpy` saw. It never passes through a graph."""

    spy: KernelSpy
    output: Tensor
    mask: Tensor | None
    qk_dim: int
    v_dim: int
    rows: int | None

    def read(self, wanted: Wanted, batch: Batch) -> Reading:
        spy = self.spy
        if spy.error is not None:
            raise spy.error
        if spy.call is None and spy.scores is None:
            raise Unreadable("SDPA ran a kernel that is not known")
        if spy.call is None:
            assert spy.scores is not None
            return MaterializedScores(spy.scores, self.output, self.qk_dim, self.v_dim, self.rows).read(wanted, batch)
        boolean = self.mask is not None and self.mask.dtype == torch.bool
        call = dataclasses.replace(spy.call, mask=self.mask) if boolean else spy.call
        if hasattr(spy.outputs[0], "to_local"):
            return _read_dtensor_kernel(call, spy.outputs, wanted)
        return read_kernel(call, spy.outputs, wanted)


class SdpaArguments(NamedTuple):
    """A call whose kernel could not be watched, because it is inside a compiled graph."""

    query: Tensor
    key: Tensor
    output: Tensor
    mask: Tensor | None
    causal: bool
    scale: float | None
    rows: int | None = None

    def read(self, wanted: Wanted, batch: Batch) -> Reading:
        output, mask, rows = self.output, self.mask, self.rows
        q, k = self.query.to(output.dtype), self.key.to(output.dtype)  # as autocast did
        if q.ndim == 3 and rows and len(q) % rows == 0:
            q, k = q.unflatten(0, (rows, -1)), k.unflatten(0, (rows, -1))
            if mask is not None and mask.ndim == 3 and len(mask) > 1:
                mask = mask.unflatten(0, (rows, -1))
        if q.ndim != 4:
            raise Unreadable(f"its queries have the shape {list(q.shape)}, not [batch, heads, queries, dim]")
        visible = AttnMask((None, 0 if self.causal else None), mask)
        shape = AttnShape(q.shape[0], q.shape[1], q.shape[2], k.shape[2], q.shape[3], output.shape[-1], mask=visible)
        if not any(wanted):
            return Reading(output, RowStats(), shape)
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = Scores(q, k, scale, mask, window=visible.window)
        bias = stored(mask).to(q.dtype) if mask is not None and mask.is_floating_point() else None
        if softmax.prefers_tiles(q) or (bias is not None and (self.causal or not is_like_a_mask(bias))):
            stats, advice = stats_by_formula(scores, wanted)
            return Reading(output, stats, shape, advice=advice)
        mask = mask if bias is None else bias.expand(*bias.shape[:-1], k.shape[2])
        spy, options = KernelSpy(), {"is_causal": self.causal, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
        call_under(spy, functional.scaled_dot_product_attention, (q, k, k, mask), options)
        return SpiedCall(spy, output, mask, 0, 0, rows).read(wanted, batch)._replace(shape=shape)


class Sdpa(Backend):
    """In eager mode a dispatch mode takes the LSE from whichever kernel runs."""

    def matches(self, name: str) -> bool:
        return name in ("scaled_dot_product_attention", "aten::scaled_dot_product_attention")

    def spy(self, call: Call) -> KernelSpy | None:
        nested = by_name(_PARAMETERS, call.args, call.kwargs)["query"].is_nested
        return None if torch.compiler.is_dynamo_compiling() or nested or not any(call.wanted) else KernelSpy()

    def note(self, call: Call, result: Tensor, spy: KernelSpy | None) -> Readable:
        given = by_name(_PARAMETERS, call.args, call.kwargs)
        q, mask = given["query"], given.get("attn_mask")
        if q.is_nested:
            return NotReadable("it attends over nested tensors")
        if spy is not None:
            return SpiedCall(spy, result, mask, q.shape[-1], result.shape[-1], call.rows)
        return SdpaArguments(
            q, given["key"], result, mask, given.get("is_causal", False), given.get("scale"), call.rows
        )


class MultiHead(Backend):
    """A function mode sees this function as a whole, and not the SDPA call or the softmax inside it."""

    def matches(self, name: str) -> bool:
        return name == "multi_head_attention_forward"

    def spy(self, call: Call) -> KernelSpy | None:
        return None if torch.compiler.is_dynamo_compiling() else KernelSpy()

    def note(self, call: Call, result: Any, spy: KernelSpy | None) -> Readable:
        if spy is None:
            return NotReadable("nn.MultiheadAttention cannot be read inside a compiled graph")
        query, heads = call.args[0], call.args[4]
        dim = query.shape[-1] // heads
        return SpiedCall(spy, result[0], None, dim, dim, query.shape[1] if query.ndim == 3 else 1)


def _read_dtensor_kernel(call: KernelCall, outputs: Sequence[Any], wanted: Wanted) -> Reading:
    output = outputs[0]
    ring = any(placement.is_shard(2) for placement in output.placements)
    if not ring and any(call.get(role).placements != output.placements for role in "qk"):
        raise Unreadable("its queries and keys are DTensors that SDPA had to redistribute")
    own = dataclasses.replace(call, arguments={key: local(value) for key, value in call.arguments.items()})
    # Ring attention merges the LSE over all ranks' keys, but another pass would see only this rank's.
    reading = read_kernel(own, [local(part) for part in outputs[:2]], Wanted(lse=any(wanted)) if ring else wanted)
    return reading._replace(shape=reading.shape._replace(keys=call.get("k").shape[2]))
