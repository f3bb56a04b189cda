"""Carry out what follows from a vote."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..compat.dispatch import run_unobserved
from ..guard import is_users

Result = TypeVar("Result")
_TRIES = 3


def surely(function: Callable[..., Result], /, *args: Any) -> Result:
    """For what all ranks must do. Ctrl-C waits for it. If it cannot be done, it raises, lest the ranks differ."""
    interruption: BaseException | None = None
    for left in reversed(range(_TRIES)):
        try:
            result = run_unobserved(function, *args)
        except BaseException as error:
            if not isinstance(error, Exception) or is_users(error):
                interruption = error
            if not left:
                error.args = (f"internal-metrics: rescue could not complete its action ({error})", *error.args[1:])
                raise
        else:
            break
    if interruption is not None:
        raise interruption
    return result
