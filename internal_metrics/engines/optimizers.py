"""Notice the steps of torch's optimizers: those that we were given, and any other that updates the model."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..compat.libraries import takes_step_hooks
from ..compat.patching import never_compiled_alone
from ..hooks.cuda_graphs import is_capturing

Listener = Callable[[Any], None]


class StepWatch:
    """Hooks on optimizers. They stay until `close()`, since each change of hooks would recompile a compiled step.

    `before` and `after` get the optimizer, and `fail` whatever they raise.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Iterable[Any],
        before: Listener,
        after: Listener,
        fail: Callable[[Exception], None],
    ) -> None:
        self.stepped = False
        """Set when an optimizer steps with some gradient."""
        self._model, self._before, self._after, self._fail = model, before, after, fail
        given = list(filter(takes_step_hooks, optimizers))
        self._is_found = weakref.WeakKeyDictionary(dict.fromkeys(given, False))
        self._parameter_ids: set[int] | None = None
        self._handles = [
            register_optimizer_step_pre_hook(_Hook(self, self._before_other)),
            register_optimizer_step_post_hook(_Hook(self, self._after_other)),
        ]
        for optimizer in given:
            self._handles += [
                optimizer.register_step_pre_hook(_Hook(self, self._before_step)),
                optimizer.register_step_post_hook(_Hook(self, self._after_step)),
            ]

    def begin_step(self) -> None:
        """The model may have new parameters."""
        self.stepped, self._parameter_ids = False, None

    def close(self) -> None:
        """Remove the hooks."""
        while self._handles:
            self._handles.pop().remove()

    def _before_step(self, optimizer: Any, has_closure: bool) -> None:
        if not has_closure:  # with one, the gradients are yet to come
            self._note_gradients(optimizer)
            self._before(optimizer)

    def _after_step(self, optimizer: Any, has_closure: bool) -> None:
        if has_closure:
            self._note_gradients(optimizer)
        if not torch.compiler.is_compiling() and not is_capturing():
            self._after(optimizer)

    def _before_other(self, optimizer: Any, has_closure: bool) -> None:
        if not torch.compiler.is_compiling() and self._updates_the_model(optimizer):
            self._before_step(optimizer, has_closure)

    def _after_other(self, optimizer: Any, has_closure: bool) -> None:
        if not torch.compiler.is_compiling() and self._updates_the_model(optimizer):
            self._after_step(optimizer, has_closure)

    def _updates_the_model(self, optimizer: Any) -> bool:
        """For an optimizer that has no hooks of ours."""
        if optimizer not in self._is_found:
            ids = self._parameter_ids = self._parameter_ids or set(map(id, self._model.parameters()))
            self._is_found[optimizer] = any(id(p) in ids for group in optimizer.param_groups for p in group["params"])
        return self._is_found[optimizer]

    def _note_gradients(self, optimizer: Any) -> None:
        """A step that is being captured has not run."""
        if torch.compiler.is_compiling() or not is_capturing():
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self.stepped = True
                        return


class _Hook:
    """One of a watch's methods, as an optimizer holds it. In a copy or a pickle of the optimizer it does nothing."""

    def __init__(self, watch: StepWatch | None = None, method: Callable[[Any, bool], None] | None = None) -> None:
        self.watch, self.method = watch, method

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()

    @never_compiled_alone
    def __call__(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.watch is not None and self.method is not None:
            try:
                self.method(optimizer, kwargs.get("closure") is not None or (len(args) > 1 and callable(args[1])))
            except Exception as error:
                self.watch._fail(error)
