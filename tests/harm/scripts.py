"""Scripts that know nothing of us, for `internal-metrics run`. Each runs in a fork, in a folder of its name."""

import copy
import datetime
import gc
import io
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn

from ..toys import HAS_TORCHSCRIPT, Nano, tokens


def new(width=16):
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 4))
    return model, torch.optim.SGD(model.parameters(), 0.001)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()


def ships_a_copy():
    model, optimizer = new()
    train(model, optimizer, 12)
    torch.save(best := copy.deepcopy(model), file := io.BytesIO())
    assert b"internal_metrics" not in file.getvalue()
    if HAS_TORCHSCRIPT:
        torch.jit.script(best.eval())


def traces_first():
    model, optimizer = new()
    if HAS_TORCHSCRIPT:
        torch.jit.trace(model.eval(), torch.randn(4, 8))
    torch.fx.symbolic_trace(model.train())
    torch.export.export(model, (torch.randn(4, 8),))
    train(model, optimizer, 12)
    torch.export.export(model, (torch.randn(4, 8),), strict=True)


def evaluates_on_another_thread():
    (model, optimizer), inside, go_on = new(), threading.Event(), threading.Event()
    train(model, optimizer, 4)
    other = nn.Identity()
    other.register_forward_hook(lambda *_: (inside.set(), go_on.wait(30))[0])
    thread = threading.Thread(target=torch.no_grad()(other), args=(torch.ones(1),))
    thread.start(), inside.wait(30)
    train(model, optimizer, 8)
    go_on.set(), thread.join()


def has_warnings_as_errors():
    model = Nano(layers=1)
    optimizer = torch.optim.AdamW(model.parameters())
    warnings.simplefilter("error")
    for _ in range(12):
        model.forward(tokens()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def is_interrupted():
    model, optimizer = new()
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    train(model, optimizer, 2)
    for _ in range(80):
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, random.uniform(0.002, 0.012))
            train(model, optimizer, 500)
        except KeyboardInterrupt:
            torch.set_grad_enabled(True)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    train(model, optimizer, 2)
    optimizer.param_groups[0]["lr"] = 0.5**20
    train(model, optimizer, 12)


def fits_a_probe_on_one_rank():
    def main(rank):
        store, timeout = f"file://{os.path.abspath('store')}", datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
        model, optimizer = new()
        model = nn.parallel.DistributedDataParallel(model)
        train(model, optimizer, 6)
        if rank == 0:
            train(*new(64), 3)
        dist.barrier()
        train(model, optimizer, 6)
        dist.destroy_process_group()

    assert in_forks(main, range(2)) == [0, 0]


def in_forks(function, arguments):
    processes = [multiprocessing.get_context("fork").Process(target=function, args=(each,)) for each in arguments]
    [process.start() for process in processes], [process.join() for process in processes]
    return [process.exitcode for process in processes]


def in_its_folder(name):
    Path(name).mkdir()
    os.chdir(name)
    globals()[name]()


if __name__ == "__main__":
    __import__("internal_metrics.integrations.autoattach.steps")
    gc.freeze()
    for name in sys.argv[1:]:
        print(name, in_forks(in_its_folder, [name]), flush=True)
