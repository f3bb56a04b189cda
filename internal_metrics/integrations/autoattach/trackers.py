"""The TensorBoard writer and the W&B run that a plain loop has open."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ...record import Sink


class Trackers:
    """A script may open them at any time, so this is asked as each step begins."""

    def __init__(self) -> None:
        self._writers: list[weakref.ref[Any]] = []  # those built since a model last took one
        self._used: weakref.ref[Any] | None = None

    def add_writer(self, writer: Any, *_: Any, **__: Any) -> None:
        """A `SummaryWriter` has been built."""
        self._writers = [*(known for known in self._writers if known() is not None), weakref.ref(writer)]

    def new_sinks(self, served: set[str]) -> Iterator[Sink]:
        """A sink for each kind of tracker that is open, and not yet among a model's `served`, to which it is added."""
        if (
            "tensorboard" not in served
            and (self._writers or self._used)
            and (writer := self._open_writer()) is not None
        ):
            from ...sinks.tensorboard import beside

            served.add("tensorboard")
            yield beside(writer)
        if "wandb" not in served and (run := getattr(sys.modules.get("wandb"), "run", None)) is not None:
            from ...sinks.wandb import WandbSink

            served.add("wandb")
            yield WandbSink(run)

    def _open_writer(self) -> Any:
        """Of a writer for training and one for validation, scripts build the first one first."""
        for reference in [*self._writers, *filter(None, [self._used])]:
            if getattr(writer := reference(), "file_writer", None) is not None:
                self._writers, self._used = [], reference
                return writer
        return None


TRACKERS = Trackers()
