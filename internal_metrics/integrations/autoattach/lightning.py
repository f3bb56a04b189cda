"""Add our callback to a Trainer of `lightning.pytorch` or `pytorch_lightning`."""

import functools
import importlib
from typing import Any

from ..lightning import InternalMetricsCallback
from .callbacks import Added, script_monitors
from .process import PROCESS


class AddedCallback(Added, InternalMetricsCallback):
    """Lightning's callback, as `internal-metrics run` adds it."""

    package = "lightning.pytorch"

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_callback, (self.package,), self.__getstate__()  # for ddp_spawn

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """A spawned process has not seen the call of `fit`."""
        if stage == "fit":
            PROCESS.trainer_begins()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Attach, unless the module's `configure_callbacks` has brought the script's own callback."""
        self._start_among(trainer, functools.partial(super().on_train_start, trainer, pl_module))


def attach(trainer: Any, package: str) -> None:
    """Called before `fit`. The callback goes ahead of those that save checkpoints, as a user's does."""
    callbacks = trainer.callbacks
    if not script_monitors(callbacks) and not any(isinstance(callback, Added) for callback in callbacks):
        checkpoint = importlib.import_module(f"{package}.callbacks").Checkpoint
        place = next((n for n, callback in enumerate(callbacks) if isinstance(callback, checkpoint)), len(callbacks))
        callbacks.insert(place, _new_callback(package))


def _new_callback(package: str) -> AddedCallback:
    """The two packages have a `Callback` class each, and a Trainer takes only its own."""
    bases = (AddedCallback, importlib.import_module(package).Callback)
    return type(AddedCallback.__name__, bases, {"package": package})()
