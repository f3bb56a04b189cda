"""Add our callback to a `transformers.Trainer`, or to any trainer that uses its `CallbackHandler`."""

import functools
from typing import Any

from ..integrations.transformers import InternalMetricsCallback
from .callbacks import Added, script_monitors, without_added


class AddedCallback(Added, InternalMetricsCallback):
    """The Trainer's callback, as `internal-metrics run` adds it."""

    _handler: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Attach, unless an earlier callback has just built a monitor."""
        handler, self._handler = self._handler, None
        self._start_among(handler, functools.partial(super().on_train_begin, args, state, control, **kwargs))


def attach(handler: Any) -> None:
    """Called as training begins. The callback comes last, behind those that set up the trackers."""
    earlier = [callback for callback in handler.callbacks if isinstance(callback, AddedCallback)]
    handler.callbacks = without_added(handler.callbacks)
    if not script_monitors(handler.callbacks):
        callback = earlier[0] if earlier else AddedCallback()
        callback._handler = handler
        handler.callbacks.append(callback)
