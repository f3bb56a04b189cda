"""Learn when the first expert of a list is called, with no hook left on the hundreds that follow."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ...compat.one_shot import OneShotHook
from ...compat.patching import never_compiled_alone


class FirstExpert:
    """A function mode cannot leave the stack during one of its own calls. In a module's pre-hook it can."""

    def __init__(self, beside: Iterable[nn.Module]) -> None:
        lists = [part for part in beside if isinstance(part, nn.ModuleList | nn.ModuleDict)]
        self._hook = OneShotHook(expert for part in lists for expert in part.children())
        self._then: Callable[[], bool] | None = None
        self._contain: Callable[[Exception], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """After Ctrl-C the hooks stay until the next call. In a copy of the model they do nothing."""
        return FirstExpert, ((),)

    def until(self, then: Callable[[], bool], contain: Callable[[Exception], None]) -> None:
        """Call `then` before each expert, until it returns True or `cancel` is called. `contain` gets its errors."""
        self._then, self._contain = then, contain
        self._hook.add(self._before)

    def cancel(self) -> None:
        """Take the hooks off."""
        if self._then is not None:
            self._hook.remove()
            self._then = None

    @never_compiled_alone
    def _before(self, *_: Any) -> None:
        try:
            if self._then is not None and self._then():
                self.cancel()
        except Exception as error:
            if self._contain is not None:
                self._contain(error)
