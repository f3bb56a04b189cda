"""FLOPs of the matmul-like operators, from their arguments and output."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...flops.formulas import attention_flops, document_pairs, matmul_flops
from ...hooks.attention.backends import kernel_class
from ...hooks.attention.kernels import KernelCall

Formula = Callable[[tuple[Any, ...], dict[str, Any], Any], int]
FORMULAS: dict[str, Formula] = {}


def _formula(names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        FORMULAS.update({name if "::" in name else f"aten::{name}": formula for name in names.split()})
        return formula

    return register


def _product(left: Tensor, out: Tensor) -> int:
    """Each output element is a dot product along the left operand's last dimension, however the right is packed."""
    if left.layout not in (torch.strided, torch.jagged):
        raise NotImplementedError("a sparse operand")
    return matmul_flops(out.numel(), left.size(-1))


@_formula(
    "mm bmm mv dot vdot matmul linear mkldnn_linear _int_mm _scaled_mm _scaled_mm_v2 _weight_int8pack_mm "
    "_weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros "
    "_dyn_quant_matmul_4bit _mixed_dtypes_linear quantized::linear quantized::linear_relu quantized::matmul "
    "quantized::linear_dynamic quantized::linear_relu_dynamic quantized::linear_dynamic_fp16 "
    "quantized::int4mm_packed_weight_cpu onednn::qlinear_pointwise mkldnn::_linear_pointwise"
)
def _matmul(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    two_per_element = args[0].element_size() == 1 and "x2" in str(args[0].dtype)  # float4_e2m1fn_x2
    return _product(args[0], out) * (2 if two_per_element else 1)


@_formula("addmm addmm_ baddbmm baddbmm_ addmv addmv_ _addmm_activation")
def _biased_matmul(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    return _product(args[1], out)


@_formula("addbmm addbmm_")
def _summed_matmuls(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    return _product(args[1], out) * len(args[1])


@_formula("addr addr_")
def _outer_product(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    return matmul_flops(out.numel(), 1)


@_formula("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 transformers::grouped_mm_fallback")
def _grouped_matmul(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    left, right, *rest = args
    if left.ndim == right.ndim == 3:
        return _product(left, out)
    offsets = next(x for x in (*rest, *kwargs.values()) if isinstance(x, Tensor) and x.dtype == torch.int32)
    used = int(offsets[-1])  # rows after the last group are unused
    if right.ndim == 3:
        return matmul_flops(used, right.shape[1] * right.shape[2])
    return matmul_flops(used, left.shape[-2] * (left.shape[-1] if left.ndim == 3 else right.shape[-1]))


@_formula("transformers::grouped_mm_fallback_backward")
def _grouped_matmul_backward(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    return 2 * _grouped_matmul(args, kwargs, out)


@_formula("convolution _convolution convolution_overrideable")
def _convolution(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    image, weight, transposed = args[0], args[1], args[6]
    return matmul_flops((image if transposed else out).numel(), math.prod(weight.shape[1:]))


@_formula("convolution_backward")
def _convolution_backward(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    return sum(args[10][:2]) * _convolution(args[1:], kwargs, args[0])


@_formula("quantized::conv1d quantized::conv2d quantized::conv3d quantized::conv1d_relu quantized::conv2d_relu")
def _quantized_convolution(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    return matmul_flops(out.numel(), math.prod(args[1].unpack()[0].shape[1:]))


def _attention(q: Tensor, k: Tensor, v: Tensor) -> int:
    """On [batch, heads, length, dim]."""
    if q.is_nested:
        return sum(_attention(*(x[None] for x in row)) for row in zip(q.unbind(), k.unbind(), v.unbind(), strict=True))
    return attention_flops(q.shape[0] * q.shape[2] * k.shape[2], q.shape[1], q.shape[3], v.shape[3])


@_formula("higher_order::flex_attention _scaled_dot_product_attention_math_for_mps")
def _heads_first_attention(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    return _attention(*args[:3])


@_formula("higher_order::flex_attention_backward")
def _flex_attention_backward(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    return 2 * _attention(*args[:3])


@_formula("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _fused_torch_layer(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> int:
    """The inference fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer: self-attention only."""
    hidden = args[0]
    lengths = [len(row) for row in hidden.unbind()]
    first_weight = 5 if isinstance(args[1], Tensor) else 3
    last_weight = 9 if isinstance(args[1], Tensor) else 18
    weights = sum(x.numel() for x in args[first_weight:last_weight] if isinstance(x, Tensor) and x.ndim == 2)
    width = hidden.size(-1)
    return matmul_flops(sum(lengths), weights) + attention_flops(sum(n * n for n in lengths), 1, width, width)


def forward_kernel(name: str) -> str | None:
    """The name of the fused attention kernel that `name` is, or is the backward of."""
    spellings = (name, name.removesuffix("_backward"), name.replace("backward", "forward"), re.sub("bwd$", "fwd", name))
    return next(filter(kernel_class, spellings), None)


def kernel_flops(call: KernelCall) -> int:
    """Forward FLOPs of a fused attention kernel, on dense, packed or cached keys."""
    q, k, v = (call.bhld(call.get(role)) for role in "qkv")
    cu_q, cu_k = (None if call.heads_first and call.get("q").ndim == 4 else call.get(role) for role in ("cu_q", "cu_k"))
    used_q, used_k = call.get("seqused_q"), call.get("seqused_k")
    if cu_q is None and cu_k is None and used_q is None and used_k is None:
        return _attention(q, k, v)
    if cu_q is not None and cu_k is not None and used_q is None and used_k is None:
        pairs = document_pairs(cu_q, cu_k)
    else:
        queries, keys = (
            used.long() if used is not None else x.shape[2] if cu is None else cu.diff().long()
            for used, cu, x in ((used_q, cu_q, q), (used_k, cu_k, k))
        )
        pairs = torch.as_tensor(queries * keys).sum()
    return attention_flops(int(pairs), q.shape[1], q.shape[3], v.shape[3])
