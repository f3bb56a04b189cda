"""The tokens that `check_cache` is given, and which of them are padding."""

from typing import Any

import torch
from torch import Tensor, nn

from ..models import device_of

_MIN_TOKENS = 4


def token_ids(input_ids: Any, model: nn.Module | None) -> Tensor:
    """The argument `input_ids` as [batch, length], on the model's device."""
    try:
        tokens = torch.atleast_2d(torch.as_tensor(input_ids))
    except (TypeError, ValueError, RuntimeError, KeyError):
        tokens = None
    if tokens is None or tokens.ndim != 2 or tokens.is_floating_point():
        raise TypeError(
            '`input_ids` must be integers, [batch, length]: tokenizer(text, return_tensors="pt").input_ids.'
        )
    if tokens.shape[1] < _MIN_TOKENS:
        raise ValueError(f"check_cache() needs at least {_MIN_TOKENS} tokens, and got {tokens.shape[1]}. Try 16.")
    return tokens.long() if model is None else tokens.long().to(device_of(model))


def real_tokens(attention_mask: Any, tokens: Tensor) -> Tensor | None:
    """The argument `attention_mask` as booleans on the CPU. None if there is no padding."""
    if attention_mask is None:
        return None
    try:
        mask = torch.atleast_2d(torch.as_tensor(attention_mask)).cpu()
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise TypeError("`attention_mask` must be a tensor or a list, as a tokenizer returns it.") from error
    if mask.shape != tokens.shape or not ((mask == 0) | (mask == 1)).all() or not mask.bool().any(1).all():
        raise ValueError(
            f"`attention_mask` must have the shape of input_ids, {list(tokens.shape)}, with 0 for padding, 1 for a "
            f"real token, and a real token in every row. It is {list(mask.shape)}, and holds {mask.unique().tolist()}."
        )
    return None if mask.all() else mask.bool()


def prompt_length(length: int, real: Tensor | None) -> int:
    """How many tokens the first call gets: a third, and as in `generate()`, a real one in every row."""
    left_padding = 0 if real is None else int(real.int().argmax(1).max())
    return max(2, length // 3, min(left_padding + 1, length - 2))


def positions_of(tokens: Tensor, start: int, real: Tensor | None) -> Tensor:
    """The `position_ids` of a call's tokens. As in `generate()`, each row counts only its real tokens."""
    end = start + tokens.shape[1]
    if real is None:
        return torch.arange(start, end, device=tokens.device).repeat(len(tokens), 1)
    return (real.cumsum(1) - 1).clamp_min(0)[:, start:end].to(tokens.device).contiguous()


def zero_padding(tensor: Tensor, start: int, real: Tensor | None) -> Tensor:
    """A [batch, n, ...] tensor on the CPU with 0 at the padding, where any value is right. Other shapes are kept."""
    if real is None or tensor.ndim < 2:
        return tensor
    kept = real[:, start : start + tensor.shape[1]]
    if kept.shape != tensor.shape[:2]:
        return tensor
    return tensor.masked_fill(~kept.reshape(*kept.shape, *[1] * (tensor.ndim - 2)), 0)
