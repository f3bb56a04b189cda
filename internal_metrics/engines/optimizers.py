"""Notice the steps of torch's optimizers: those that we were given, and any other that updates the model."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ..compat.dispatch import is_compiling
from ..compat.optimizers import listen, takes_step_hooks
from ..compat.patching import Patches, never_compiled_alone
from ..guard import guarded
from ..hooks.cuda_graphs import is_capturing

Listener = Callable[[Any], None]


def parameter_ids(optimizer: Any) -> list[int]:
    """The ids of the tensors that an optimizer holds."""
    return [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]


class StepWatch:
    """Hooks on optimizers. They stay until the patches close, since each change would recompile a compiled step.

    `before` and `after` get the optimizer, and `fail` whatever they raise.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Iterable[Any],
        before: Listener,
        after: Listener,
        fail: Callable[[Exception], None],
        patches: Patches,
    ) -> None:
        self.stepped = False
        """Set when an optimizer steps with some gradient."""
        self._model, self._before, self._after = model, before, after
        given = list(filter(takes_step_hooks, optimizers))
        self._is_found = weakref.WeakKeyDictionary(dict.fromkeys(given, False))
        self._parameter_ids: set[int] | None = None

        def hook(method: Callable[[Any, bool], None]) -> Callable[..., object]:
            def call(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
                method(optimizer, kwargs.get("closure") is not None or (len(args) > 1 and callable(args[1])))

            return never_compiled_alone(guarded(fail, call))

        listen(patches, hook(self._before_other), hook(self._after_other))
        for optimizer in given:
            listen(patches, hook(self._before_step), hook(self._after_step), optimizer)

    def begin_step(self) -> None:
        """The model may have new parameters."""
        self.stepped, self._parameter_ids = False, None

    def _before_step(self, optimizer: Any, has_closure: bool) -> None:
        if not has_closure:  # with one, the gradients are yet to come
            self._note_gradients(optimizer)
            self._before(optimizer)

    def _after_step(self, optimizer: Any, has_closure: bool) -> None:
        if has_closure:
            self._note_gradients(optimizer)
        if not is_compiling() and not is_capturing():
            self._after(optimizer)

    def _before_other(self, optimizer: Any, has_closure: bool) -> None:
        if not is_compiling() and self._updates_the_model(optimizer):
            self._before_step(optimizer, has_closure)

    def _after_other(self, optimizer: Any, has_closure: bool) -> None:
        if not is_compiling() and self._updates_the_model(optimizer):
            self._after_step(optimizer, has_closure)

    def _updates_the_model(self, optimizer: Any) -> bool:
        """For an optimizer that has no hooks of ours."""
        if optimizer not in self._is_found:
            ids = self._parameter_ids = self._parameter_ids or set(map(id, self._model.parameters()))
            self._is_found[optimizer] = not ids.isdisjoint(parameter_ids(optimizer))
        return self._is_found[optimizer]

    def _note_gradients(self, optimizer: Any) -> None:
        """A step that is being captured has not run."""
        if is_compiling() or not is_capturing():
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self.stepped = True
                        return
