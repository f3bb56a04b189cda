"""The places in torch at which a plain loop shows itself: optimizers, scalers, compiled code and checkpoints."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ...compat.dispatch import is_compiling
from ...compat.patches import Patch
from ...guard import Guard
from .children import watch_children
from .process import PROCESS
from .saves import path_of

if TYPE_CHECKING:
    from .steps import StepFollower


class LoopFinder:
    """Does nothing until the process builds an optimizer. Then it starts a `StepFollower`, and keeps it informed."""

    def __init__(self) -> None:
        self._follower: StepFollower | None = None
        self._scalers: list[weakref.ref[Any]] = []

    def wrap_torch(self) -> None:
        """Called once, before the script can have imported any of these by name."""
        PROCESS.call_after(Patch.NEW_OPTIMIZER, lambda optimizer, *_, **__: self._add_optimizer(optimizer))
        PROCESS.call_after(Patch.SCALER, lambda new, *_, **__: self._scalers.append(weakref.ref(new)), name="__init__")
        PROCESS.call_after(Patch.SCALER, self._after_scaler_step, name="step")
        if torch.distributed.is_available():
            PROCESS.call_before(Patch.LAST_COLLECTIVE, self._before_destroying)
        PROCESS.patches.replace(Patch.COMPILED_FUNCTION, self._compile)
        PROCESS.patches.replace(Patch.EXPORT, self._export)
        PROCESS.patches.intercept(Patch.SAVE, self._save, hide=True)
        PROCESS.patches.intercept(Patch.LOAD, self._load, hide=True)
        PROCESS.call_after(Patch.OPTIMIZER_STATE, lambda optimizer, *_, **__: PROCESS.loaded_optimizers.add(optimizer))
        PROCESS.on_trainer_end = self._started
        watch_children(lambda error: self._follower.finish(error) if self._follower else None)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self._follower.after_fork() if self._follower else None)

    def _save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = save(*args, **kwargs)
        given = dict(zip(("obj", "f"), args, strict=False)) | kwargs
        if self._follower is not None and given["obj"] is not None:
            self._follower.after_save(given["obj"], given["f"])
        return result

    def _load(self, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        with Guard():
            PROCESS.loaded_files.extend(filter(None, [path_of(args[0] if args else kwargs["f"])]))
        return result

    def wrap_checkpoints(self, owner: type, save: str, load: str) -> None:
        """A library's methods that save and load a path. They write through a buffer, or without `torch.save`."""

        def saving(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._follower is not None:
                self._follower.after_save(None, result or [*args[1:], *kwargs.values(), None][0])
            return result

        def loaded(_: Any, *args: Any, **kwargs: Any) -> None:
            with Guard():
                PROCESS.loaded_files.extend(filter(None, map(path_of, [*args, *kwargs.values()][:1])))

        PROCESS.patches.replace(Patch.CHECKPOINT, saving, owner, save)
        PROCESS.call_after(Patch.CHECKPOINT, loaded, owner, load)

    def _export(self, export: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._follower.paused(False, export, *args, **kwargs) if self._follower else export(*args, **kwargs)

    def _compile(self, compile_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        compiled = compile_(*args, **kwargs)
        target = args[0] if args else kwargs.get("model")
        return self._wrap_compiled(compiled) if target is not None and inspect.isfunction(compiled) else compiled

    def _add_optimizer(self, optimizer: Any) -> None:
        if not is_compiling() and (follower := self._started()):
            with follower.contained():
                follower.add_optimizer(optimizer)

    def add_engine(self, engine: Any) -> None:
        """A DeepSpeed engine has been built, which stands for its optimizer."""
        if follower := self._started():
            with follower.contained():
                follower.add_engine(engine)

    def _started(self) -> "StepFollower | None":
        if PROCESS.has_trainer or PROCESS.script_has_monitor:
            return None
        if self._follower is None or self._follower.has_given_way:
            with PROCESS.contained("looking for the training loop"):
                from .steps import StepFollower

                self._follower = StepFollower(self._scalers)
                PROCESS.on_displaced = self._follower.give_way
        return self._follower if self._follower and not self._follower.closed else None

    def _after_scaler_step(self, scaler: Any, optimizer: Any, *_: Any, **__: Any) -> None:
        if self._follower is not None:
            self._follower.after_scaler_step(optimizer)

    def _before_destroying(self, group: Any = None) -> None:
        if self._follower is not None and group in (None, torch.distributed.group.WORLD):
            self._follower.finish()

    def _wrap_compiled(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """A step must begin and end outside the graph."""

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._follower is None:
                return compiled(*args, **kwargs)
            return self._follower.call_compiled(compiled, args, kwargs)

        return call
