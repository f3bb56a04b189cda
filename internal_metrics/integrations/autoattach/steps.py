"""Follow a plain training loop: a step begins with a training forward pass, and ends with the optimizers' steps.

Between steps, every call of a module is intercepted. During a step, and inside compiled code, none is.
"""

import atexit
import multiprocessing.util
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import get_worker_info

from ...compat.autograd import in_backward, in_functorch
from ...compat.dispatch import is_compiling, is_recording_a_graph
from ...compat.modules import is_compiled
from ...compat.optimizers import inside_another_step, listen
from ...compat.patches import Patch
from ...compat.patching import Patches, lock, never_compiled_alone
from ...engines.base import with_wrapped
from ...guard import Guard, described
from ...hooks.cuda_graphs import is_capturing
from ...hooks.discovery.wrappers import unwrap
from .models import find_model, holds_any, is_a_probe, is_one_ranks_own, parameters_of, runs_a_pipeline, trained_roots
from .process import PROCESS
from .watched import Watched

_STEPS_OF_A_TURN = 8  # models that take turns more often are trained together, and the monitor stays with one


class StepFollower:
    """Finds the model at its first training forward pass, and takes its monitor through the steps."""

    def __init__(self, scalers: "list[weakref.ref[Any]]") -> None:
        self.closed = self.has_given_way = False
        self._scalers = scalers
        self._optimizers: list[weakref.ref[Any]] = []
        self._new: list[weakref.ref[Any]] = []
        """The optimizers that may train another model than the watched one, or train it in another way."""
        self._passed_over: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._parts: set[int] | None = None
        """The ids of the modules in the new optimizers' models, frozen ones too."""
        self._watched: Watched | None = None
        self._earlier: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()
        """The states of the models that were watched before, in case their training goes on."""
        self._interception, self._hooks = Patches(PROCESS.say), Patches(PROCESS.say)
        self._pauses: dict[int, tuple[int, bool]] = {}
        """By the id of a running `paused` frame: its thread, and whether it is calling compiled code."""
        self._stepped_in_graph = self._forwards_are_unseen = False
        self._may_be_left = False
        """Whether the open step may never end. Not every training forward pass is followed by an optimizer's step."""
        self._has_inner_loops = False
        """Whether optimizers are built inside the steps of another, as in meta-learning."""
        self._left: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models whose step was taken to be left
        self._began_by: Any = None
        self._thread: int | None = None  # the one that last stepped an optimizer of the watched model
        listen(self._hooks, None, self._after_optimizer_step)

    def contained(self) -> Guard:
        """A failure in this block ends the monitoring, and not the training."""
        return PROCESS.contained("following the training loop", then=self.close)

    def add_optimizer(self, optimizer: Any) -> None:
        """One has been built."""
        if not (self._has_inner_loops and self._watched is not None and self._watched.in_step):
            self._look_for(optimizer)

    def _look_for(self, optimizer: Any) -> None:
        """Look for its model in the forward passes to come."""
        self._may_be_left = self._watched is not None and self._watched.in_step
        self._optimizers, self._new = (
            [weakref.ref(item) for item in (*(other for other in _alive(known) if other is not optimizer), optimizer)]
            for known in (self._optimizers, self._new)
        )
        self._passed_over.clear()
        self._parts = None
        self._update_interception()

    def add_engine(self, engine: Any) -> None:
        """DeepSpeed's optimizer holds copies of the parameters, and the engine may skip its step."""
        self.add_optimizer(engine)
        for name in ("train_batch", "step"):  # a pipeline engine has the first
            if hasattr(engine, name):
                PROCESS.call_after(Patch.ENGINE_STEP, lambda *_, **__: self._after_engine_step(engine), engine, name)
                break

    def call_compiled(self, compiled: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a compiled function, which may hold a forward pass, an optimizer's step, or both."""
        if self.closed:
            return compiled(*args, **kwargs)
        watched = self._watched
        # While some optimizers are yet to step, another function is more likely one of theirs than a forward pass.
        is_ours = self._interception and self._is_training_thread()
        if is_ours and not (watched and watched.in_step and compiled is not self._began_by):
            self._before_forward(None, compiled)
        return self.paused(True, compiled, *args, **kwargs)

    @never_compiled_alone
    def after_scaler_step(self, optimizer: Any) -> None:
        """A step that the scaler skips is a step too, though no hook of the optimizer runs."""
        watched = self._watched
        if is_compiling() or watched is None or watched.engine is not None or self.closed:
            return
        with self.contained():
            for inner in with_wrapped(optimizer):
                if watched.in_step and id(inner) in watched.optimizer_ids:
                    watched.note_step(inner)
            self._end_step_if_over()

    def after_save(self, value: Any, target: Any) -> None:
        """A value has been saved, on any thread. Without one, `target` is known to be a checkpoint."""
        if (watched := self._watched) is not None:
            with Guard(lambda error: PROCESS.say(f"a checkpoint was not noted ({described(error)})", "save")):
                watched.after_save(value, target, is_training_thread=self._is_training_thread())

    def finish(self, error: BaseException | None = None) -> None:
        """End the watched model's run. Another may follow."""
        watched, self._watched = self._watched, None
        if watched is not None:
            self._new, self._may_be_left = list(self._optimizers), False
            with self.contained():
                try:
                    if watched.is_updated:
                        watched.end_step()
                finally:
                    self._earlier[watched.bare] = watched.close(error)
        self._update_interception()

    def close(self) -> None:
        """Stop for good."""
        self.closed = True
        self._hooks.close()
        self.finish()

    def give_way(self) -> None:
        """Stop, since a trainer or the script takes over."""
        self.has_given_way = True
        self.close()

    def after_fork(self) -> None:
        """A child leaves its parent's monitor alone. What it trains is a run of its own, unless it is a rank's."""
        if self._watched is not None:
            self._watched, self._new, self._thread, self._pauses = None, [], None, {}
            self.closed |= dist.is_available() and dist.is_initialized()
            self._update_interception()
        self._earlier.clear()

    @never_compiled_alone
    def _call_module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._before_forward(module, module)
        # A pause is for all threads, so another's evaluation must not hide the training's forward pass.
        if not is_compiled(module) and (torch.is_grad_enabled() or not self._is_training_thread()):
            return call(module, *args, **kwargs)
        return self.paused(is_compiled(module), call, module, *args, **kwargs)

    def _before_forward(self, module: nn.Module | None, caller: Any) -> None:
        """`module` is None for a compiled function, of which we do not know what it calls."""
        if not torch.is_grad_enabled() or in_backward() or in_functorch() or is_capturing() or get_worker_info():
            return
        if not is_recording_a_graph():
            with self.contained():
                self.paused(False, self._begin_step_if_due, module, caller)

    def _begin_step_if_due(self, module: nn.Module | None, caller: Any) -> None:
        watched = self._watched
        if watched is not None and watched.is_updated and (module is None or id(module) in watched.module_ids):
            self._end_step()
        if (
            self._new
            and (self._may_be_left or not (watched and watched.in_step))
            and id(caller) not in self._passed_over
        ):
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
        if model is None or self._is_beside_the_run(model, trained):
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
        before, self._watched, self._new, self._may_be_left = self._watched, None, [], False
        if before is not None and before.in_step:
            self._left.add(before.bare)
            before.abandon_step()
        state = self._earlier.pop(bare := unwrap(model), None)
        if before is not None and before.bare is bare:
            state = before.close(goes_on=True)
        elif before is not None:
            earlier = before.close()
            if state is None or before.steps - before.first_step >= _STEPS_OF_A_TURN:
                self._earlier[before.bare] = earlier
        self._watched = Watched(model, engines[-1:] or owners, scalers[-1] if scalers else None, state)
        # Ahead of the monitor's own exit handler. A process that multiprocessing forked runs only the second kind.
        atexit.unregister(self.close)
        atexit.register(self.close)
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    def _is_beside_the_run(self, model: nn.Module, trained: set[int]) -> bool:
        if self._watched is None or unwrap(model) in self._earlier:
            return False
        return is_a_probe(model, self._watched.model, trained) or is_one_ranks_own(model, self._watched.model)

    def _after_other_step(self, optimizer: Any) -> None:
        """Of an optimizer that is not the watched model's. Its model is watched from its next step, if that is due."""
        if self._watched is None and any(item is optimizer for item in _alive(self._new)):
            return
        trained = parameters_of(optimizer)
        earlier = next((state for model, state in self._earlier.items() if holds_any(model, trained)), None)
        if earlier is not None:
            earlier.update(step=earlier["step"] + 1, tokens=None)
            self._has_inner_loops |= any(holds_any(model, trained) for model in self._left)
        if earlier is not None or self._watched is None:
            self._look_for(optimizer)
        else:
            self._watched.leave_out("another optimizer trains something else")

    @never_compiled_alone
    def _after_optimizer_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        watched = self._watched
        if is_compiling():
            if watched is not None and watched.engine is None:
                self._stepped_in_graph = True
            return
        with self.contained():
            self._forget_interrupted_pauses()
            if self.closed or (watched is not None and watched.engine is not None):
                self._update_interception()
            elif watched is None or id(optimizer) not in watched.optimizer_ids:
                self._after_other_step(optimizer)
                self._update_interception()
            elif not is_capturing():
                self._thread = threading.get_ident()
                try:
                    self._optimizer_stepped(watched, optimizer, may_end=not inside_another_step())
                finally:
                    self._update_interception()

    def _after_engine_step(self, engine: Any) -> None:
        watched = self._watched
        if watched is not None and watched.engine is engine and engine.global_steps > watched.steps:
            with self.contained():
                self._optimizer_stepped(watched, engine, may_end=True)

    def _optimizer_stepped(self, watched: Watched, optimizer: Any, *, may_end: bool) -> None:
        self._may_be_left = False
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
        if watched and watched.in_step and watched.all_stepped and not self._in_compiled_call() and not in_backward():
            self._end_step()
            if self._forwards_are_unseen:
                watched.begin_step()
        self._update_interception()

    def _end_step(self) -> None:
        assert self._watched is not None
        self._watched.end_step()
        self._watched.exit_if_asked()

    def paused(self, compiled: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, and intercept no module's call: Dynamo must not see that, nor an evaluation pay for it."""
        key = id(sys._getframe())
        try:
            self._pauses[key] = threading.get_ident(), compiled
            self._update_interception()
            result = function(*args, **kwargs)
        finally:
            self._pauses.pop(key, None)
            self._update_interception()
        if (
            compiled
            and self._is_training_thread()
            and not self._in_compiled_call()
            and (watched := self._watched) is not None
        ):
            with self.contained():
                if self._stepped_in_graph:  # which optimizer it was is not known
                    self._stepped_in_graph = False
                    watched.note_step(watched.optimizers[0])
                self._end_step_if_over()
        return result

    def _is_training_thread(self) -> bool:
        return self._thread in (None, threading.get_ident())

    def _in_compiled_call(self) -> bool:
        return (threading.get_ident(), True) in list(self._pauses.values())

    def _forget_interrupted_pauses(self) -> None:
        """Ctrl-C can cut even a `finally` short."""
        if own := {key for key, (thread, _) in list(self._pauses.items()) if thread == threading.get_ident()}:
            code = self.paused.__code__
            for key in own - {id(frame) for frame, _ in traceback.walk_stack(None) if frame.f_code is code}:
                del self._pauses[key]

    def _update_interception(self) -> None:
        with lock:
            watched = self._watched
            between_steps = bool(self._new) if watched is None else not watched.in_step or watched.is_updated
            if not (between_steps or self._may_be_left) or self._pauses or self.closed:
                self._interception.close()
            elif not self._interception:
                self._interception.intercept(Patch.MODULE_CALL, self._call_module)


def _alive(references: "list[weakref.ref[Any]]") -> list[Any]:
    return [item for item in (reference() for reference in references) if item is not None]
