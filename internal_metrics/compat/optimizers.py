"""Hear of optimizers' steps without editing a table of hooks that torch may be going through.

`register_optimizer_step_pre_hook` and its kin add to a dict over which each step iterates. A step on another thread,
or the one whose hook is running, then dies of "OrderedDict mutated during iteration". So the table is swapped for one
with a single hook, which calls those of the old table, and then ours.
"""

import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from .patches import Patch
from .patching import Patches, never_compiled_alone

Listener = Callable[[Any, tuple[Any, ...], dict[str, Any]], object]
"""Takes the optimizer, and the arguments of its step."""
_KEY = -1


def listen(patches: Patches, before: Listener | None, after: Listener, optimizer: Any = None) -> bool:
    """Around each step of one optimizer, or of all. Of several listeners, the latest is called first."""
    patch = Patch.OPTIMIZER_HOOKS if optimizer is None else Patch.OWN_OPTIMIZER_HOOKS

    def install(owner: Any, name: str) -> None:
        is_before = name.endswith("pre_hooks")
        if (listener := before if is_before else after) is None:
            return
        table = getattr(owner, name)
        patches.on_close(functools.partial(_forget, weakref.ref(owner), name, listener))
        if _KEY not in table:
            table = OrderedDict({_KEY: _Hook(table, is_before)})
            vars(table)["__reduce_ex__"] = functools.partial(_as_without_us, table)
            setattr(owner, name, table)
        table[_KEY].listeners = (listener, *table[_KEY].listeners)

    return patches.apply(patch, install, optimizer)


def takes_step_hooks(optimizer: Any) -> bool:
    """Whether an optimizer has step hooks of its own. A wrapper may have the class, but not the state."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def inside_another_step() -> bool:
    """From a listener: whether this optimizer's step was called by another's."""
    frame: Any = sys._getframe()
    while frame.f_code is not _Hook.__call__.__code__:
        frame = frame.f_back
    frame = step = frame.f_back
    while (frame := frame.f_back) is not None:
        if frame.f_code is step.f_code:
            return True
    return False


class _Hook:
    def __init__(self, theirs: dict[int, Any], is_before: bool) -> None:
        self.theirs, self.is_before = theirs, is_before
        self.listeners: tuple[Listener, ...] = ()

    @functools.partial(never_compiled_alone, nor_its_callees=False)
    def __call__(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in list(self.theirs.values()):
            changed = hook(optimizer, args, kwargs)
            if self.is_before and changed is not None:
                args, kwargs = changed
        for listener in self.listeners:
            listener(optimizer, args, kwargs)
        return (args, kwargs) if self.is_before else None


def _forget(reference: Callable[[], Any], name: str, listener: Listener) -> None:
    table = getattr(owner := reference(), name, {})  # an optimizer that the script has replaced is free to go
    if (hook := table.get(_KEY)) is not None:
        hook.listeners = tuple(other for other in hook.listeners if other is not listener)
        if not hook.listeners and len(table) == 1:  # else somebody holds a handle to this table
            setattr(owner, name, hook.theirs)


def _as_without_us(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    """Some optimizers pickle their hooks."""
    hooks = {**table[_KEY].theirs, **table}
    return OrderedDict, (), None, None, iter([(key, hook) for key, hook in hooks.items() if key != _KEY])
