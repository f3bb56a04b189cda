"""What the adapters share for frameworks that have no callbacks, and no room for our state in their checkpoints."""

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..sinks.base import BuiltinSink
from .base import CallbackBase, guarded

STATE_FILE = "internal_metrics.json"


def rank() -> int:
    """This process's rank, or 0 if it is alone."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def on_this_rank(sink: BuiltinSink) -> BuiltinSink:
    """Let a sink write here even if this is not rank 0: pipelines log from their last stage."""
    sink.on_any_rank = True  # type: ignore[attr-defined]
    return sink


class Attachment(CallbackBase):
    """Wraps methods of a framework's objects, and keeps our state in a file inside each checkpoint's folder.

    The checkpoint's own content is untouched, so it loads with or without us, however it was saved.
    """

    def close(self, *, error: bool = False) -> None:
        """Finish writing, and leave the framework's objects as they were.

        Args:
            error: Whether the run ends with an exception.
        """
        with contextlib.closing(self._patches):
            self._finish(error)

    @guarded
    def _finish(self, error: bool) -> None:
        self._stop(error=error)

    def _mark(self, owner: Any) -> None:
        """Until `close()`, show on a framework's object that we are attached to it."""
        self._patches.on_close(functools.partial(vars(owner).pop, "_internal_metrics", None))
        owner._internal_metrics = self

    @guarded
    def _end_step(self) -> None:
        if self._in_step and self.monitor is not None:
            self.monitor.end_step()
            self._deliver()

    @guarded
    def _save_state(self, checkpoint: str | os.PathLike[str]) -> None:
        """All ranks call this together."""
        if self.monitor is None:
            return
        try:
            state = self.monitor.state_dict()
            if "://" in str(checkpoint):
                self._say("checkpoints are not local, so a resumed run will lack the count of tokens", "remote")
            elif rank() == 0:
                Path(checkpoint).mkdir(parents=True, exist_ok=True)
                unfinished = Path(checkpoint, f"{STATE_FILE}.partial")
                unfinished.write_text(json.dumps(state), encoding="utf-8")
                unfinished.replace(Path(checkpoint, STATE_FILE))
        finally:
            if dist.is_available() and dist.is_initialized():
                dist.barrier()  # so that all ranks find the file, or none
        self._log_checkpoint(checkpoint)
        self._restart_clock()

    def _load_state(self, checkpoint: str | os.PathLike[str]) -> dict[str, Any] | None:
        """Each rank reads for itself, since a framework may load on some ranks only."""
        path = Path(checkpoint, STATE_FILE)
        try:
            state = json.loads(path.read_text(encoding="utf-8"))
            if not isinstance(state, dict) or not isinstance(state.get("step"), int):
                raise ValueError("it has no step")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            self._say(f"{path} cannot be read ({error}), so the metrics resume without their state", "state")
            return None
        return state
