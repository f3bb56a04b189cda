"""Facts about a step's batches."""

from typing import NamedTuple


class LargestLabel(NamedTuple):
    """Over all ranks and micro-batches of a step that passed labels to the model. Negative labels are ignored ones."""

    value: int
