"""Which sink logs to the same place as a trainer's own logger."""

from collections.abc import Callable, Iterable
from typing import Any

from ..record import Sink
from .base import BuiltinSink

SinkFactory = Callable[[Any], Sink]
_FACTORIES: dict[str, SinkFactory] = {}


def register_tracker(class_name: str) -> Callable[[SinkFactory], SinkFactory]:
    """Decorate a function that builds a sink from a trainer's logger. The class is named, so it is never imported."""

    def register(factory: SinkFactory) -> SinkFactory:
        _FACTORIES[class_name] = factory
        return factory

    return register


def sinks_for(loggers: Iterable[Any]) -> list[Sink]:
    """A sink for each known tracker among a transformers Trainer's callbacks, or Lightning's loggers."""
    sinks: list[Sink] = []
    for logger in loggers:
        if isinstance(logger, BuiltinSink):
            sinks.append(logger)
        elif known := [cls.__name__ for cls in type(logger).__mro__ if cls.__name__ in _FACTORIES]:
            sinks.append(_FACTORIES[known[0]](logger))
    return sinks
