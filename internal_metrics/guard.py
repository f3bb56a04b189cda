"""The one guard. It keeps a failure of ours from reaching the user's code, and lets the user's own exceptions pass.

What a failure costs is up to its scope: a function that takes the error, and disables a layer, a metric, a step or the
whole monitor. In a strict run it raises the error again.
"""

import dis
import functools
import inspect
import itertools
import os
import signal
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

Scope = Callable[[Exception], object]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_PACKAGE = os.path.dirname(__file__) + os.sep
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")


def contain(error: Exception, scope: Scope | None = None) -> None:
    """Hand an error to its scope, or raise it if it is the user's. Without a scope, the caller has a way around it.

    Code that is hot, or that Dynamo traces, calls this from an `except Exception`. All other code uses `Guard`.
    """
    if is_users(error):
        raise error
    try:
        if scope is not None:
            scope(error)
    except Exception as second:
        if second is error or is_users(second):
            raise


class Guard:
    """`contain` as a context manager."""

    def __init__(self, scope: Scope | None = None) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Exception):
            contain(error, self._scope)
        return isinstance(error, Exception)


def guarded(scope: Scope, function: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    """`contain` around a function that torch or a trainer will call. It gives None after a failure."""

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            contain(error, scope)
            return None

    return call


def call_user(function: Callable[..., object], *args: Any) -> None:
    """Call a function whose exceptions are meant to end the run, such as `on_alert`. No guard stops them."""
    function(*args)


def is_refusal(error: Exception) -> bool:
    """Whether we raised this on purpose, to tell the user of a bad argument or setting."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None or not isinstance(error, ValueError | TypeError | ImportError):
        return False
    code = trace.tb_frame.f_code
    return code.co_filename.startswith(_PACKAGE) and dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


def calling_line() -> str:
    """The file's name and the line from which this package was called."""
    frame, line = next(
        place for place in traceback.walk_stack(None) if not place[0].f_code.co_filename.startswith(_PACKAGE)
    )
    return f"{os.path.basename(frame.f_code.co_filename)}:{line}"


def is_transient(error: BaseException) -> bool:
    """Whether the same work may well succeed later: memory ran out, or a disk or a connection failed."""
    return is_out_of_memory(error) or isinstance(error, OSError)


def is_out_of_memory(error: BaseException) -> bool:
    """On the host or on a device. The CPU's allocator raises a plain RuntimeError, as cuBLAS and cuDNN do."""
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return said or type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError)


def described(error: BaseException) -> str:
    """An exception's type and message."""
    return f"{type(error).__name__}: {error}"


def is_users(error: BaseException, *, with_callers: bool = False) -> bool:
    """Whether `on_alert` or a signal handler raised it. A handler runs inside whichever function it interrupts.

    `with_callers` also counts the frames that the exception has yet to pass through.
    """
    users = {call_user.__code__, *(_code_of(signal.getsignal(number)) for number in signal.valid_signals())}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if with_callers and frames and frames[0].f_back:
        frames[:0] = [frame for frame, _ in traceback.walk_stack(frames[0].f_back)][::-1]
    return any(frame.f_code in users for frame in frames) or any(map(_was_called_with, frames[1:], frames))


def _code_of(handler: Any) -> Any:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler if inspect.isroutine(handler) else type(handler).__call__, "__code__", None)


def _was_called_with(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler gets a number and the frame that it interrupted. That shows even once it has unregistered itself."""
    arguments = inspect.getargvalues(frame)
    given = [*map(arguments.locals.get, arguments.args), *arguments.locals.get(arguments.varargs or "", ())]
    return any(isinstance(number, int) and value is interrupted for number, value in itertools.pairwise(given))
