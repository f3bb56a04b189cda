"""Add a call to a method or function of another library, for the life of the process."""

import functools
from collections.abc import Callable
from typing import Any


def call_before(owner: Any, name: str, callback: Callable[..., None]) -> None:
    """Make `owner.name(...)` first call `callback` with the same arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        callback(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def call_after(owner: Any, name: str, callback: Callable[..., None]) -> None:
    """Make `owner.name(...)` call `callback` with the same arguments before it returns."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback(*args, **kwargs)
        return result

    setattr(owner, name, wrapper)
