"""Which exceptions are ours to contain, and which of those may pass."""

import functools
import inspect
import itertools
import signal
import traceback
from types import FrameType
from typing import Any

import torch


def reraise_if_users(error: BaseException) -> None:
    """Let an exception from a signal handler through. Every `except Exception` on the training thread calls this.

    Python runs a handler inside whichever function it interrupts, so its exception can surface anywhere in our code.
    """
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    interrupted = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code in handlers or (interrupted is not None and _was_called_with(frame, interrupted)):
            raise error
        interrupted = frame


def is_transient(error: BaseException) -> bool:
    """Whether the same work may well succeed later: memory ran out, or a disk or a connection failed."""
    # The CPU's allocator raises a plain RuntimeError, as cuBLAS and cuDNN do.
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    )
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError | OSError)


def _code_of(handler: Any) -> Any:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler if inspect.isroutine(handler) else type(handler).__call__, "__code__", None)


def _was_called_with(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler gets a number and the frame that it interrupted. That shows even once it has unregistered itself."""
    arguments = inspect.getargvalues(frame)
    given = [*map(arguments.locals.get, arguments.args), *arguments.locals.get(arguments.varargs or "", ())]
    return any(isinstance(number, int) and value is interrupted for number, value in itertools.pairwise(given))
