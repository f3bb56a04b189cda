"""See where a child process's work ends. It may leave without running exit handlers, or be ended by its pool."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from ...compat.patches import Patch
from .process import PROCESS

_SEND_RESULTS = ("multiprocessing.pool:worker", "concurrent.futures.process:_sendback_result")


def watch_children(finish: Callable[[BaseException | None], None]) -> None:
    """`finish` is called in a child as its target raises, and in a pool's worker as a task ends, with its exception."""

    def run(original: Callable[..., Any], /, *args: Any) -> Any:
        try:
            return original(*args)
        except BaseException as error:
            finish(error)
            raise

    def put(original: Callable[..., Any], /, queue: Any, obj: Any) -> Any:
        callers = (
            f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"
            for frame, _ in traceback.walk_stack(sys._getframe())
        )
        if next((name for name in callers if not name.startswith("internal_metrics.")), "") in _SEND_RESULTS:
            finish(_exception_in(obj))
        return original(queue, obj)

    PROCESS.patches.replace(Patch.CHILD, run)
    PROCESS.patches.replace(Patch.TASK, put)


def _exception_in(result: Any) -> BaseException | None:
    """A `Pool` sends (job, index, (success, value)), and an executor an object. Each wraps an exception."""
    wrapped = result[2][1] if isinstance(result, tuple) and len(result) == 3 else getattr(result, "exception", None)
    return wrapped.exc if "ExceptionWithTraceback" in type(wrapped).__name__ else None  # type: ignore[union-attr]
