"""Cheap looks at a tensor of the model's, from inside its forward pass."""

from typing import Any

from torch import Tensor


def producer(tensor: Tensor) -> Any:
    """The autograd node that made a tensor. A view's own node drops out of the graph if it is changed in place."""
    base = tensor._base
    return tensor.grad_fn if base is None or base.grad_fn is None else base.grad_fn
