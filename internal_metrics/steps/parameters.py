"""What the checks on parameters and optimizers hand to their rules."""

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


class Trained(NamedTuple):
    """A trainable parameter on a sampled step."""

    named: Named
    last_gradient: int
    """The last step with a gradient other than 0, or at which it was seen frozen. 0 if there was none."""
    unfrozen_at: int
    """The step from which it has been trainable, or 0 if it always was."""
    has_gradient: bool
    """Whether this step gave it one, if only of zeros."""
    moved: bool | None
    """Whether its sample differs from that of the sampled step before. None if it cannot be read."""
    is_optimized: bool | None
    """Whether one of the given optimizers has it. None if that cannot be told."""
    rate: float | None
    rounds_to: str | None
    """The 16-bit dtype in which its optimizer updates it, with no wider copy and no compensation."""
    moved_share: float
    """The share of its sample that differs, on the rank where that is largest."""
    only_shrank: bool
    """Whether it has moved only as weight decay moves it: all elements by one factor."""
    last_call: int | None
    """The last step in which its own optimizer's step() was seen, or 0. None if its optimizer is not known."""


class Learning(NamedTuple):
    """A sampled step's trainable parameters, in the model's order, and what the optimizers have done."""

    parameters: list[Trained]
    has_optimizer: bool
    last_update: int
    """The last step in which an optimizer stepped with some gradient."""
    last_call: int
    """The last step in which an optimizer's step() was seen, with or without one. A compiled step is not seen."""
    last_rate: int
    """The last step in which the first parameter group's rate was not 0."""
    rate: float
    """That group's, or 0 if it is not known."""
    rate_trend: float
    """Its change since the step before."""


class Backward(NamedTuple):
    """A step's gradients were read."""

    squares: float
    """Their sum over the ranks: 0 if there is no gradient, and not finite after an overflow."""


class Carried(NamedTuple):
    """A sampled step's backward pass added to gradients that an optimizer had already applied."""

    optimizer: str
    since: int
    named: Named | None
    """One such parameter, if others of this optimizer are cleared."""


class MomentsLost(NamedTuple):
    """An optimizer began a resumed run without the moments that it keeps."""

    optimizer: str
    step: int
    was_saved: bool
    """Whether the monitor's saved state shows that it had them."""


class Copies(NamedTuple):
    """How the ranks' copies of a parameter compare."""

    named: Named
    difference: float
    """The range of the ranks' checksums over the norm of the sample. About ‖w − w'‖/‖w‖."""
    is_zero: bool
    same_gradient: bool
    """Whether all copies got the same gradient, other than 0."""
    own_gradient: bool
    """Whether they got different ones."""
    may_be_split: bool
    """Whether the ranks may hold different parts under this one name."""


class Replicas(NamedTuple):
    """The parameters of which several ranks hold a copy, after a sampled step."""

    parameters: list[Copies]
    promised: bool
    """Whether DDP wraps the model, and should have averaged this step's gradients."""
    paused: bool
    """Whether some step since the last sample ended under DDP's `no_sync()`."""
    odd_rank: int | None
    """The only rank that differs from the others, of three or more."""
