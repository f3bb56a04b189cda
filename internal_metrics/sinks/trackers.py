"""Which sink logs to the same place as a trainer's own logger."""

from collections.abc import Callable, Iterable
from typing import Any

from ..notices import Notices
from ..record import Sink
from . import loggers, mlflow, tensorboard, wandb
from .base import BuiltinSink, UnservedTracker


def _unserved(callback: Any) -> None:
    raise UnservedTracker("there is no sink for this tracker. Pass one of your own, as sinks=[...]")


TRACKERS: dict[str, Callable[[Any], Sink | None]] = {
    "TensorBoardCallback": tensorboard.from_transformers,
    "TensorBoardLogger": tensorboard.from_lightning,
    "WandbCallback": wandb.from_transformers,
    "WandbLogger": wandb.from_lightning,
    "MLflowCallback": mlflow.from_transformers,
    "MLFlowLogger": mlflow.from_lightning,
    "TrackioCallback": loggers.trackio,
    "SwanLabCallback": loggers.swanlab,
    "Logger": loggers.from_lightning,
    **{f"{name}Callback": _unserved for name in ("Aim", "AzureML", "ClearML", "Comet", "DVCLive", "Neptune")},
}
"""What builds a sink from a trainer's logger. The logger's class is named, so it is never imported."""


def sinks_for(trackers: Iterable[Any]) -> list[Sink]:
    """A sink for each tracker among a transformers Trainer's callbacks, or Lightning's loggers. A sink is kept."""
    sinks: list[Sink | None] = []
    for logger in trackers:
        if isinstance(logger, BuiltinSink):
            sinks.append(logger)
        elif known := [cls.__name__ for cls in type(logger).__mro__ if cls.__name__ in TRACKERS]:
            try:
                sinks.append(TRACKERS[known[0]](logger))
            except (UnservedTracker, ImportError) as reason:
                name = type(logger).__name__
                Notices()(f"{name} gets none of the metrics: {str(reason).rstrip('.')}. They are in the run file")
    return [sink for sink in sinks if sink is not None]
