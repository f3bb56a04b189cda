"""How much memory the process has on the host and on its device, and how much more it could get."""

import contextlib
import functools
import gc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

_CGROUPS = (("", "memory.max"), ("memory", "memory.limit_in_bytes"))  # versions 2 and 1


class DeviceMemory(NamedTuple):
    """In bytes, as torch's allocator counts them. `peak` is since the process began, or since somebody reset it."""

    allocated: int
    reserved: int
    peak: int
    capacity: int


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pause Python's garbage collector."""
    collects = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collects:
            gc.enable()


def device_memory(device: torch.device) -> DeviceMemory | None:
    """None for a device without such counts. This neither waits for the device nor resets a peak."""
    backend: Any = getattr(torch, device.type, None)
    if not hasattr(backend, "memory_stats_as_nested_dict") or not (
        stats := backend.memory_stats_as_nested_dict(device)
    ):
        return None
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    capacity = backend.get_device_properties(device).total_memory
    return DeviceMemory(allocated["current"], reserved["current"], allocated["peak"], capacity)


def host_memory() -> tuple[int, int]:
    """The resident size, and the part of it that no file backs. A mapped dataset's pages are given back on demand."""
    info = _process(os.getpid()).memory_info()
    return info.rss, info.rss - getattr(info, "shared", 0)


def host_room() -> int:
    """The least that the machine, a container and the process's own limits leave. A machine's ranks share theirs."""
    process, rooms = _process(os.getpid()), [psutil.virtual_memory().available]
    for limit in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no limit
            stats = dict(line.split() for line in limit.with_name("memory.stat").read_text().splitlines())
            rooms.append(int(limit.read_text()) - int(stats.get("anon") or stats["total_rss"]))
    rooms = [min(rooms) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)]
    if hasattr(process, "rlimit"):
        info = process.memory_info()
        limits = ((process.rlimit(psutil.RLIMIT_AS)[0], info.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], info.data))
        rooms += [limit - used for limit, used in limits if limit != psutil.RLIM_INFINITY]
    return max(0, min(rooms))


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> Any:
    return psutil.Process(pid)


@functools.cache
def _cgroup_limits() -> list[Path]:
    """Of this process's group and those above it. Slurm sets the limit on the job's, and Docker on the root."""
    found: list[Path] = []
    with contextlib.suppress(OSError):
        groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        for controller, name in _CGROUPS:
            own = Path(groups.get(controller, "/").lstrip("/"))
            found += filter(Path.is_file, (Path("/sys/fs/cgroup", controller, up, name) for up in (own, *own.parents)))
    return found
