"""Fused kernels that are Python functions, as in flash-attn 4. Function modes see them only while they are wrapped."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch.overrides import handle_torch_function, has_torch_function

from ....compat.patches import Patch
from ....compat.patching import Patches
from ....guard import contain
from ...batch import Batch
from ...types import Wanted
from ..fused import read_kernel
from ..kernels import KernelCall
from ..readings import Reading
from .base import Backend, Call
from .fused_kernels import kernel_call, python_kernels


class FunctionCall(NamedTuple):
    """A kernel's call, and what it returned. It never passes through a graph."""

    call: KernelCall
    outputs: Sequence[Any]

    def read(self, wanted: Wanted, batch: Batch) -> Reading:
        return read_kernel(self.call, self.outputs, wanted)


class FusedFunction(Backend):
    """Any function that a `KernelCall` class names."""

    def matches(self, name: str) -> bool:
        return name == _python_kernel.__name__

    def note(self, call: Call, result: Any, spy: None) -> FunctionCall:
        return FunctionCall(call.args[0], result)


def modules_of(kernel: str) -> list[ModuleType]:
    """The imported modules that define a Python kernel: the package's own, and copies from the Hub."""
    ending, function = python_kernels()[kernel]
    named = map(sys.modules.get, _names_ending(ending, len(sys.modules), list(sys.modules)[-1]))
    return [module for module in named if module and inspect.isfunction(getattr(module, "__dict__", {}).get(function))]


@functools.lru_cache(maxsize=8)
def _names_ending(ending: str, *imports_so_far: object) -> list[str]:
    """A search of all modules takes a millisecond, so it is repeated only after an import."""
    return [name for name in list(sys.modules) if name.endswith(ending)]


def make_python_kernels_visible(patches: Patches) -> None:
    """Until the patches are closed, calls of these kernels reach function modes."""
    for name, (_, attribute) in python_kernels().items():
        for function, module in {getattr(module, attribute): module for module in modules_of(name)}.items():
            announce = functools.partial(_announce, name, inspect.signature(function))
            patches.intercept(Patch.PYTHON_KERNEL, announce, module, attribute, hide=True)


def _announce(name: str, signature: inspect.Signature, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        call = kernel_call(name, kernel, bound.arguments)
        values = call.get("v")
    except Exception as error:  # the layer's kernel is then reported as unknown
        contain(error)
    else:
        return _python_kernel(call, values)
    return kernel(*args, **kwargs)


def _python_kernel(call: KernelCall, values: Any) -> Any:
    if has_torch_function((values,)):
        return handle_torch_function(_python_kernel, (values,), call, values)
    return call.kernel(**call.arguments)
