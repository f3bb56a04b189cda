"""Add our callback to OLMo-core's Trainer."""

from typing import Any

from ..olmo_core import InternalMetricsCallback, _Run
from .callbacks import Ours
from .process import PROCESS

_NAME = "internal_metrics_run"
"""Not the usual name, under which the script may yet add a callback of its own."""


class _AddedRun(Ours, _Run):
    def start(self, trainer: Any) -> None:
        self.is_running = True  # also if it does not start, so that it is not tried at every step
        ours = sum(isinstance(callback, InternalMetricsCallback) for callback in trainer.callbacks.values())
        if ours == 1 and not PROCESS.script_has_monitor:
            PROCESS.on_displaced = self._leave
            with PROCESS.contained("attaching to OLMo-core", then=self._leave):
                super().start(trainer)

    def begin_step(self, trainer: Any) -> None:
        if self.monitor is not None:
            super().begin_step(trainer)

    def _leave(self) -> None:
        self._stop()
        self.monitor = None


def attach(trainer: Any) -> None:
    """Called before the Trainer sets up its callbacks, and so before it loads a checkpoint."""
    if not any(isinstance(callback, InternalMetricsCallback) for callback in trainer.callbacks.values()):
        callback = InternalMetricsCallback(PROCESS.settings.config)
        callback._run = _AddedRun(PROCESS.settings.config)
        trainer.callbacks = {**trainer.callbacks, _NAME: callback}
