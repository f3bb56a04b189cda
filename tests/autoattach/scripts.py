"""Plain scripts that do more than train one model once. Each runs in a fork, in a folder of its own."""

import concurrent.futures
import math
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import torch
from torch import nn

FORK = multiprocessing.get_context("fork")


def new(kind=torch.optim.AdamW, rate=3e-3, width=64):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 8))
    return model, kind(model.parameters(), rate)


def train(model, optimizer, steps, shift=0):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x := torch.randn(32, 8)) - x.sign()[:, :1] - shift).square().mean().backward()
        optimizer.step()


def in_a_child(function, *args):
    child = FORK.Process(target=function, args=args)
    child.start()
    child.join()


def beside(other):
    model, optimizer = new()
    train(model, optimizer, 10)
    other = other(model)
    own = set(other.parameters()) - set(model.parameters())
    train(other, torch.optim.SGD(list(own), 0.1), 30)
    train(model, optimizer, 14)
    model[2].weight.data[0, 0] = math.nan
    train(model, optimizer, 16)


def probe():
    beside(lambda model: nn.Linear(8, 2))


def probe_around_the_model():
    class Probe(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.head = model, nn.Linear(8, 2)

        def forward(self, x):
            with torch.no_grad():
                x = self.model(x)
            return self.head(x)

    beside(Probe)


def large_interlude():
    beside(lambda model: new(width=32)[0])


def trial(rate):
    if rate is None:
        train(*new(), 3)
        raise KeyError("no such shard")
    train(*new(torch.optim.SGD, rate), 25)


def forked_trials():
    trial(0.01)
    for rate in (0.1, 1e6, None):
        in_a_child(trial, rate)


def pool():
    trial(0.01)
    with FORK.Pool(1) as workers:
        for rate in (0.1, 1e6, None):
            workers.apply_async(trial, (rate,)).wait()


def executor():
    trial(0.01)
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as workers:
        for rate in (0.1, 1e6, None):
            workers.submit(trial, rate).exception()


def attempt(kind, loads, shift):
    model, optimizer = new(kind, 0.02)
    if loads:
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        if loads == "all":
            optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, 75, shift)
    torch.save({"features": torch.ones(64, 8)}, "features.pt")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.tmp")
    os.replace("last.tmp", "last.pt")


def resumed_adam():
    in_a_child(attempt, torch.optim.AdamW, None, 0)
    in_a_child(attempt, torch.optim.AdamW, "all", 3)


def resumed_sgd():
    in_a_child(attempt, torch.optim.SGD, None, 0)
    in_a_child(attempt, torch.optim.SGD, "all", 3)


def started_afresh():
    in_a_child(attempt, torch.optim.AdamW, None, 0)
    in_a_child(attempt, torch.optim.AdamW, None, 3)
    in_a_child(attempt, torch.optim.AdamW, "weights", 0)


def overwritten():
    model, optimizer = new()
    for part in range(3):
        if part == 2:
            model[2].weight.data[0, 0] = math.nan
        train(model, optimizer, 10)
        torch.save(model.state_dict(), "last.pt")


def two_phases():
    model, _ = new()
    for trained in (model[2], model):
        model.requires_grad_(False), trained.requires_grad_(True)
        train(model, torch.optim.AdamW(trained.parameters(), 1e-3), 20)


def folds():
    for fold in range(3):
        model, optimizer = new()
        train(model, optimizer, 10)
        model[2].weight.data[0, 0] = math.nan if fold == 2 else 0
        train(model, optimizer, 10)
        model(torch.randn(4, 8))  # validation without no_grad()


def smoke_test():
    model, _ = new()
    model(torch.randn(4, 8)).sum().backward()
    train(*new(), 20)


def new_optimizer_after_a_forward():
    model, optimizer = new()
    train(model, optimizer, 20)
    model(torch.randn(4, 8))
    train(model, torch.optim.SGD(model.parameters(), 0.01), 20)


def inner_loops():
    model, optimizer = new()
    for _ in range(20):
        optimizer.zero_grad()
        loss = model(torch.randn(32, 8)).square().mean()
        train(*new(), 2)
        loss.backward()
        optimizer.step()


def with_fabric(loads):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    state = dict(zip(("model", "optimizer"), fabric.setup(*new(torch.optim.SGD)), strict=True))
    if loads:
        fabric.load("last.ckpt", state)
    train(*state.values(), 20)
    fabric.save("last.ckpt", state)


def resumed_fabric():
    in_a_child(with_fabric, False)
    in_a_child(with_fabric, True)


def after_a_trainer():
    from transformers import TrainerCallback

    from tests.released import programs

    trainer = programs.trainer("trainer", TrainerCallback(), 2)
    trainer.train()
    train(*new(), 12)


def trackers():
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    run, (model, optimizer) = wandb.init(mode="offline", dir="."), new()
    train(model, optimizer, 2)
    with SummaryWriter("board") as writer:
        for step in range(3, 26):
            train(model, optimizer, 1)
            writer.add_scalar("own", step, step), run.log({"own": step}, step=step)
    run.finish()


def _in_its_folder(name):
    Path(name).mkdir()
    os.chdir(name)
    try:
        globals()[name]()
    except Exception:
        Path("error").write_text(traceback.format_exc())


if __name__ == "__main__":
    torch.set_num_threads(1)
    import torch._dynamo  # an optimizer would, in each fork

    for name in sys.argv[1:]:
        in_a_child(_in_its_folder, name)
