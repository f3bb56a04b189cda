"""Run cases in this process, or on two gloo ranks over loopback."""

import datetime
import os
import pickle
import socket
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from . import healthy, planted  # noqa: F401 (they register the cases)
from .cases import CASES
from .trial import Outcome, run_trial

Job = tuple[str, int]
"""A case's name, and a seed."""


def run_all(jobs: list[Job]) -> dict[Job, Outcome]:
    on_ranks = [job for job in jobs if CASES[job[0]].ranks > 1]
    outcomes = _run_on_ranks(on_ranks) if on_ranks else {}
    return outcomes | {job: _run(job) for job in jobs if job not in outcomes}


def _run(job: Job) -> Outcome:
    name, seed = job
    outcome = run_trial(CASES[name].program, seed, CASES[name].flags)
    if not dist.is_initialized() or dist.get_rank() == 0 or outcome.error:
        alerts = ", ".join(f"{alert['kind']} at {alert['step']}" for alert in outcome.alerts)
        print(f"{name}, seed {seed}: {outcome.error or alerts or 'no alert'}", file=sys.stderr, flush=True)
    return outcome


def _run_on_ranks(jobs: list[Job]) -> dict[Job, Outcome]:
    """Forked ranks need not import everything again. They start before this process has trained anything."""
    with tempfile.TemporaryDirectory() as folder:
        method = "fork" if sys.platform == "linux" else "spawn"
        torch.multiprocessing.start_processes(_rank, (jobs, Path(folder)), nprocs=2, start_method=method)
        return pickle.loads(Path(folder, "outcomes").read_bytes())


def _rank(rank: int, jobs: list[Job], folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    torch.set_num_threads(1)
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    outcomes = {job: _run(job) for job in jobs}
    if rank == 0:
        (folder / "outcomes").write_bytes(pickle.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()
