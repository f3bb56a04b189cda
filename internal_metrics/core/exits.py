"""How the process ends once its last run has finished, as when the final `torch.save` fails."""

import atexit
import ctypes
import dis
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ..compat.patches import Patch
from ..compat.patching import Patches
from ..guard import Guard
from ..runfile.status import Status, exit_file
from .crash import status_of
from .status_file import StatusFile


class Finished(NamedTuple):
    """A run whose monitor has closed without an exception."""

    folder: Path
    attempt: str
    status: Status


class Exits:
    """It holds no model. Python tells exit handlers of an uncaught exception, but not of a `SystemExit`."""

    def __init__(self) -> None:
        self.process_is_the_runs = False
        """As under `internal-metrics run`. Otherwise what follows a closed monitor is none of its business."""
        self._script: FrameType | None = None
        self._last: Finished | None = None
        self._after: Status | None = None
        self._has_called_exit = False

    def run_begins(self) -> None:
        """From now on, the end of the process is not the earlier run's."""
        self._script = _script_frame(threading.main_thread())
        self._last, self._after, self._has_called_exit = None, None, False

    def run_has_finished(self, run: Finished, *, may_be_ending: bool) -> None:
        """`may_be_ending`: an exception is under way that loops often catch."""
        if may_be_ending or self.process_is_the_runs or not threading.main_thread().is_alive():
            self._last = run

    def watch(self, patches: Patches, note: Callable[[BaseException], None] | None = None) -> None:
        """See the calls of `sys.exit`. Hydra and torch's `spawn` catch an exception, and exit."""
        thread = threading.get_ident()

        def exit_(original: Callable[..., Any], /, *args: Any) -> Any:
            try:
                return original(*args)
            except SystemExit as error:
                if threading.get_ident() == thread:
                    self._has_called_exit = True
                    with Guard():
                        (note or self._note)(error)
                raise

        patches.replace(Patch.EXIT, exit_)

    def _note(self, error: BaseException) -> None:
        if self._last is not None:
            self._after = status_of(error, self._last.status.step)

    def _at_exit(self) -> None:
        last, script, self._script = self._last, self._script, None
        if last is None or last.status.process is None or last.status.process.pid != os.getpid():
            return
        with Guard():
            if (error := uncaught()) is not None:
                self._note(error)
            if (after := self._after) is not None:
                signed = {"rank": last.status.rank, "process": last.status.process, "time": time.time()}
                StatusFile(last.folder, last.attempt, last.status.rank).write(after.model_copy(update=signed))
            elif script is not None and not self._has_called_exit and not _has_returned(script):
                _keep_exit_status(exit_file(last.folder, last.attempt, last.status.rank))


def uncaught() -> BaseException | None:
    """The exception that is ending the script."""
    return None if hasattr(sys, "ps1") or "ipykernel" in sys.modules else getattr(sys, "last_value", None)


def _script_frame(thread: threading.Thread) -> FrameType | None:
    """Its variables are the script's globals, so holding it keeps nothing alive."""
    found = None
    for frame, _ in traceback.walk_stack(
        sys._getframe(1) if thread is threading.current_thread() else sys._current_frames().get(thread.ident or 0)
    ):
        if frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>":
            found = frame
    return found


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _keep_exit_status(path: Path) -> None:
    """Only the C library learns it, after Python has shut down. glibc will call `fputc(status, file)`."""
    libc = ctypes.CDLL(None)
    on_exit, libc.fopen.restype = libc.on_exit, ctypes.c_void_p
    path.parent.mkdir(exist_ok=True)
    if file := libc.fopen(os.fsencode(path), b"w"):
        on_exit(libc.fputc, ctypes.c_void_p(file))


EXITS = Exits()
atexit.register(EXITS._at_exit)  # before any monitor's handler, so it runs after them all
