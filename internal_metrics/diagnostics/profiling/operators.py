"""Classify operators as matmul-like, pointwise, reduction, data movement and uncounted."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import flop_counter

from ...compat import dispatch
from ...hooks.attention.backends import kernel_call, kernel_class
from ...hooks.attention.backends.aten import SdpaKernelCall
from .formulas import FORMULAS, Formula, forward_kernel, kernel_flops

FLOPS, POINTWISE, REDUCTION, FREE, UNCOUNTED = range(5)
"""The kinds of operator. The first three are indices into `Frame.counts`."""

_DATA_MOVEMENT = re.compile(
    r"(new_)?(empty|zeros?|ones|full)(_like|_strided|_permuted)?|arange|linspace|eye|scalar_tensor|fill(_diagonal)?"
    r"|rand\w*|normal|uniform|bernoulli|exponential|clone|copy|to_copy|to|contiguous|cat|stack|repeat(_interleave)?"
    r"|index(_select|_put(_impl)?|_copy|_fill)?|gather|take|scatter|masked_(select|scatter)|\w+_scatter|embedding"
    r"|(select|slice|diagonal|unfold|as_strided)_backward|\w*pad\w*|roll|flip|tri[lu]|diag_embed|\w+_copy|set|resize"
    r"|unsafe_(view|split\w*|index)|local_scalar_dense|item|lift_fresh|assert\w+|is_\w+|sym_\w+|size|stride|dim|numel"
    r"|(un)?squeeze|transpose|t|detach|as_strided|record_stream|pin_memory|has_\w+|fused_sdp_choice|nested_\w+"
    r"|efficientzerotensor|one_hot|storage_offset|im2col"
)
_POINTWISE = re.compile(
    r"foreach_(?!norm|max|mm)\w+|fused_(adamw?|sgd|adagrad)|native_dropout\w*|masked_fill|where|rsub|floor_divide"
    r"|(gelu|silu|elu|mish|glu|softplus|hardtanh|hardswish|leaky_relu|log_sigmoid|threshold|prelu_kernel)\w*"
    r"|complex|polar|isin|bucketize|searchsorted|(de|fake_)?quantize\w*|i?(and|or|xor|[lr]shift)"
)
_REDUCTION = re.compile(
    r"(nan)?(sum|mean|median)|prod|a?(max|min)|aminmax|arg(max|min)|all|any|(var|std)(_mean)?|logsumexp|equal"
    r"|cum(sum|prod|max|min)|logcumsumexp|\w*softmax\w*|\w*norm(_backward|_legit\w*|_interface)?|foreach_max"
    r"|topk|sort|kthvalue|unique\w*|nonzero|count_nonzero|histc|bincount|multinomial|\w*loss\w*|\w*pool\w*"
    r"|index_(add|reduce)|scatter_(add|reduce)|embedding_(dense_backward|bag\w*)|is_(all|any)_true|col2im"
)
_FREE_NAMESPACES = ("prim", "profiler", "c10d", "_c10d_functional", "c10d_functional", "fsdp", "internal_metrics")
# For the most common operators, the Python bindings reach the same kernel with less overhead than torch.ops.
_BINDINGS: dict[str, Callable[..., Any]] = {
    "aten.add.Tensor": torch.add,
    "aten.cat.default": torch.cat,
    "aten.mean.dim": torch.mean,
    "aten.mul.Tensor": torch.mul,
    "aten.pow.Tensor_Scalar": torch.pow,
    "aten.rsqrt.default": torch.rsqrt,
    "aten.transpose.int": torch.transpose,
    "aten.view.default": Tensor.view,
}


class Rule(NamedTuple):
    """How to run and count one operator."""

    run: Callable[..., Any]
    kind: int
    formula: Formula | None
    name: str
    decompose: Callable[..., Any] | None = None
    """The kernel of a composite operator. Under `inference_mode()` these reach a dispatch mode undecomposed."""


def rule_for(operator: Any) -> Rule:
    """The rule for an operator overload or a higher-order operator. Formulas registered with torch fill the gaps."""
    rule = _builtin_rule(operator)
    registered = flop_counter.flop_registry.get(getattr(operator, "overloadpacket", None))
    if rule.kind == UNCOUNTED and not rule.decompose and registered:
        return Rule(rule.run, FLOPS, lambda args, kwargs, out: registered(*args, **kwargs, out_val=out), rule.name)
    return rule


@functools.cache
def _builtin_rule(operator: Any) -> Rule:
    name, run = (
        dispatch.operator_name(operator),
        _BINDINGS.get(str(operator)) or dispatch.entry_point(operator),
    )
    if formula := FORMULAS.get(name) or _attention_formula(operator, name):
        return Rule(run, FLOPS, formula, name)
    if decompose := dispatch.composite_kernel(operator):
        return Rule(run, FREE if operator.is_view else UNCOUNTED, None, name, decompose)
    kind = _kind(operator, name)
    return Rule(run, kind, {POINTWISE: _elements_written, REDUCTION: _elements_read}.get(kind), name)


def _kind(operator: Any, name: str) -> int:
    namespace, _, short_name = name.partition("::")
    short_name = short_name.strip("_")
    if namespace in _FREE_NAMESPACES or getattr(operator, "is_view", False):
        return FREE
    if namespace != "aten":
        return UNCOUNTED
    if _DATA_MOVEMENT.fullmatch(short_name):
        return FREE
    # Some in-place operators lack the tag that their out-of-place versions have.
    out_of_place = getattr(torch.ops.aten, short_name, None) if name.endswith("_") else None
    overloads = (
        [operator, *(getattr(out_of_place, overload) for overload in out_of_place.overloads())]
        if out_of_place
        else [operator]
    )
    if _POINTWISE.fullmatch(short_name) or any(torch.Tag.pointwise in overload.tags for overload in overloads):
        return POINTWISE
    return REDUCTION if _REDUCTION.fullmatch(short_name) else UNCOUNTED


def _attention_formula(operator: Any, name: str) -> Formula | None:
    forward = forward_kernel(name)
    if forward is None:
        return None
    # Backward counts as twice the forward, as for unfused attention: recomputed scores are not counted.
    factor = 1 if forward == name else 2

    if kernel_class(forward) is SdpaKernelCall and forward == name:
        return FORMULAS["higher_order::flex_attention"]  # q, k and v come first, and nothing else matters

    def formula(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
        return factor * kernel_flops(kernel_call(forward, operator, dispatch.bind_operator(operator, args, kwargs)))

    return formula


def _elements(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel()
    return sum(map(_elements, value)) if isinstance(value, list) else _elements(value[0]) if value else 0


def _elements_written(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    return out.numel() if type(out) is Tensor else _elements(args[0] if out is None else out)


def _elements_read(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    return _elements(args[0])
