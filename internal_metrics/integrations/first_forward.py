"""Tell where a step begins under a trainer that does not say so."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..compat.dispatch import is_compiling, is_recording_a_graph
from ..compat.modules import KEYS, add_first_hook, remove_hooks
from ..compat.patching import Patches, never_compiled, never_compiled_alone


def before_training_forward(
    patches: Patches, modules: Iterable[nn.Module], callback: Callable[[], None], *, breaks_graphs: bool = False
) -> None:
    """Until the patches close, call back ahead of each forward pass with gradients.

    Inside a compiled graph that is left out, unless it `breaks_graphs`.
    """

    @never_compiled_alone
    def hook(module: nn.Module, args: Any) -> None:
        is_eager = not is_compiling()
        if is_eager and module.training and torch.is_grad_enabled() and not is_recording_a_graph():
            callback()

    key = next(KEYS)
    for module in modules:
        if not isinstance(module, torch.jit.ScriptModule):
            patches.on_close(functools.partial(remove_hooks, module, key))
            add_first_hook(module, key, never_compiled(hook) if breaks_graphs else hook)
