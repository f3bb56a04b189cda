"""Facts about a step's batches."""

from typing import NamedTuple


class LargestLabel(NamedTuple):
    """Over all ranks and micro-batches of a step that passed labels to the model. Negative labels are ignored ones."""

    value: int


class BatchDigests(NamedTuple):
    """A checksum of the token ids and labels of each rank that should have a batch of its own."""

    by_rank: dict[int, int]
    has_media: bool
    """Whether the model also takes images or sound, which the checksum leaves out."""
