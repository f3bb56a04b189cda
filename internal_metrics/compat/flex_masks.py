"""What FlexAttention's mask hides, at a cost that is linear in the length. Only runs under Dynamo."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def most_keys(block_mask: tuple[Any, ...]) -> Tensor:
    """The keys in all the blocks that one query visits, at most."""
    partial, full, block_size = block_mask[2], block_mask[4], block_mask[-2]
    return (partial if full is None else partial + full).amax().long() * block_size


def neighbours(score_mod: Callable[..., Tensor], block_mask: tuple[Any, ...], q: Tensor) -> Tensor:
    """As `AttnMask.neighbours`. Where two blocks meet, the lists of blocks may hide more, so it gives false."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    mask_mod, block_size = block_mask[-1], block_mask[-2]

    def sees(row: Tensor, query: Tensor, key: Tensor) -> Tensor:
        head = torch.zeros_like(query)
        score = score_mod(torch.zeros_like(query, dtype=q.dtype), row, head, query, key)
        return mask_mod(row, head, query, key) & (score > -50)

    rows, later = torch.arange(q.shape[0], device=q.device), torch.arange(1, q.shape[2], device=q.device)
    each = torch.vmap(torch.vmap(sees, (None, 0, 0)), (0, None, None))
    with TransformGetItemToIndex():
        both = torch.stack((each(rows, later, later - 1), each(rows, later - 1, later)))
    return both & (later % block_size != 0)
