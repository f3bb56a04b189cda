"""What every attention backend and every router is turned into."""

from typing import NamedTuple

from torch import Tensor
from typing_extensions import NotRequired, TypedDict

CASTS = ("to", "float", "type", "type_as", "contiguous", "clone")
"""Tensor methods that change no value beyond rounding it."""


class AttnOutput(TypedDict):
    """The result of one attention call, as a plain dict. An attention module may return one of its own.

    Args:
        output: The attention's output.
        softmax_lse: Optional float32 [batch, heads, queries] log-sum-exp. -inf for a query that sees no key.
        max_logits: Optional float32 [heads]: each head's largest score.
        entropy: Optional float32 [batch, heads, queries], in nats. Only the monitor fills it.
    """

    output: Tensor
    softmax_lse: NotRequired[Tensor]
    max_logits: NotRequired[Tensor]
    entropy: NotRequired[Tensor]


class Wanted(NamedTuple):
    """Which statistics of attention to take."""

    lse: bool = False
    max_logits: bool = False
    entropy: bool = False


class AttnMask(NamedTuple):
    """Which keys the queries of one attention call could see."""

    window: tuple[int | None, int | None] = (None, None)
    """How many to their left and to their right; None for all."""
    dense: Tensor | None = None
    """It broadcasts to [rows, heads, queries, keys]: a boolean mask, a bias, or scores to which one was added."""
    most_keys: Tensor | None = None
    """For a mask that is a function: an upper bound on the keys of one query."""
    neighbours: Tensor | None = None
    """Likewise, bool [2, rows, queries - 1]: whether token i + 1 sees token i, and whether i sees i + 1."""


class AttnShape(NamedTuple):
    """The sizes of one attention call. Packed documents are one row, and come with their boundaries."""

    rows: int
    heads: int
    queries: int
    keys: int
    qk_dim: int
    v_dim: int
    documents: tuple[Tensor, Tensor] | None = None
    mask: AttnMask | None = None
    """None if it is not known."""


class RouterOutput(TypedDict):
    """The decision of one router call, as a plain dict. A router module may return one of its own.

    Args:
        logits: [tokens, experts], with the rows of padding left in.
        indices: Integer [tokens, k]: the experts chosen, before any dropping.
        weights: Optional [tokens, k]. For the `experts` flag, the very tensor that goes on to weight their outputs.
        dropped: Optional bool [tokens, k]: the choices that a capacity dropped.
    """

    logits: Tensor
    indices: Tensor
    weights: NotRequired[Tensor]
    dropped: NotRequired[Tensor]


class Unreadable(Exception):
    """A layer ran in a way that cannot be measured. The message is the reason that `coverage()` gives."""


class NoSoftmax(Unreadable):
    """A layer that looked like attention has no softmax over keys: it is linear attention, say."""
