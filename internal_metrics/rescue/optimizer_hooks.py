"""Get in between the final gradients and each optimizer's update."""

from collections.abc import Callable
from typing import Any

from ..compat.patching import Patches, never_compiled
from ..hooks.cuda_graphs import is_capturing
from ..notices import Notices
from .surely import surely
from .updates import Changes


class OptimizerHooks:
    """`before_update` gets the optimizer that is about to step. Its `changes` last until that step has ended."""

    def __init__(self, before_update: Callable[[Any], None], say: Notices) -> None:
        self._before_update, self._hooks = before_update, Patches(say)
        self.optimizers, self.changes = list[Any](), Changes()
        self._depth = 0  # an optimizer may call another's step, or its base class's

    def follow(self, optimizers: list[Any]) -> None:
        """Ours go behind the monitor's own, which have read the gradients by then."""
        if optimizers != self.optimizers or not self._hooks:
            self._hooks.close()
            self.optimizers = []
            for optimizer in optimizers:
                self._hooks.on_close(optimizer.register_step_pre_hook(self._before_step).remove)
                self._hooks.on_close(optimizer.register_step_post_hook(self._after_step).remove)
            self.optimizers = optimizers

    def leave(self) -> None:
        """The optimizer's step has ended, perhaps with an exception."""
        self.changes.undo()
        self._depth = 0

    def close(self) -> None:
        self._hooks.close()

    @never_compiled
    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With a closure, as under Lightning, the gradients come inside the step."""
        self._depth += 1
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 and callable(args[1]) else None)
        if self._depth > 1 or is_capturing():
            return None
        if closure is None:
            self._before_update(optimizer)
            return None
        waiting = [optimizer]

        def with_a_vote() -> Any:
            loss = closure()
            if waiting:
                self._before_update(waiting.pop())
            return loss

        if len(args) > 1:
            return (args[0], with_a_vote, *args[2:]), kwargs
        return args, kwargs | {"closure": with_a_vote}

    @never_compiled
    def _after_step(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth <= 0:
            surely(self.leave)
