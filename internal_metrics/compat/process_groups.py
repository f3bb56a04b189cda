"""What `torch.distributed` keeps of its default process group."""

import datetime
from typing import Any

import torch.distributed as dist

from ..guard import Guard
from .private import lookup


def default_store() -> Any:
    """The store through which the ranks met."""
    return lookup("torch.distributed.distributed_c10d:_get_default_store")()


def default_timeout() -> datetime.timedelta:
    """How long the training's own collectives wait for a rank."""
    group: Any = dist.group.WORLD
    options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
    return min((each._timeout for each in options if each is not None), default=datetime.timedelta(minutes=10))


def collectives_so_far() -> int:
    """On the default group. Ranks at the same point of a program have the same count. 0 if the backend keeps none."""
    with Guard():
        return dist.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]
    return 0
