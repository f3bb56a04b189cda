"""Record what `torch.compile` compiles and why, beside the speed of each `generate()` call."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...compat import dynamo
from ..generation import GenerateTimer, Generation
from ..models import device_clock
from .guards import explain
from .result import CompileEvent, Compiles, GenerateCall

_SLOW_FACTOR = 3
"""A call is slow if it is this many times slower than the fastest, or than its own time minus compilation."""


@contextmanager
def watch_compiles(model: Any = None) -> Iterator[Compiles]:
    """Record what `torch.compile` compiles in a `with` block and why, and time each `generate()` call.

    Args:
        model: The object whose `generate` method is timed. It need not be an `nn.Module`. By default, the calls of all
            transformers models are timed, if transformers has been imported. Compilations are recorded either way.

    Returns:
        A context manager that yields a `Compiles`, which is complete when the block ends.

    Raises:
        TypeError: `model` has no `generate` method.

    Example:
        >>> with watch_compiles() as compiles:
        ...     for inputs in prompts:
        ...         model.generate(**inputs)
        >>> print(compiles)
    """
    if model is not None and not callable(getattr(model, "generate", None)):
        raise TypeError(f"{type(model).__name__} has no generate() to time. Call watch_compiles() without it.")
    if model is None and "transformers" in sys.modules:
        model = sys.modules["transformers"].GenerationMixin
    result, timer = Compiles(), GenerateTimer(device_clock())

    def record(function: str, location: str, guards: list[str], seconds: float, failure: str | None) -> None:
        reason = "; ".join(dict.fromkeys(map(explain, guards))) or "first compilation"
        if failure:
            limit = "limit" in failure.lower()
            reason += ". Not compiled: " + ("the recompile limit was hit" if limit else failure.strip().split("\n")[0])
        call = len(timer.calls) - 1 if timer.running else None
        result.events.append(CompileEvent(function, location, "\n".join(guards) or None, reason, seconds, call))

    try:
        with ExitStack() as stack:
            stack.enter_context(dynamo.on_compilation(record))
            stack.enter_context(timer.watching(getattr(model, "generate", None)))
            yield result
    finally:
        result.calls = summarize_calls(timer.calls, result.events)


def summarize_calls(calls: list[Generation], events: list[CompileEvent]) -> list[GenerateCall]:
    """Give each call its speed and its compilations, and flag the slow ones."""
    speeds = [call.new_tokens / call.seconds if call.new_tokens and call.seconds else None for call in calls]
    fastest = max(filter(None, speeds), default=0.0)
    summaries = []
    for index, (call, speed) in enumerate(zip(calls, speeds, strict=True)):
        own = [event for event in events if event.call == index]
        compiling = sum(event.seconds for event in own)
        warm_up = index == 0 and any(event.guard is None for event in own)
        slow = (speed is not None and speed * _SLOW_FACTOR < fastest) or (
            call.seconds - compiling
        ) * _SLOW_FACTOR < call.seconds
        summaries.append(
            GenerateCall(call.new_tokens, call.seconds, speed, len(own), compiling, warm_up, slow and not warm_up)
        )
    return summaries
