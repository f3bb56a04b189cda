"""Under `internal-metrics run`: end a job in each way, in a plain loop or under the Trainer, on one rank or two.

Each rank is a fork, to spare the imports. The fault comes in step 25, on the last rank.
"""

import contextlib
import datetime
import itertools
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import transformers
from torch import nn

from internal_metrics import InternalMetricsCallback

STEP, STEPS = 25, 30
FAULTS = ["none", "pause", "forward", "loader", "sigterm", "sigkill", "ctrl_c", "memory", "blocked"]
OF_TWO = ["uneven", "collective", "joined"]
TIMEOUT = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.fault = nn.Linear(8, 16), nn.Linear(16, 8), lambda hidden: None

    def forward(self, hidden):
        self.fault(hidden)
        return hidden + self.down(self.up(hidden).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers, self.head = nn.Embedding(32, 8), nn.Sequential(Block(), Block()), nn.Linear(8, 32)

    def forward(self, input_ids, labels):
        logits = self.head(self.layers(self.embed(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, fault, model):
        self.fault, self.model = fault, model

    def __iter__(self):
        draws = torch.Generator().manual_seed(int(os.environ.get("RANK", 0)))
        for step in range(1, STEPS + 1):
            fault, ids = self.fault if step == STEP else None, torch.randint(32, (4, 6), generator=draws)
            if fault == "uneven":
                return
            if fault == "loader":
                raise OSError("shard 7 is corrupt")
            if fault == "forward":
                ids[2, 3] = 99
            if fault in ("blocked", "pause"):
                time.sleep(600 if fault == "blocked" else 3)
            if fault == "memory":
                ids = torch.randint(32, (4, 600))
            self.model.layers[1].fault = IN_A_LAYER.get(fault, lambda hidden: None)
            yield {"input_ids": ids, "labels": ids}


def signalled(number):
    def send(hidden):
        time.sleep(1)  # a real step is longer than the watchdog's pause
        os.kill(os.getpid(), number)

    return send


def exceed_a_cap(hidden):
    limit = psutil.Process().memory_info().vms + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    torch.ones(hidden.shape[1] * 2**20)


IN_A_LAYER = {
    "sigterm": signalled(signal.SIGTERM),
    "sigkill": signalled(signal.SIGKILL),
    "ctrl_c": signalled(signal.SIGINT),
    "memory": exceed_a_cap,
    "collective": lambda hidden: dist.recv(torch.zeros(1), 0),
}


def loop(model, batches, world):
    wrapped = nn.parallel.DistributedDataParallel(model) if world > 1 else model
    optimizer = torch.optim.AdamW(model.parameters())
    joins = Path.cwd().name.startswith("loop-joined")
    with wrapped.join() if joins else contextlib.nullcontext():
        for batch in itertools.islice(
            torch.utils.data.DataLoader(batches, None), 15 if joins and not dist.get_rank() else None
        ):
            wrapped(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    if world > 1:
        dist.barrier()


def trainer(model, batches, world):
    class OwnLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(batches, batch_size=None)

    endless = batches.fault == "uneven"  # the Trainer would start another epoch, and so catch up
    arguments = transformers.TrainingArguments(
        ".",
        max_steps=STEP - 1 if endless else STEPS,
        lr_scheduler_type="constant",
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        ddp_backend="gloo" if world > 1 else None,
    )
    OwnLoader(model, arguments, train_dataset=batches, callbacks=[InternalMetricsCallback()]).train()
    if world > 1:
        dist.barrier()


def rank_main(folder, train, fault, rank, world):
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if world > 1:
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
        limit = datetime.timedelta(seconds=TIMEOUT if fault in ("blocked", *OF_TWO) else 120)
        dist.init_process_group("gloo", f"file://{folder}/store", limit, world, rank)
    torch.manual_seed(0)
    model = Model()
    train(model, Batches(fault if rank == world - 1 else "none", model), world)


def summary(folder):
    command = [sys.executable, "-m", "internal_metrics", "summary", str(folder), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stdout or "{}") | {"exit": done.returncode, "stderr": done.stderr}


def job(train, fault, world):
    folder = Path(f"{train.__name__}-{fault}-{world}").absolute()
    folder.mkdir()
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=rank_main, args=(folder, train, fault, rank, world)) for rank in range(world)]
    for process in ranks:
        process.start()
    found = {}
    if fault == "blocked" and world == 1:
        deadline = time.monotonic() + 90
        while found.get("state") != "hung" and time.monotonic() < deadline:
            time.sleep(4)
            found = summary(folder)
    else:
        ranks[0].join(120)
        ranks[-1].join(2 if fault == "blocked" else 120)
    for process in ranks:
        process.kill()
        process.join()
    (folder / "summary.json").write_text(json.dumps(summary(folder) | {"while alive": found.get("state")}))


if __name__ == "__main__":
    torch.set_num_threads(1)
    train, world = {"loop": loop, "trainer": trainer}[sys.argv[1]], int(sys.argv[2])
    import torch._dynamo  # an optimizer would, in each fork

    transformers.Trainer  # noqa: B018
    faults = FAULTS + OF_TWO * (world > 1)
    waiting = [fault for fault in faults if fault in ("blocked", "pause", *OF_TWO)]
    for fault in (fault for fault in faults if fault not in waiting):
        job(train, fault, world)
    jobs = [multiprocessing.get_context("fork").Process(target=job, args=(train, fault, world)) for fault in waiting]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join()
