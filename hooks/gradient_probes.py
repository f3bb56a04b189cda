"""Autograd hooks that probe the gradients of the blocks' inputs and of the last hidden state."""

import functools

import torch
from torch import Tensor

from . import events
from .batch import Batch
from .channel import Channel, local
from .compat.dispatch import unobserved
from .cuda_graphs import is_capturing
from .probes import token_norms


def probe_slopes(channel: Channel, batch: Batch, tensors: list[Tensor]) -> None:
    """Take each token's dot product with its gradient, when backward comes to it."""
    for hidden in tensors:
        if hidden.grad_fn is not None and hidden.numel():
            hidden.register_hook(functools.partial(_probe_slope, channel, batch, [hidden.detach()]))


def probe_gradients(
    channel: Channel, layer: str, batch: Batch, tensors: list[Tensor], transposed: bool = False
) -> None:
    for tensor in tensors:
        if tensor.grad_fn is not None and tensor.ndim and tensor.numel():
            tensor.register_hook(functools.partial(probe_gradient, channel, layer, batch, transposed))


def probe_gradient(channel: Channel, layer: str, batch: Batch, transposed: bool, gradient: Tensor | None) -> None:
    """An autograd hook."""
    if gradient is None or not channel.in_step or is_capturing():
        return
    with unobserved():
        try:
            norms = token_norms(local(gradient))
            channel.probes.add(layer, "gradient", batch, norms.mT if transposed else norms, gradient.shape[-1])
        except Exception as error:
            channel.observer.fail((events.ProbesEvent,), layer, error)


def _probe_slope(channel: Channel, batch: Batch, held: list[Tensor], gradient: Tensor | None) -> None:
    """An autograd hook on the last hidden state. It lets go of that as backward begins."""
    hidden = held.pop() if held else None
    if hidden is None or gradient is None or not channel.in_step or is_capturing():
        return
    with unobserved():
        try:
            product = local(gradient) * local(hidden)
            slopes = product.sum(-1, dtype=torch.promote_types(product.dtype, torch.float32))
            channel.probes.add("", "slope", batch, slopes, gradient.shape[-1])
        except Exception as error:
            channel.observer.fail((events.ProbesEvent,), "", error)
