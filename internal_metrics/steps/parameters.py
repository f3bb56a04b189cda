"""How the checks know a parameter."""

from typing import NamedTuple


class Named(NamedTuple):
    """One parameter, or many of one block that differ only by a number, as its experts' do."""

    name: str
    """With `*` for that number."""
    block: str | None
    part: str | None
    """The attention layer, router or MLP that it is in."""
    stack: str | None
    """The list of repeated layers that its block is in."""
    is_adapter: bool
    is_routed: bool
    """Whether it belongs to experts, which may be idle."""
    is_table: bool
    """Whether it is an embedding, of which a batch uses only some rows."""
    is_vector: bool

    @property
    def place(self) -> str:
        """The layer to name in an alert."""
        return self.block or self.name.rpartition(".")[0] or self.name
