"""What one rank says of itself: how far it has come, where it waits, or how it ended.

While a run lasts, each rank keeps its status in a small file of a folder beside the run file. Rank 0's last status is
also the run file's `end` line.
"""

import contextlib
import hashlib
import os
import socket
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, ValidationError

HEARTBEAT_SECONDS = 30.0
"""Rank 0 writes its status at least this often, and so does a rank that waits."""
_MOST_BYTES = 1 << 20
_CLOCK_STEP_SECONDS = 60  # a process's start time moves when the system's clock is set

Phase = Literal[
    "between steps",
    "data loading",
    "forward",
    "backward",
    "optimizer step",
    "step",
    "evaluation",
    "saving",
    "compilation",
]


class Process(BaseModel):
    """Enough to tell, on the same machine, whether a process is still there."""

    machine: str
    """A digest, since run files get shared."""
    pid: int
    started: float

    @classmethod
    def current(cls) -> "Process":
        return cls(machine=_machine(), pid=os.getpid(), started=psutil.Process().create_time())

    def is_alive(self) -> bool | None:
        """None on another machine, or in another container."""
        if self.machine != _machine():
            return None
        try:
            process = psutil.Process(self.pid)
            is_same = abs(process.create_time() - self.started) < _CLOCK_STEP_SECONDS
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except (psutil.AccessDenied, ValueError, OverflowError):
            return None


class Place(BaseModel):
    """Where the training thread is, or was when it raised."""

    in_step: bool
    phase: Phase
    module: str | None = None
    """The innermost module of the model whose forward pass is running."""
    collective: str | None = None
    line: str | None = None
    """The innermost line outside torch and the standard library, as in "train.py:31"."""


class Memory(BaseModel):
    """In bytes, when memory ran out."""

    device: str
    used: int
    weights: int
    gradients: int
    optimizer: int
    reserved: int | None = None


class Failure(BaseModel):
    """An exception. Its text may quote training data."""

    type: str
    text: str = ""
    peer: Literal["lost", "timeout"] | None = None
    """Set if it only says that another rank has gone, or did not come."""
    batch: list[int] | None = None
    usual_batch: list[int] | None = None
    largest_batch: list[int] | None = None
    """The shapes of the model's input: this one, the median of the latest, and the largest before it."""
    memory: Memory | None = None


class Status(BaseModel):
    """A rank that is "running" may have a `failure` too: an exception that the script has yet to get past."""

    state: Literal["running", "finished", "interrupted", "crashed"] = "running"
    rank: int = 0
    step: int = 0
    """The steps that are done."""
    time: float = 0.0
    process: Process | None = None
    place: Place | None = None
    failure: Failure | None = None
    waited: float | None = None
    """Seconds since the last step ended, once that is unusually long."""
    usual: float | None = None
    """Seconds that a step takes."""
    is_overdue: bool = False
    """Whether the rank has shown no sign of work for far longer than ever before."""
    host_memory: int | None = None
    host_room: int | None = None
    """The bytes that the process has, and that it could still get."""
    stacks: dict[str, list[str]] = {}
    """By thread, with the innermost frame last."""
    flight_recorder: str | None = None
    """Where torch would dump this rank's collectives."""


def status_file(folder: Path, attempt: str, rank: int) -> Path:
    """`folder` is the run file's."""
    return folder / f"status-{attempt}" / f"rank-{rank}.json"


def read_statuses(folder: Path, attempt: str) -> dict[int, Status]:
    """By rank. A file that is damaged, or is being written, is passed over."""
    found = {}
    for path in status_file(folder, attempt, 0).parent.glob("rank-*.json"):
        with contextlib.suppress(OSError, ValidationError), path.open("rb") as file:
            status = Status.model_validate_json(file.read(_MOST_BYTES))
            found[status.rank] = status
    return found


def exit_file(folder: Path, attempt: str, rank: int) -> Path:
    """Its one byte is the exit status of a process that ended by `raise SystemExit`."""
    return status_file(folder, attempt, rank).with_suffix(".exit")


def read_exits(folder: Path, attempt: str, step: int) -> dict[int, Status]:
    """By rank, the statuses that follow from exit statuses other than 0."""
    found = {}
    for path in exit_file(folder, attempt, 0).parent.glob("rank-*.exit"):
        with contextlib.suppress(OSError, ValueError):
            if code := int.from_bytes(path.read_bytes()[:1], "big"):
                rank, failure = (
                    int(path.stem.removeprefix("rank-")),
                    Failure(type="SystemExit", text=f"exit status {code}"),
                )
                state: Literal["interrupted", "crashed"] = "interrupted" if is_by_signal(code) else "crashed"
                found[rank] = Status(state=state, rank=rank, step=step, failure=failure, time=path.stat().st_mtime)
    return found


def is_by_signal(exit_status: int) -> bool:
    """Scripts exit with 128 plus a signal's number, as shells do."""
    return 128 < exit_status < 160


def _machine() -> str:
    namespace = 0
    with contextlib.suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:12]
