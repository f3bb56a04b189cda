"""The hooks on the outputs of a model's blocks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import events
from .batch import Batch
from .channel import Channel, local
from .compat.autograd import in_backward
from .gradient_probes import probe_gradients
from .operator import message
from .probes import token_norms
from .site import Site
from .types import Unreadable


@message
class BlockOutput(NamedTuple):
    """On sampled steps."""

    hidden: Tensor


@message
class BlockProbe(NamedTuple):
    """On every step. In eager mode it also stands for the `BlockOutput` of a sampled step, except at the head."""

    values: Tensor
    """The block's output, or from inside a graph, its `token_norms`."""
    features: int
    from_graph: bool
    inputs: list[Tensor]
    """In eager mode, the block's input, whose gradient is probed too. In a list, a DTensor stays whole."""


class BlockSite(Site):
    """The hook on the output of an embedding, a repeated layer or the output head."""

    events = (events.BlockEvent,)

    def __init__(self, channel: Channel, name: str, kind: str, probes: bool, time_first: bool | None) -> None:
        super().__init__(channel, name)
        self.kind, self.probes = kind, probes
        self.time_first = time_first
        """Whether its output is [length, rows, features]; None if it may be. Shapes tell, unless the two are equal."""

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not (self.probes or self.channel.sampled) or self.is_idle(module):
            return
        hidden = first_float(output.values() if isinstance(output, dict) else output)
        if hidden is None or hidden.is_nested:
            return
        tracing = torch.compiler.is_dynamo_compiling()
        shares_norms = self.probes and not tracing and self.kind != "head" and hidden.ndim > 0 and hidden.numel() > 0
        if self.channel.sampled and not shares_norms:
            self.emit(BlockOutput(hidden))
        if self.probes and hidden.ndim:
            # A NaN in the head's input or weights shows in each token's logits, so one token of each row is enough.
            values = hidden[:, -1:] if self.kind == "head" and hidden.ndim > 2 else hidden
            if tracing:
                self.emit(BlockProbe(token_norms(local(values.detach())), values.shape[-1], True, []))
            elif not in_backward():
                source = first_float((*args, kwargs.get("hidden_states")))
                self.emit(BlockProbe(values, values.shape[-1], False, [] if source is None else [source]))

    def receive(self, sent: BlockOutput | BlockProbe, batch: Batch) -> None:
        values = sent.hidden if isinstance(sent, BlockOutput) else sent.values
        square = batch.shape is not None and values.shape[:2] == batch.shape == batch.shape[::-1]
        transposed = bool(square and self.time_first)
        values = values.transpose(0, 1) if transposed else values
        norms = None
        if isinstance(sent, BlockProbe):
            if not values.numel():
                return
            norms = values.clone() if sent.from_graph else token_norms(values)  # a graph reuses its buffers
            kind = "logits" if self.kind == "head" else "output"
            if square and self.time_first is None:  # only a NaN can be told
                self.channel.probes.add(self.name, "logits", batch, norms.reshape(1, 1, 1, -1), sent.features)
            else:
                self.channel.probes.add(self.name, kind, batch, norms, sent.features)
                probe_gradients(self.channel, self.name, batch, sent.inputs, transposed)
            if sent.from_graph or self.kind == "head" or not self.channel.sampled:
                return
        if square and self.time_first is None and batch.real is not None:
            raise Unreadable("the model has time-first layers, and a square batch does not show which axis is time")
        self.channel.observer.observe(events.BlockEvent(self.name, batch, values, norms))


def first_float(values: Any) -> Tensor | None:
    for value in [values] if isinstance(values, Tensor) or not hasattr(values, "__iter__") else values:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value
    return None
