"""A module's tables of children and parameters, and a parameter's of hooks. Reading them directly is much faster."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn


class ModuleTree:
    """Which children each module of a model had when this was made."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._children = self._list_children()

    def has_changed(self) -> bool:
        """Whether a module has been added, removed or replaced since."""
        return self._list_children() != self._children

    def _list_children(self) -> list[nn.Module | None]:
        return [child for module in self._modules if module._modules for child in module._modules.values()]


def parameter_table(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """A module's own parameters by name. Use `get` and `items`: under ZeRO-3, indexing it may gather the parameter."""
    return module._parameters


def with_gradient_hooks(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Those parameters on whose gradient somebody has registered a hook."""
    return [p for p in parameters if p._post_accumulate_grad_hooks or p._backward_hooks]


def version_of(tensor: Tensor) -> int:
    """A number that grows with each change in place, unless that goes through `.data`."""
    return tensor._version
