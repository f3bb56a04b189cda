"""Work out why a cached run went wrong, from its trace and from runs with one thing changed."""

from collections.abc import Callable

import torch
from torch import Tensor

from .inputs import zero_padding
from .result import MASK, NOT_READ, NOT_WRITTEN, POSITIONS, UNKNOWN
from .traces import Trace, token_errors

LogitsFn = Callable[[Tensor], Tensor | None]
"""Tokens -> their logits, or None if the run raised."""


def different_tokens(tokens: Tensor) -> Tensor:
    """A sequence that differs at every position, and stays within the vocabulary."""
    return torch.where(tokens > 0, tokens - 1, tokens + 1)


def misrotated_key(trace: Trace, prefill: Trace, length: int, tolerance: float) -> tuple[int, int] | None:
    """The first (position, cache layer) whose key differs from a single prefill's while its value agrees.

    Both come from the same hidden state, and RoPE rotates only the key. So this reveals a wrong position even when
    the change in the logits is smaller than half-precision rounding.
    """
    layers = zip(*(getattr(run.cache, "layers", ()) for run in (trace, prefill)), strict=False)
    for index, pair in enumerate(layers):
        tensors = [getattr(layer, name, None) for name in ("keys", "values") for layer in pair]
        kv = [_by_token(x[:, :, :length], trace.real) for x in tensors if isinstance(x, Tensor) and x.ndim == 4]
        if len(kv) < 4 or len({x.shape[:2] for x in kv}) > 1 or not all(x.numel() for x in kv):
            continue
        keys, values = token_errors(kv[0], kv[1]), token_errors(kv[2], kv[3])
        if values.max() > tolerance / 4:  # the layer's input is already wrong, so its keys prove nothing
            return None
        misrotated = (keys > max(tolerance / 4, 8 * float(values.max()))).nonzero()
        if len(misrotated):
            return int(misrotated[0]) + length - len(keys), index  # a sliding window keeps the last tokens
    return None


def shifted_position(trace: Trace, reference: Trace) -> tuple[int, str] | None:
    """The first token for which two runs passed different `position_ids` to the layers, and a message about it."""
    if len(trace.positions) != len(trace.starts) or 0 not in reference.positions:
        return None
    rows = 1 if trace.real is None else len(trace.real)  # without padding, all rows have the same positions
    wrong = []
    for row in range(rows):
        given, correct = (
            [value for ids in run.positions.values() for value in _row(ids, row)] for run in (trace, reference)
        )
        pairs = enumerate(zip(given, correct[trace.starts[0] :], strict=False), trace.starts[0])
        for position, (got, expected) in pairs:
            if got != expected and (trace.real is None or trace.real[row, position : position + 1].any()):
                token = f"Token {position}" if rows == 1 else f"Token {position} of row {row}"
                wrong.append((position, f"{token} was given position {got}, and should have {expected}."))
                break
    return min(wrong, default=None)


def _row(position_ids: Tensor, row: int) -> list[int]:
    rows = position_ids.reshape(-1, position_ids.shape[-1])
    return rows[row % len(rows)].tolist()  # one row may stand for all


def _by_token(cached: Tensor, real: Tensor | None) -> Tensor:
    """Keys or values as [batch, tokens, heads, features], with 0 at the padding."""
    tokens = cached.transpose(1, 2).cpu()
    if real is None:
        return tokens
    tokens = tokens[:, : real.shape[1]]
    return zero_padding(tokens, real.shape[1] - tokens.shape[1], real)  # a sliding window keeps the last tokens


def sees_padding(cached: LogitsFn, full: LogitsFn, tokens: Tensor, real: Tensor, position: int) -> bool:
    """Whether the logits at `position` depend on the padding's token ids with a cache, and not without one."""
    probe = torch.where(real.to(tokens.device), tokens, different_tokens(tokens))

    def influence(run: LogitsFn) -> float:
        before, after = run(tokens), run(probe)
        if before is None or after is None:
            return torch.nan
        return float(token_errors(after, before, center=True)[position - tokens.shape[1]])

    return influence(full) * 1e3 < influence(cached)


def sees_future_tokens(full: LogitsFn, tokens: Tensor, position: int, tolerance: float) -> bool:
    """Whether, without any cache, the logits up to `position` depend on later tokens."""
    probe = torch.cat([tokens[:, : position + 1], different_tokens(tokens)[:, position + 1 :]], dim=1)
    before, after = full(tokens), full(probe)
    return (
        before is not None
        and after is not None
        and bool(token_errors(after, before, center=True)[position] > tolerance)
    )


def cause_from_perturbation(
    cached: LogitsFn, full: LogitsFn, tokens: Tensor, starts: list[int], position: int, logits_only: bool
) -> tuple[str, str]:
    """The cause and its evidence, found by changing tokens and seeing which affect the logits at `position`.

    `logits_only` means that the cache is hidden behind a step function and cannot be inspected.
    """
    start = max(start for start in starts if start <= position)
    end = min([*(start for start in starts if start > position), tokens.shape[1]])
    tokens = tokens[:, :end]
    baselines = {run: run(tokens) for run in (cached, full)}

    def influence(run: LogitsFn, changed: slice) -> float:
        probe = tokens.clone()
        probe[:, changed] = different_tokens(tokens)[:, changed]
        before, after = baselines[run], run(probe)
        if before is None or after is None:
            return torch.nan
        return float(token_errors(after[:, position : position + 1], before[:, position : position + 1], center=True))

    def ignored(run: LogitsFn, other: LogitsFn, changed: slice) -> bool:
        # In an MoE layer, other tokens change an expert's batch and so its rounding: compare by ratio, not with 0.
        return influence(run, changed) * 1e3 < influence(other, changed)

    if start and ignored(cached, full, slice(0, start)):
        return (
            NOT_WRITTEN if logits_only else NOT_READ,
            f"Token {position} does not depend on any token of earlier calls.",
        )
    later = slice(position + 1, end)
    if position + 1 < end and ignored(full, cached, later):
        return MASK, f"Token {position} sees later tokens of its own call."
    for earlier in sorted({0, start - 1, start, position - 1}, reverse=True):
        if 0 <= earlier < position and ignored(cached, full, slice(earlier, earlier + 1)):
            return MASK, f"Token {position} does not see token {earlier}."
    if logits_only:
        return POSITIONS, f"Token {position} sees the right tokens, so their positions are probably wrong."
    return UNKNOWN, f"Token {position} sees the right tokens."


def cached_kv_matches(trace: Trace, prefill: Trace, index: int | None, tolerance: float) -> bool:
    """Whether one layer of the cache ended with the same keys and values as after a single prefill."""
    layers = [getattr(run.cache, "layers", ()) for run in (trace, prefill)]
    if not isinstance(index, int) or index >= min(map(len, layers)):
        return False
    pairs = [[getattr(cache[index], name, None) for cache in layers] for name in ("keys", "values")]
    pairs = [[_by_token(x, trace.real) if isinstance(x, Tensor) and x.ndim == 4 else x for x in pair] for pair in pairs]
    return all(
        isinstance(got, Tensor)
        and isinstance(expected, Tensor)
        and got.shape == expected.shape
        and bool((got - expected).float().norm() < tolerance * expected.float().norm())
        for got, expected in pairs
    )
