"""Run code around a Python function for a while, wherever references to it are held; and keep Dynamo off it."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])
_LOCK = threading.Lock()
_PATCHES: dict[Any, "_Patch"] = {}


def never_compiled_alone(function: Function) -> Function:
    """Keep Dynamo from making a graph of this function. It is still traced as part of a caller's graph."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


@contextmanager
def intercept(function: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Turn calls of `function` into `around(original, *args, **kwargs)`.

    The function's code is swapped rather than its name rebound, so that `from module import function`, registries
    and bound methods made earlier are all covered. Interceptions of one function may end in any order.
    For a bound method, only calls on its own object are intercepted, and `original` is bound too.
    """
    if inspect.ismethod(function):
        function, around = function.__func__, functools.partial(_on_object, function.__self__, around)
    try:
        with _LOCK:
            patch = _PATCHES.get(function) or _PATCHES.setdefault(function, _Patch(function))
            patch.apply([*patch.arounds, around])
        yield
    finally:
        try:
            _withdraw(function, around)
        except BaseException:  # from a signal handler
            _withdraw(function, around)
            raise


def _withdraw(function: Any, around: Callable[..., Any]) -> None:
    with _LOCK:
        if patch := _PATCHES.get(function):
            patch.apply([other for other in patch.arounds if other is not around])
            if not patch.arounds:
                del _PATCHES[function]


def _on_object(
    owner: Any, around: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if args and args[0] is owner:
        return around(functools.partial(original, owner), *args[1:], **kwargs)
    return original(*args, **kwargs)


class _Patch:
    def __init__(self, function: Any) -> None:
        self.function, self.code = function, function.__code__
        self.arounds: list[Callable[..., Any]] = []
        self.original = FunctionType(self.code, function.__globals__, None, function.__defaults__, function.__closure__)
        self.original.__kwdefaults__ = function.__kwdefaults__
        self.original.__dict__.update(function.__dict__)

    def apply(self, arounds: list[Callable[..., Any]]) -> None:
        self.arounds, attributes = arounds, self.function.__dict__
        if not arounds:
            self.function.__code__ = self.code
            if attributes.get("__wrapped__") is self.original:
                del attributes["__wrapped__"]
            return
        target: Callable[..., Any] = self.original
        for around in arounds:
            target = functools.partial(around, target)
        stub = _stub(self.code.co_freevars, bool(self.code.co_flags & inspect.CO_GENERATOR))
        constants = tuple(target if constant == "target" else constant for constant in stub.co_consts)
        self.function.__code__ = stub.replace(co_consts=constants, co_name=self.code.co_name)
        never_compiled_alone(self.function)  # Dynamo fails on a function among a code object's constants
        attributes.setdefault("__wrapped__", self.original)  # keeps inspect.signature() true


@functools.lru_cache(maxsize=256)
def _stub(free_variables: tuple[str, ...], generator: bool) -> CodeType:
    """Code that calls the constant "target". It can replace only code with as many free variables."""
    cells = "".join(f"cell{index}, " for index in range(len(free_variables)))
    call = "target(*args, **kwargs)"
    source = (
        f"def outer({cells}):\n"
        f"    def stub(*args, **kwargs):\n"
        f"        target = 'target'\n"
        f"        return {f'(yield from {call})' if generator else call}\n"
        f"        ({cells})\n"
        f"    return stub.__code__\n"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, "<internal_metrics.intercept>", "exec"), namespace)
    return namespace["outer"](*free_variables)
