"""What attention did where the positions of a row restart."""

from typing import NamedTuple

CAUSES = ("no mask", "mask", "boundaries")
"""What a call had to keep documents apart: nothing, a mask, or the cumulative lengths of a varlen kernel."""


class Crossings(NamedTuple):
    """One attention layer, on all ranks."""

    boundaries: int
    """Where a document follows another."""
    crossed: int
    """At how many of them its first token sees the last of the one before."""
    both_ways: int
    """At how many of those that last token sees it too."""
    cause: str


class Packing(NamedTuple):
    """The layers of a sampled step that met a boundary, in the model's order."""

    layers: dict[str, Crossings]
