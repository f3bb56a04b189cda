"""A module's tables of hooks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def add_hooks(module: nn.Module, key: int, before: Callable[..., None] | None, after: Callable[..., None]) -> None:
    """Register `before(module, args, kwargs)` and `after(module, args, kwargs, output)` under a negative key.

    `register_forward_hook` draws a new key each time, and Dynamo guards on it: separately compiled blocks
    would get a graph each. With `before`, `after` also runs when the forward raises.
    """
    if before is not None:
        module._forward_pre_hooks[key] = before
        module._forward_pre_hooks_with_kwargs[key] = True
        module._forward_hooks_always_called[key] = True
    module._forward_hooks[key] = after
    module._forward_hooks_with_kwargs[key] = True


def run_hook_last(module: nn.Module, key: int) -> None:
    """Move our forward hook behind any that were registered later, since they may change the output."""
    if next(reversed(module._forward_hooks), key) >= 0:
        module._forward_hooks[key] = module._forward_hooks.pop(key)


def has_other_hooks(module: nn.Module) -> bool:
    """Whether it has a forward hook or pre-hook that is not a monitor's."""
    return any(key >= 0 for key in (*module._forward_hooks, *module._forward_pre_hooks))


def is_replica(module: nn.Module | None) -> bool:
    """Whether this is one of `DataParallel`'s copies, which share the original's hooks."""
    return getattr(module, "_is_replica", False)


def remove_hooks(module: nn.Module, key: int) -> None:
    """Undo `add_hooks`."""
    for name in _TABLES:
        getattr(module, name).pop(key, None)


def functions_that_copy_hooks() -> list[Callable[..., Any]]:
    """Those that compile, export or store a model with whatever hooks it has."""
    return [torch.jit._recursive.create_script_module, torch.export.export, torch.save]


@contextlib.contextmanager
def hooks_hidden(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For a while, give these modules tables without the hooks of `add_hooks`."""
    with contextlib.ExitStack() as undo:
        for module in modules:
            for name in _TABLES:
                table = vars(module)[name]
                undo.callback(vars(module).__setitem__, name, table)
                vars(module)[name] = type(table)((key, value) for key, value in table.items() if key >= 0)
        yield
