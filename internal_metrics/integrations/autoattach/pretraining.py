"""Attach to torchtitan and Megatron-Core, as a script would with their adapters' `attach`."""

import multiprocessing.util
import weakref
from typing import Any

from ..megatron import MegatronAttachment
from ..torchtitan import TorchtitanAttachment
from .callbacks import Ours
from .process import PROCESS


class _Torchtitan(Ours, TorchtitanAttachment):
    def _start_run(self) -> None:
        with PROCESS.contained("attaching to torchtitan", then=self.close):
            super()._start_run()


class _Megatron(Ours, MegatronAttachment):
    pass


def attach_torchtitan(trainer: Any) -> TorchtitanAttachment | None:
    """Called before `train`. None if the script monitors itself."""
    if PROCESS.script_has_monitor or "_internal_metrics" in vars(trainer):
        return None
    attachment = _Torchtitan(trainer, PROCESS.settings.config)
    _close_if_displaced(attachment)
    return attachment


def attach_megatron(chunks: Any, optimizer: Any) -> None:
    """Called with each new optimizer, which is before a checkpoint is loaded. The latest one is followed."""
    if not PROCESS.script_has_monitor:
        PROCESS.displace()
        _close_if_displaced(_Megatron(list(chunks), optimizer, None, None, PROCESS.settings.config))


def _close_if_displaced(attachment: TorchtitanAttachment | MegatronAttachment) -> None:
    close = weakref.WeakMethod(attachment.close)

    def close_if_alive() -> None:
        if (method := close()) is not None:
            method()

    PROCESS.on_displaced = close_if_alive
    multiprocessing.util.Finalize(None, close_if_alive, exitpriority=0)  # a forked rank runs no `atexit` handler
