"""Apply the rows of the patch table, and take them off again.

A patch turns calls of a function into `around(original, *args, **kwargs)`. Each change is one assignment, so another
thread sees the function either with it or without. Patches of one function may end in any order.
"""

import functools
import inspect
import os
import pkgutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch

from ..guard import Guard, described
from .patches import Patch
from .private import Needs, private, turn_off, why_off

Function = TypeVar("Function", bound=Callable[..., Any])
Around = Callable[..., Any]
_set_strategy = private("torch._C._dynamo.eval_frame:set_code_exec_strategy", Needs.GRAPHS, lambda *_: None)
_Strategy = private("torch._C._dynamo.eval_frame:_FrameExecStrategy", Needs.GRAPHS, lambda *_: None)
_SKIP = private("torch._C._dynamo.eval_frame:_FrameAction.SKIP", Needs.GRAPHS)
_DEFAULT = private("torch._C._dynamo.eval_frame:_FrameAction.DEFAULT", Needs.GRAPHS)
_PATCHED: dict[object, "_Patched"] = {}
lock = threading.RLock()
"""Held while anything that all threads share is patched or restored."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def never_compiled_alone(function: Function, *, nor_its_callees: bool = True) -> Function:
    """Keep Dynamo from making a graph of this function. It is still traced as part of a caller's graph."""
    if why_off(Needs.GRAPHS) is None:
        with Guard(functools.partial(turn_off, Needs.GRAPHS)):
            _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP if nor_its_callees else _DEFAULT))
    return function


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, which would import Dynamo: a graph breaks where this function is called."""
    vars(function)["_torchdynamo_disable"] = True
    return never_compiled_alone(function)


class Patches:
    """What one owner has patched. A row whose probe fails is left out: `say` is told, and the method gives False.

    `on` is the object that has the function, if the row's owner cannot be imported or is only its class. `name` picks
    one of the row's functions.
    """

    def __init__(self, say: Callable[..., None]) -> None:
        self._say = say
        self._undo: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def intercept(self, patch: Patch, around: Around, on: Any = None, name: str = "", *, hide: bool = False) -> bool:
        """Swap the function's code, which covers `from module import function` and bound methods made earlier.

        Dynamo cannot trace such a function. With `hide`, it breaks its graph there.
        """

        def install(owner: Any, name: str) -> None:
            function = _function_behind(getattr(owner, name))
            if patch.parameters and not set(patch.parameters) <= set(inspect.signature(function).parameters):
                raise TypeError(f"it does not take {', '.join(patch.parameters)}")
            self._add(*_by_code(function, around), hide)

        return self.apply(patch, install, on, name)

    def replace(self, patch: Patch, around: Around, on: Any = None, name: str = "") -> bool:
        """Set the attribute to a wrapper, which Dynamo can trace."""
        return self.apply(patch, functools.partial(self.wrap_attribute, around), on, name)

    def wrap_attribute(self, around: Around, owner: Any, name: str) -> None:
        """The work of `replace`, for an `install` function."""
        self._add((id(owner), name), functools.partial(_Attribute, owner, name), around)

    def apply(self, patch: Patch, install: Callable[[Any, str], object], on: Any = None, name: str = "") -> bool:
        """Call `install(owner, name)` for each of a row's functions. It must first say `on_close` how to undo it."""
        for each in [name] if name else patch.names.split():
            with Guard(functools.partial(self._report, patch, each)):
                owner = _resolve(patch.owner) if on is None else on
                with lock:
                    install(owner, each)
                continue
            return False
        return True

    def on_close(self, undo: Callable[[], object]) -> None:
        """Have `close` call a function. It must be harmless to call it twice."""
        self._undo.append(undo)

    def close(self) -> None:
        """Undo all, the latest first. If Ctrl-C cuts this short, it goes on from there before that is raised."""
        try:
            self._unwind()
        finally:
            self._unwind()

    def _unwind(self) -> None:
        while self._undo:
            with lock:
                self._undo[-1]()
            self._undo.pop()

    def _add(self, key: object, make: Callable[[], "_Patched"], around: Around, hide: bool = False) -> None:
        self.on_close(functools.partial(_withdraw, key, around))
        with lock:
            patched = _PATCHED.get(key) or _PATCHED.setdefault(key, make())
            patched.hidden |= hide
            patched.apply([*patched.arounds, around])

    def _report(self, patch: Patch, name: str, error: Exception) -> None:
        library = patch.owner.replace(":", ".").split(".")[0]
        version = getattr(sys.modules.get(library), "__version__", None) if library != "torch" else None
        versions = f"torch {torch.__version__}{f' and {library} {version}' if version else ''}"
        place = f"{patch.owner.replace(':', '.')}.{name}"
        self._say(f"{place} cannot be wrapped under {versions} ({described(error)}), so {patch.without}", patch.without)


