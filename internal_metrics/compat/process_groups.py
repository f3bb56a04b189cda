"""What `torch.distributed` keeps of its default process group."""

import datetime
import os
import re
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from ..guard import Guard
from .private import lookup

_BACKEND = re.compile(r"gloo|nccl|xccl|monitoredBarrier|pair closure", re.IGNORECASE)
_TIMEOUT = re.compile(r"timed out|time ?out|failed to pass monitoredBarrier", re.IGNORECASE)
_LOST = re.compile(
    r"by peer|connection (closed|reset)|broken pipe|remote process exited|RemoteError|aborted", re.IGNORECASE
)


def default_store() -> Any:
    """The store through which the ranks met."""
    return lookup("torch.distributed.distributed_c10d:_get_default_store")()


def default_timeout() -> datetime.timedelta:
    """How long the training's own collectives wait for a rank."""
    group: Any = dist.group.WORLD
    options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
    return min((each._timeout for each in options if each is not None), default=datetime.timedelta(minutes=10))


def flight_recorder_file(rank: int) -> str:
    """Where torch's flight recorder dumps a rank's collectives on a timeout."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    prefix = os.environ.get("TORCH_FR_DUMP_TEMP_FILE") or os.environ.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    return os.path.abspath(f"{prefix or Path(cache, 'torch', 'comm_lib_trace_rank_')}{rank}")


def blames_a_peer(error: BaseException) -> Literal["lost", "timeout"] | None:
    """Whether a collective failed only because another rank had gone, or did not come. Backends say so in words."""
    text = str(error)
    if not isinstance(error, RuntimeError) or not (type(error).__name__.startswith("Dist") or _BACKEND.search(text)):
        return None
    return "timeout" if _TIMEOUT.search(text) else "lost" if _LOST.search(text) else None


def joining_group(ddp: Any) -> Any:
    """The process group of a `DistributedDataParallel` that has run under `join()`, or None."""
    return ddp.process_group if getattr(getattr(ddp, "_join_config", None), "enable", False) else None


def collectives_so_far(group: Any = None) -> int:
    """By default on the world. Ranks at one point of a program have one count. 0 if the backend keeps none."""
    with Guard():
        return (group or dist.group.WORLD)._get_sequence_number_for_group()  # type: ignore[union-attr]
    return 0
