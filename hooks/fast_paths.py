"""Keep torch's own transformer layers on their fused path for inference, which rounds differently from the other.

They leave that path if they find any hook on themselves or their parts, or if a function mode is open.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.modules import has_other_hooks
from .channel import Channel
from .site import Site

_LAYERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def layers_to_shield(root: nn.Module, watched: list[nn.Module]) -> Iterator[nn.Module]:
    """Those that could see a hook of ours, and those inside a module that opens a watch."""
    inside = {part for module in watched for part in module.modules() if part is not module}
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoderLayer) or (module in inside and isinstance(module, _LAYERS)):
            yield module


class FastPathSite(Site):
    """Hides the monitor from one such layer for the length of a call in evaluation mode."""

    on_all_threads = True

    def __init__(self, channel: Channel, module: nn.Module) -> None:
        super().__init__(channel, "")
        self.module = module

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The forward pre-hook."""
        if module.training:
            return
        if isinstance(module, nn.TransformerEncoderLayer):  # it looks for hooks through this method
            module.__dict__["modules"] = functools.partial(_parts_with_other_hooks, module)
        thread = self.channel.thread
        if thread.watch is not None and not torch.compiler.is_dynamo_compiling():
            tensors = [value for value in (*args, *kwargs.values(), *module.parameters()) if isinstance(value, Tensor)]
            if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
                while (watch := thread.watch) is not None:
                    thread.lifted.append((self, watch))
                    watch.close()

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if module.training:
            return
        if torch.compiler.is_dynamo_compiling():
            if isinstance(module, nn.TransformerEncoderLayer):  # torch 2.9 cannot trace a removal, so `clear` does that
                module.__dict__["modules"] = functools.partial(nn.Module.modules, module)
            return
        module.__dict__.pop("modules", None)
        lifted = self.channel.thread.lifted
        while lifted and lifted[-1][0] is self:
            lifted.pop()[1].open()

    def clear(self) -> None:
        """After a call that was cut short, or compiled."""
        vars(self.module).pop("modules", None)


def _parts_with_other_hooks(layer: nn.Module) -> list[nn.Module]:
    return [part for _, part in layer.named_modules() if has_other_hooks(part)]