@contextmanager
def intercept(function: Any, around: Around) -> Iterator[None]:
    """`Patches.intercept` for the diagnostics, which wrap what their caller names, and raise if they cannot."""
    patches = Patches(print)
    try:
        patches._add(*_by_code(function, around))
        yield
    finally:
        patches.close()


def _resolve(owner: str) -> Any:
    return sys.modules.get(owner) or pkgutil.resolve_name(owner)


def _function_behind(function: Any) -> Any:
    """The Python function or method that a call runs. Users replace methods with partials and objects."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) else function.__call__


def _by_code(function: Any, around: Around) -> tuple[object, Callable[[], "_Patched"], Around]:
    """Of a bound method, only calls on its own object are intercepted, and `original` is bound too."""
    if inspect.ismethod(function):
        function, around = function.__func__, functools.partial(_on_object, function.__self__, around)
    return function, functools.partial(_Code, function), around


def _on_object(owner: Any, around: Around, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and args[0] is owner:
        return around(functools.partial(original, owner), *args[1:], **kwargs)
    return original(*args, **kwargs)


def _withdraw(key: object, around: Around) -> None:
    if patched := _PATCHED.get(key):
        patched.apply([other for other in patched.arounds if other is not around])
        if not patched.arounds:
            del _PATCHED[key]


class _Patched:
    """One function, and all that runs around it."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = self.target = original
        self.arounds: list[Around] = []
        self.hidden = False

    def apply(self, arounds: list[Around]) -> None:
        target = self.original
        for around in arounds:
            target = functools.partial(around, target)
        self.arounds, self.target = arounds, target


class _Attribute(_Patched):
    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(getattr(owner, name))
        self.owner, self.name = owner, name
        self.is_inherited = name not in getattr(owner, "__dict__", [name])

        @functools.wraps(self.original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.target(*args, **kwargs)

        self.wrapper = weakref.ref(never_compiled_alone(wrapper, nor_its_callees=False))
        self.pending: Around | None = wrapper

    def apply(self, arounds: list[Around]) -> None:
        super().apply(arounds)
        if arounds and self.pending is not None:
            setattr(self.owner, self.name, self.pending)
            self.pending = None
        # If somebody has wrapped ours since, it stays, and only passes calls on.
        if not arounds and getattr(self.owner, self.name) is self.wrapper():
            delattr(self.owner, self.name) if self.is_inherited else setattr(self.owner, self.name, self.original)


class _Code(_Patched):
    def __init__(self, function: Any) -> None:
        self.function, self.code = function, function.__code__
        super().__init__(
            FunctionType(self.code, function.__globals__, None, function.__defaults__, function.__closure__)
        )
        self.original.__kwdefaults__ = function.__kwdefaults__
        vars(self.original).update(vars(function))

    def apply(self, arounds: list[Around]) -> None:
        super().apply(arounds)
        attributes = vars(self.function)
        if not arounds:
            self.function.__code__ = self.code
            if attributes.get("__wrapped__") is self.original:
                del attributes["__wrapped__"]
            if self.hidden and not vars(self.original).get("_torchdynamo_disable"):
                attributes.pop("_torchdynamo_disable", None)
            return
        stub = _stub(self.code.co_freevars, bool(self.code.co_flags & inspect.CO_GENERATOR))
        constants = tuple(self.target if constant == "target" else constant for constant in stub.co_consts)
        self.function.__code__ = stub.replace(co_consts=constants, co_name=self.code.co_name)
        # Dynamo fails on a function among a code object's constants.
        (never_compiled if self.hidden else never_compiled_alone)(self.function)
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
