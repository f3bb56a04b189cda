"""A forward pre-hook that is put on many modules, and taken off again, within one forward pass."""

from collections.abc import Callable, Iterable

from torch import nn

_KEY = -(2**40)


class OneShotHook:
    """`register_forward_pre_hook` would cost some twenty times as much. Compiled modules are left out."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)

    def add(self, hook: Callable[..., None]) -> None:
        """Have each module call `hook(module, args)`."""
        for module in self._modules:
            if module._compiled_call_impl is None:
                module._forward_pre_hooks[_KEY] = hook

    def remove(self) -> None:
        """Undo `add`."""
        for module in self._modules:
            module._forward_pre_hooks.pop(_KEY, None)
