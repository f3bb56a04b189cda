"""Named regions of code that get their own row in a profile."""

import functools
import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from torch import nn

from ...compat.patching import intercept
from .calltree import CallTree

F = TypeVar("F", bound=Callable[..., Any])

ACTIVE_TREES: list[CallTree] = []
"""The trees of the profiles that are running."""

_SCOPED_DUNDERS = ("__init__", "__call__", "__getitem__", "__setitem__", "__iter__", "__next__", "__matmul__")


class scope:
    """Give a `with` block, or a decorated function or class, its own entry in `Profile.components`.

    Scopes can nest, and those with the same name are summed. On a class, the decorator covers the methods that the
    class itself defines. Outside `profile`, a scope does nothing. For code that you cannot edit, use
    `profile(scopes=...)`.

    Args:
        name: The key in `components`.

    Raises:
        TypeError: `name` is not a non-empty string, as when `@scope` is used without one.

    Example:
        >>> @scope("retrieval")
        ... def retrieve(query, keys):
        ...     return (query @ keys.T).argmax(-1)
        >>> with profile() as prof, scope("search"):
        ...     best = retrieve(torch.ones(1, 8), torch.ones(4, 8))
        >>> prof.components["retrieval"].flops
        64
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f'scope() takes a name, as in `@scope("memory")` or `with scope("memory"):`; got {name!r}.')
        self._label = ("scope", name)

    def __enter__(self) -> None:
        for tree in ACTIVE_TREES:
            if tree.is_watching():
                tree.enter(self._label)

    def __exit__(self, *exception: object) -> None:
        for tree in ACTIVE_TREES:
            if tree.is_watching():
                tree.leave(self._label)

    def __call__(self, function: F) -> F:
        """Use the scope as a decorator.

        Args:
            function: A function or a class.

        Returns:
            A wrapper of the function, or the same class with its methods wrapped in place.
        """
        if isinstance(function, type):
            for name, member in list(vars(function).items()):
                if _is_scoped_method(name) and inspect.isfunction(member):
                    setattr(function, name, self(member))
                elif _is_scoped_method(name) and isinstance(member, staticmethod | classmethod):
                    setattr(function, name, type(member)(self(member.__func__)))
            return function
        return cast(F, functools.wraps(function)(lambda *args, **kwargs: _run(self, function, args, kwargs)))


def scope_patches(name: str, target: Any) -> list[AbstractContextManager[None]]:
    """Context managers that patch a class, object, method or function (or a list of them) to run in a scope."""
    if isinstance(target, list | tuple):
        return [context for part in target for context in scope_patches(name, part)]
    region, functions = scope(name), dict(_functions(target))
    if not functions or any(map(inspect.iscoroutinefunction, functions)):
        raise TypeError(
            f"scopes[{name!r}] must be a class, object or function written in Python, and not async; got {target!r}. "
            f"Pass the object itself, not its name, or put `with scope({name!r}):` around the call."
        )
    return [intercept(function, _around(region, applies)) for function, applies in functions.items()]


def _around(region: scope, applies: Callable[[Any], bool] | None) -> Callable[..., Any]:
    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if applies is None or (args and applies(args[0])):
            return _run(region, original, args, kwargs)
        return original(*args, **kwargs)

    return around


def _run(region: scope, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not ACTIVE_TREES:
        return function(*args, **kwargs)
    with region:
        result = function(*args, **kwargs)
    return _scoped_generator(region, result) if inspect.isgenerator(result) else result


def _scoped_generator(region: scope, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """The generator, with the scope open only while its own code runs."""
    resume: Callable[[Any], Any] = generator.send
    value: Any = None
    while True:
        try:
            with region:
                item = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = generator.send, (yield item)
        except BaseException as error:
            resume, value = generator.throw, error


def _is_scoped_method(name: str) -> bool:
    return name in _SCOPED_DUNDERS or not name.startswith("__")


def _functions(target: Any) -> Iterator[tuple[Any, Callable[[Any], bool] | None]]:
    """The Python functions of a target. Each comes with a check of `self` if unrelated objects share it."""
    if isinstance(target, functools.partial):
        yield from _functions(target.func)
    elif inspect.ismethod(target):
        yield target.__func__, lambda first: first is target.__self__
    elif inspect.isfunction(target):
        yield target, None
    elif isinstance(target, type):
        for cls in _self_and_subclasses(target):
            yield from _methods(cls, lambda first: isinstance(first, target))
    elif hasattr(target, "__wrapped__"):
        yield from _functions(target.__wrapped__)
    else:
        yield from _methods(type(target), lambda first: first is target)


def _self_and_subclasses(cls: type) -> list[type]:
    children: list[type] = type.__subclasses__(cls)
    return [cls, *(descendant for child in children for descendant in _self_and_subclasses(child))]


def _methods(cls: type, applies: Callable[[Any], bool]) -> Iterator[tuple[Any, Callable[[Any], bool] | None]]:
    members = (
        member
        for base in cls.__mro__
        if base not in (object, nn.Module)
        for name, member in vars(base).items()
        if _is_scoped_method(name)
    )
    for member in members:
        unbound = isinstance(member, staticmethod | classmethod)
        function = member.__func__ if unbound else member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and not inspect.iscoroutinefunction(function):
            yield function, None if unbound else applies
