"""How long each step took, and how long the run waited before it."""

import functools
import time
from collections.abc import Callable

import torch

Seconds = float | Callable[[], float]
"""On a GPU, a function that waits for the device."""
Mark = float | torch.cuda.Event
"""A moment on the host, or in a GPU's queue."""


class Clock:
    """The host runs ahead of a GPU, so there the device keeps the time."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self.idle_since: Mark | None = None
        self.began: Mark = 0.0

    def restart(self) -> None:
        """The wait for the next step begins now."""
        self.idle_since = None if self._device is None else self.now()

    def skip_wait(self) -> None:
        """Something else is happening between two steps, and we do not know when it ends."""
        self.idle_since = None

    def begin_step(self, device: torch.device) -> None:
        """A step begins on this device."""
        if device != self._device:
            self._device, self.idle_since = device, None
        self.began = self.now()

    def end_step(self) -> tuple[Seconds, Seconds | None]:
        """The step's time with the wait before it, and that wait alone if it is known."""
        since, began = self.idle_since, self.began
        self.idle_since = ended = self.now()
        if since is None:
            return _between(began, ended), None
        return _between(since, ended), _between(since, began)

    def now(self) -> Mark:
        """The present, on the device of the step."""
        if self._device is not None and self._device.type == "cuda":
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()


def has_passed(mark: Mark) -> bool:
    """Whether the device has reached a mark. It does not wait."""
    return isinstance(mark, float | int) or mark.query()


def seconds_between(start: Mark, end: Mark) -> float:
    """The time between two marks that have passed."""
    if isinstance(start, float | int) or isinstance(end, float | int):
        return end - start if isinstance(start, float | int) and isinstance(end, float | int) else 0.0
    return max(0.0, start.elapsed_time(end) / 1000) if start.device == end.device else 0.0


def _between(start: Mark, end: Mark) -> Seconds:
    return end - start if isinstance(end, float) else functools.partial(_elapsed, start, end)  # type: ignore[operator,arg-type]


def _elapsed(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    start.synchronize()
    end.synchronize()
    return max(0.0, start.elapsed_time(end) / 1000)
