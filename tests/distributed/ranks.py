"""Real ranks over gloo on loopback. Starting them is slow, so one launch runs many scenarios."""

import contextlib
import datetime
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch.distributed as dist

from internal_metrics.core import ranks as waits


def launch(module, scenarios, world, folder):
    """Run `module.<scenario>(folder)` on every rank. Gives a function from a scenario to each rank's result."""
    # Hosted here, as torchrun's agent does: a port left free for rank 0 can be taken while the ranks import.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
        "WORLD_SIZE": str(world),
        "LOCAL_WORLD_SIZE": str(world),
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
    }
    shared["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, module, str(folder), *scenarios],
            env=os.environ | shared,
            cwd=Path(__file__).parents[2],
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            process.wait(600)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def results(scenario):
        paths = [folder / f"{scenario}.{rank}" for rank in range(world)]
        found = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
        failures = [value for outcome, value in found if outcome == "failed"]
        assert not failures, "\n".join(failures)
        assert len(found) == world, without_native_frames((folder / "log").read_text())[-8000:]
        if found[0][0] == "skipped":
            pytest.skip(found[0][1])
        return [value for _, value in found]

    return results


def without_native_frames(log):
    """The C++ stacks of the ranks that timed out would bury the error of the one that failed first."""
    return "\n".join(line for line in log.splitlines() if not line.startswith("frame #"))


def run_rank(rank, module, folder, scenarios):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    waits.BRIEF_SECONDS = waits.RECORD_SECONDS = 20  # on a busy machine, ranks that never synchronize drift apart
    for scenario in scenarios:
        name, *options = scenario.split("-")
        try:
            result = "passed", getattr(module, name)(Path(folder) / scenario, *options)
        except pytest.skip.Exception as skip:
            result = "skipped", str(skip)
        except Exception:
            result = "failed", traceback.format_exc()
        Path(folder, f"{scenario}.{dist.get_rank()}").write_bytes(pickle.dumps(result))
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    name, folder, *scenarios = sys.argv[1:]
    gc.disable()
    module = importlib.import_module(name)  # once, since it takes longer than most scenarios
    importlib.import_module("torch._dynamo")
    gc.freeze()
    gc.enable()
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=run_rank, args=(n, module, folder, scenarios)) for n in range(int(os.environ["WORLD_SIZE"]))]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    os._exit(0)
