"""Tell where a step begins under a trainer that does not say so."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat.patching import never_compiled_alone
from ..hooks.site import Detached


def before_training_forward(model: nn.Module, callback: Callable[[], None]) -> contextlib.ExitStack:
    """Call `callback` ahead of each forward pass with gradients, until the result is closed."""
    hooks = contextlib.ExitStack()
    # A loop may call the parts of a wrapper, such as a policy and a value model, and never the wrapper itself.
    for name, module in model.named_modules():
        if name.count(".") < 2 and not isinstance(module, torch.jit.ScriptModule):
            hooks.callback(module.register_forward_pre_hook(_Hook(callback), prepend=True).remove)
    return hooks


class _Hook:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    @never_compiled_alone
    def __call__(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and module.training and torch.is_grad_enabled():
            self._callback()

    def __reduce__(self) -> Any:
        return Detached, ()  # a copy of the model is not watched
