"""Which sink logs to the same place as a trainer's own logger."""

import importlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ..record import Sink
from .base import BuiltinSink

SinkFactory = TypeVar("SinkFactory", bound=Callable[[Any], Sink | None])
_FACTORIES: dict[str, Callable[[Any], Sink | None]] = {}
_MODULES = ("tensorboard", "wandb", "mlflow", "loggers")
"""Importing one registers its trackers."""


class UnservedTracker(Exception):
    """Says why a tracker gets nothing. It becomes a warning."""


def register_tracker(class_name: str) -> Callable[[SinkFactory], SinkFactory]:
    """Decorate a function that builds a sink from a trainer's logger. The class is named, so it is never imported."""

    def register(factory: SinkFactory) -> SinkFactory:
        _FACTORIES[class_name] = factory
        return factory

    return register


def sinks_for(loggers: Iterable[Any]) -> list[Sink]:
    """A sink for each tracker among a transformers Trainer's callbacks, or Lightning's loggers. A sink is kept."""
    for module in _MODULES:
        importlib.import_module(f".{module}", __package__)
    sinks: list[Sink | None] = []
    for logger in loggers:
        if isinstance(logger, BuiltinSink):
            sinks.append(logger)
        elif known := [cls.__name__ for cls in type(logger).__mro__ if cls.__name__ in _FACTORIES]:
            try:
                sinks.append(_FACTORIES[known[0]](logger))
            except (UnservedTracker, ImportError) as reason:
                warnings.warn(
                    f"internal-metrics: {type(logger).__name__} gets none of the metrics: {str(reason).rstrip('.')}. "
                    "They are in the run file.",
                    stacklevel=2,
                )
    return [sink for sink in sinks if sink is not None]


def _unserved(callback: Any) -> None:
    raise UnservedTracker("there is no sink for this tracker. Pass one of your own, as sinks=[...]")


for _name in ("Aim", "AzureML", "ClearML", "Comet", "DVCLive", "Neptune"):
    register_tracker(f"{_name}Callback")(_unserved)
