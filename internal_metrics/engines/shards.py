"""This rank's part of a parameter. Nothing is ever gathered."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

Place = tuple[nn.Module, str]
"""A module, and the name of one of its own parameters."""


class Gradient(NamedTuple):
    """This rank's elements of a parameter's gradient, with any loss scale still on them."""

    values: Tensor
    copies: float
    """How many ranks hold these same elements, or terms of them."""
    partial: bool = False
    """Whether the ranks' values have yet to be summed, as for a norm under sequence parallelism."""


@dataclass(frozen=True, eq=False)
class Shard:
    """The elements of one parameter that this rank holds. Adapters extend it for parameters that are not plain."""

    source: Any
    """What `values` are read from, by default the parameter itself. A view would keep old storage alive."""
    shape: tuple[int, ...]
    """Of the whole parameter."""
    trainable: bool
    copies: float
    """How many ranks hold these same elements."""
    corner: tuple[int, ...] | int = 0
    """Where `values` begins in the whole: along each dimension, or in its flattened form."""
    parameter: Any = None
    """What the optimizer knows it as, if it has a parameter to itself."""
    may_have_partial_gradient: ClassVar[bool] = False

    @property
    def values(self) -> Tensor:
        """The elements as they are now, for use without gradients. Do not keep them between steps."""
        return self.source

    @property
    def whole(self) -> bool:
        """Whether this rank holds all of the parameter, in its own shape."""
        return self.values.shape == self.shape

    @property
    def packed(self) -> bool:
        """Whether the elements are quantized codes, rather than the weights themselves."""
        values = self.values
        is_number = values.is_floating_point() or values.is_complex()
        return not is_number or values.element_size() == 1 or hasattr(self.parameter, "quant_state")

    def gradient(self) -> Gradient | None:
        """Its gradient where it lies, if there is one."""
        grad = self.parameter.grad
        if grad is None:
            return None
        return Gradient(grad.coalesce().values() if grad.is_sparse else grad, self.copies)


Shards = dict[nn.Module, dict[str, Shard]]


def shape_of(parameter: Any) -> tuple[int, ...]:
    """A parameter's shape, or for a quantized one, that of the weights that it stands for."""
    return tuple(getattr(getattr(parameter, "quant_state", None), "shape", parameter.shape))


def whole_shard(parameter: Any, copies: int) -> Shard:
    """A parameter that no engine has cut."""
    shape = shape_of(parameter)
    return Shard(parameter, shape, parameter.requires_grad, copies, (0,) * len(shape), parameter)
