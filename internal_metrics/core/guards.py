"""Decorators that keep a failure of our own from reaching the user's loop."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Owner = TypeVar("Owner", bound="Reporter")


class Reporter(Protocol):
    """What a guarded method belongs to."""

    @property
    def report(self) -> Callable[..., None]:
        """`Health.report`, which warns of a failure or raises it."""


def contained(method: Callable[Concatenate[Owner, Arguments], Result]) -> Callable[..., Result | None]:
    """A method that warns once and gives None where it would raise, unless the run is strict."""

    @functools.wraps(method)
    def call(run: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        try:
            return method(run, *args, **kwargs)
        except Exception as error:
            run.report(error)
            return None

    return call


def essential(method: Callable[Concatenate[Owner, Arguments], None]) -> Callable[..., None]:
    """Like `contained`, for a method without which the steps cannot be counted: its failure disables the run."""

    @functools.wraps(method)
    def call(run: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            method(run, *args, **kwargs)
        except Exception as error:
            run.report(error, disable=True)

    return call
