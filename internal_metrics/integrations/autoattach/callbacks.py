"""What sets a callback that we add apart from one that the script has."""

import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ...core.exits import EXITS
from ...monitor import Monitor
from ..base import CallbackBase
from .process import PROCESS


class Ours(CallbackBase):
    """Writes to --out, and marks its monitor as ours. It comes first among the bases of a trainer's adapter."""

    _is_a_trainers = True
    _is_running = False

    def _start(self, model: Any, folder: str | Path, *args: Any, **kwargs: Any) -> Monitor:
        self._is_running = False  # it may be starting anew, which is not its trainer's end
        if not EXITS.process_is_the_runs:
            EXITS.process_is_the_runs = True
            EXITS.watch(PROCESS.patches)
        with PROCESS.building():
            monitor = super()._start(model, PROCESS.settings.out or folder, *args, **kwargs)
        if self._is_a_trainers:
            PROCESS.trainer_begins()
            self._is_running = True
        return monitor

    def _stop(self, *, error: bool = False) -> None:
        was_running, self._is_running = self._is_running, False
        super()._stop(error=error)
        if was_running:
            PROCESS.trainer_ends()


class Added(Ours):
    """A callback with the settings of --config."""

    def __init__(self) -> None:
        super().__init__(PROCESS.settings.config)

    def _start_among(self, owner: Any, start: Callable[[], None]) -> None:
        """Call `start`, or leave `owner.callbacks` if the script monitors itself. Also leave if `start` fails."""

        reference = weakref.ref(owner)  # a finished trainer and its model must be free to go

        def leave() -> None:
            if (alive := reference()) is not None:  # it gets a new list, since it may be going through the old one
                ours = [callback for callback in alive.callbacks if isinstance(callback, Added)]
                alive.callbacks = without_added(alive.callbacks)
                for callback in ours:
                    callback._stop()

        PROCESS.trainer_begins()
        if script_monitors(owner.callbacks):
            leave()
            return
        PROCESS.on_displaced = leave
        with PROCESS.contained("attaching to the trainer", then=leave):
            start()


def without_added(callbacks: Iterable[Any]) -> list[Any]:
    """The script's own callbacks."""
    return [callback for callback in callbacks if not isinstance(callback, Added)]


def script_monitors(callbacks: Iterable[Any]) -> bool:
    """Whether the script has built a monitor, or has a callback that will."""
    return PROCESS.script_has_monitor or any(isinstance(item, CallbackBase) for item in without_added(callbacks))
