"""This rank's status file, beside the run file."""

import contextlib
import math
import os
import time
from pathlib import Path

from ..runfile.status import Status, read_statuses, status_file

_REMAKE_AFTER = 1.0  # seconds. Whoever is removing the folder would fail if a new file appeared in it


class StatusFile:
    """It is written in place, with no file made or renamed beside it. A write that fails is left out."""

    def __init__(self, folder: Path, attempt: str, rank: int) -> None:
        self._folder, self._attempt, self._rank = folder, attempt, rank
        self._path = status_file(folder, attempt, rank)
        self._length, self._missing_since = 0, -math.inf

    def write(self, status: Status) -> bool:
        """False if it is to be tried again."""
        content = status.model_dump_json(exclude_none=True).encode().ljust(self._length)
        self._length = len(content)
        may_make = time.monotonic() - self._missing_since > _REMAKE_AFTER or status.state != "running"
        try:
            if may_make:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(self._path, os.O_WRONLY | (os.O_CREAT if may_make else 0), 0o666), "wb") as file:
                file.write(content)
                file.truncate()  # an earlier writer may have left a longer status
        except OSError as error:
            self._missing_since = (
                time.monotonic() if may_make or self._missing_since == math.inf else self._missing_since
            )
            return not isinstance(error, FileNotFoundError)
        self._missing_since = math.inf
        return True

    def clear_up(self, status: Status, ranks: int) -> None:
        """Leave only what the run file does not say.

        A rank that has finished keeps its file while rank 0 is still there, which may be waiting for it in vain.
        """
        if ranks > 1 and status.state != "finished":
            return
        if self._rank and status_file(self._folder, self._attempt, 0).exists():
            return
        with contextlib.suppress(OSError):
            self._path.unlink(missing_ok=True)
            others = read_statuses(self._folder, self._attempt) if ranks > 1 and not self._rank else {}
            for rank, other in others.items():
                if not other.place and other.step <= status.step:
                    status_file(self._folder, self._attempt, rank).unlink(missing_ok=True)
            self._path.parent.rmdir()
