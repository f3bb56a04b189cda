"""The FLOP formulas that the monitor and `profile` share. A multiply-accumulate is 2 FLOPs."""

from typing import TypeVar

from torch import Tensor

Count = TypeVar("Count", int, float, Tensor)


def matmul_flops(rows: Count, weights: int) -> Count:
    """Forward FLOPs of `rows` vectors through a matrix of `weights` elements."""
    return rows * (2 * weights)


def attention_flops(pairs: Count, heads: int, qk_dim: int, v_dim: int) -> Count:
    """Forward FLOPs of attention. `pairs` counts every query-key pair of a document, masked or not."""
    return pairs * (2 * heads * (qk_dim + v_dim))


def document_pairs(cu_q: Tensor, cu_k: Tensor) -> Tensor:
    """The query-key pairs of packed documents, from their cumulative lengths."""
    return (cu_q.diff().long() * cu_k.diff().long()).sum()
