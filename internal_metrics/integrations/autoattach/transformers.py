"""Add our callback to a `transformers.Trainer`, or to any trainer that uses its `CallbackHandler`."""

import functools
from typing import Any

from ...hooks.discovery.wrappers import class_names
from ..transformers import InternalMetricsCallback
from .callbacks import Added, script_monitors, without_added

_PROGRESS_BARS = {"PrinterCallback", "ProgressCallback", "NotebookProgressCallback"}


class AddedCallback(Added, InternalMetricsCallback):
    """The Trainer's callback, as `internal-metrics run` adds it."""

    _handler: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Attach, unless an earlier callback has just built a monitor."""
        handler, self._handler = self._handler, None
        self._start_among(handler, functools.partial(super().on_train_begin, args, state, control, **kwargs))


def attach(handler: Any) -> None:
    """Called as training begins. The callback goes where a user's would: behind the trackers, which must have
    started, and ahead of the progress bar, which takes entries out of the logs.
    """
    earlier = [callback for callback in handler.callbacks if isinstance(callback, AddedCallback)]
    handler.callbacks = without_added(handler.callbacks)
    if not script_monitors(handler.callbacks):
        callback = earlier[0] if earlier else AddedCallback()
        callback._handler = handler
        bars = (n for n, other in enumerate(handler.callbacks) if _PROGRESS_BARS.intersection(class_names(other)))
        handler.callbacks.insert(next(bars, len(handler.callbacks)), callback)
