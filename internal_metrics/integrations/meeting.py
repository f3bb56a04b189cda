"""Find out, without a collective, whether every rank has come to the same point."""

import time

import torch.distributed as dist

from ..compat.process_groups import default_store

WAIT_SECONDS = 3.0


def all_ranks_meet(name: str) -> bool:
    """Wait a moment for the other ranks to call this with the same name. All that do get the same answer."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return True
    store, key = default_store(), f"internal-metrics/{name}"
    deadline = time.monotonic() + WAIT_SECONDS
    store.add(f"{key}/{dist.get_rank()}", 1)
    everyone = [f"{key}/{rank}" for rank in range(dist.get_world_size())]
    while not (met := store.check(everyone)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return store.compare_set(f"{key}/answer", "", str(met)) == b"True"  # the first answer stands
