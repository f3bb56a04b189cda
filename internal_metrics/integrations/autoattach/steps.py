"""Follow a plain training loop: a step begins with a training forward pass, and ends with the optimizers' steps.

Between steps, every call of a module is intercepted. During a step, and inside compiled code, none is.
"""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from ...compat.autograd import in_backward, in_functorch
from ...compat.calls import MODULE_CALL, inside_another_step, is_compiled
from ...compat.patching import intercept, never_compiled_alone
from ...engines.base import with_wrapped
from ...hooks.cuda_graphs import is_capturing
from .models import find_model, holds_any, parameters_of, runs_a_pipeline, trained_roots
from .process import PROCESS
from .watched import Watched
from .wrapping import call_after


class StepFollower:
    """Finds the model at its first training forward pass, and takes its monitor through the steps."""

    def __init__(self, scalers: "list[weakref.ref[Any]]") -> None:
        self.closed = False
        self._scalers = scalers
        self._optimizers: list[weakref.ref[Any]] = []
        self._new: list[weakref.ref[Any]] = []
        """The optimizers that may train another model than the watched one, or train it in another way."""
        self._passed_over: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._parts: set[int] | None = None
        """The ids of the modules in the new optimizers' models, frozen ones too."""
        self._watched: Watched | None = None
        self._interception: contextlib.ExitStack | None = None
        self._lock = threading.RLock()
        self._pauses = self._compiled_calls = 0
        self._stepped_in_graph = self._forwards_are_unseen = False
        self._began_by: Any = None
        self._hook = register_optimizer_step_post_hook(self._after_optimizer_step)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def contained(self) -> contextlib.AbstractContextManager[None]:
        """A failure in this block ends the monitoring, and not the training."""
        return PROCESS.contained("following the training loop", then=self.close)

    def add_optimizer(self, optimizer: Any) -> None:
        """Look for its model in the forward passes to come."""
        self._optimizers, self._new = (
            [weakref.ref(item) for item in (*_alive(known), optimizer)] for known in (self._optimizers, self._new)
        )
        self._passed_over.clear()
        self._parts = None
        self._update_interception()

    def add_engine(self, engine: Any) -> None:
        """DeepSpeed's optimizer holds copies of the parameters, and the engine may skip its step."""
        self.add_optimizer(engine)
        for name in ("train_batch", "step"):  # a pipeline engine has the first
            if hasattr(engine, name):
                call_after(engine, name, lambda *_, **__: self._after_engine_step(engine))
                break

    def call_compiled(self, compiled: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a compiled function, which may hold a forward pass, an optimizer's step, or both."""
        if self.closed:
            return compiled(*args, **kwargs)
        watched = self._watched
        # While some optimizers are yet to step, another function is more likely one of theirs than a forward pass.
        if self._interception and not (watched and watched.in_step and compiled is not self._began_by):
            self._before_forward(None, compiled)
        with self._paused(compiled=True):
            return compiled(*args, **kwargs)

    @never_compiled_alone
    def after_scaler_step(self, optimizer: Any) -> None:
        """A step that the scaler skips is a step too, though no hook of the optimizer runs."""
        watched = self._watched
        if torch.compiler.is_compiling() or watched is None or watched.engine is not None or self.closed:
            return
        with self.contained():
            for inner in with_wrapped(optimizer):
                if watched.in_step and id(inner) in watched.optimizer_ids:
                    watched.note_step(inner)
            self._end_step_if_over()

    def finish(self) -> None:
        """End the watched model's run. Another may follow."""
        watched, self._watched = self._watched, None
        self._new = list(self._optimizers)
        if watched is not None:
            with self.contained():
                try:
                    if watched.stepped:
                        watched.end_step()
                finally:
                    watched.close(error=hasattr(sys, "last_value"))  # set by an exception that ends the script
        self._update_interception()

    def close(self) -> None:
        """Stop for good."""
        self.closed = True
        self._hook.remove()
        self.finish()

    def give_way(self) -> None:
        """Stop for good, since a trainer or the script takes over."""
        needless = self._watched.file_without_steps() if self._watched else None
        self.close()
        if needless is not None:
            with contextlib.suppress(OSError):
                needless.unlink()
                needless.parent.rmdir()

    @never_compiled_alone
    def _call_module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._before_forward(module, module)
        if torch.is_grad_enabled() and not is_compiled(module):
            return call(module, *args, **kwargs)
        with self._paused(compiled=is_compiled(module)):
            return call(module, *args, **kwargs)

    def _before_forward(self, module: nn.Module | None, caller: Any) -> None:
        """`module` is None for a compiled function, of which we do not know what it calls."""
        if not torch.is_grad_enabled() or in_backward() or in_functorch() or is_capturing() or get_worker_info():
            return
        with self.contained(), self._paused():
            watched = self._watched
            if watched is not None and watched.stepped and (module is None or id(module) in watched.module_ids):
                self._end_step()
            if self._new and not (watched and watched.in_step) and id(caller) not in self._passed_over:
                self._attach(module, caller)
            watched = self._watched
            if watched is None or watched.in_step:
                return
            is_part = module is None or id(module) in watched.module_ids
            if is_part and (watched.bare.training or watched.trains_in_eval_mode):
                self._began_by = caller
                watched.begin_step()

    def _attach(self, module: nn.Module | None, caller: Any) -> None:
        trained = set().union(*map(parameters_of, _alive(self._new)))
        promising = module is None or holds_any(module, trained)
        if not promising and self._parts is None:
            self._parts = {id(part) for root in trained_roots(None, trained) for part in root.modules()}
        model = find_model(module, trained) if promising or id(module) in (self._parts or ()) else None
        if model is None:
            self._passed_over.update({id(part): part for part in ([caller] if module is None else module.modules())})
            return
        if runs_a_pipeline():  # building the monitor would wait for stages that are waiting for this one's output
            PROCESS.say("a pipeline in a plain loop is not watched. Give its stages and mesh= to a Monitor")
            self.close()
            return
        held = {id(parameter) for parameter in model.parameters()}
        owners = [item for item in _alive(self._optimizers) if not held.isdisjoint(parameters_of(item))]
        engines = [item for item in owners if isinstance(item, nn.Module)]
        scalers = [] if engines else [item for item in _alive(self._scalers) if item.is_enabled()]
        if len(scalers) > 1:
            PROCESS.say("of several GradScalers, the last is taken for this model's. If it is not, gradients are off")
        before, self._watched, self._new = self._watched, None, []
        self._watched = Watched(model, engines[-1:] or owners, scalers[-1] if scalers else None, before)
        # Ahead of the monitor's own exit handler. A process that multiprocessing forked runs only the second kind.
        atexit.unregister(self.close)
        atexit.register(self.close)
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    @never_compiled_alone
    def _after_optimizer_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        watched = self._watched
        if watched is None or watched.engine is not None or self.closed:
            return
        if torch.compiler.is_compiling():
            self._stepped_in_graph = True
        elif id(optimizer) in watched.optimizer_ids and not is_capturing():
            nested = inside_another_step(sys._getframe(1))
            with PROCESS.contained("following the training loop", then=self._go_idle):
                self._optimizer_stepped(watched, optimizer, may_end=not nested)
        elif id(optimizer) not in watched.optimizer_ids:
            PROCESS.say(f"only {type(watched.bare).__name__} is watched. Another optimizer trains something else")

    def _go_idle(self) -> None:
        """Close only at exit: torch is going through its optimizer hooks, so none may be removed now."""
        self.closed = True
        self._update_interception()

    def _after_engine_step(self, engine: Any) -> None:
        watched = self._watched
        if watched is not None and watched.engine is engine and engine.global_steps > watched.steps:
            with self.contained():
                self._optimizer_stepped(watched, engine, may_end=True)

    def _optimizer_stepped(self, watched: Watched, optimizer: Any, *, may_end: bool) -> None:
        if not watched.in_step and may_end and watched.waits_for(optimizer) and len(watched.optimizers) == 1:
            watched.count_unseen_step()  # as under a CUDA graph. From now on, each step begins as the last one ends
            watched.begin_step()
            self._forwards_are_unseen = True
        else:
            if not watched.in_step and not watched.bare.training and not watched.trains_in_eval_mode:
                PROCESS.say("the model trains in evaluation mode, so these steps are not measured. Call model.train()")
            watched.note_step(optimizer)
        if may_end:
            self._end_step_if_over()

    def _end_step_if_over(self) -> None:
        """If it is not known to be over, it ends with the next forward pass."""
        watched = self._watched
        if watched and watched.in_step and watched.all_stepped and not self._compiled_calls and not in_backward():
            self._end_step()
            if self._forwards_are_unseen:
                watched.begin_step()
        self._update_interception()

    def _end_step(self) -> None:
        assert self._watched is not None
        self._watched.end_step()
        self._watched.exit_if_asked()

    @contextlib.contextmanager
    def _paused(self, *, compiled: bool = False) -> Iterator[None]:
        """Intercept no call of a module: Dynamo must not see that, and an evaluation need not pay for it."""
        with self._lock:
            self._pauses, self._compiled_calls = self._pauses + 1, self._compiled_calls + compiled
            self._update_interception()
        try:
            yield
        finally:
            with self._lock:
                self._pauses, self._compiled_calls = self._pauses - 1, self._compiled_calls - compiled
                self._update_interception()
        if compiled and not self._compiled_calls and (watched := self._watched) is not None:
            with self.contained():
                if self._stepped_in_graph:  # which optimizer it was is not known
                    self._stepped_in_graph = False
                    watched.note_step(watched.optimizers[0])
                self._end_step_if_over()

    def _update_interception(self) -> None:
        with self._lock:
            watched = self._watched
            between_steps = watched is None or not watched.in_step or bool(watched.stepped)
            wanted = between_steps and not self._pauses and not self.closed
            if wanted and self._interception is None:
                self._interception = contextlib.ExitStack()
                self._interception.enter_context(intercept(MODULE_CALL, self._call_module))
            elif not wanted and self._interception is not None:
                interception, self._interception = self._interception, None
                interception.close()

    def _after_fork(self) -> None:
        """A child, such as a DataLoader's worker, must leave its parent's monitor alone."""
        self._lock = threading.RLock()
        if self._watched is not None:
            self._watched, self.closed = None, True


def _alive(references: "list[weakref.ref[Any]]") -> list[Any]:
    return [item for item in (reference() for reference in references) if item is not None]
