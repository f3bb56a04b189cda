"""Scenarios in which rank 1 raises or skips, in a loop that averages its gradients itself."""

import contextlib
import math
import random
import resource
import warnings
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from internal_metrics import Monitor
from internal_metrics.core import ranks

from ..injection import Injector
from ..support import ListSink
from ..test_injection import Loop, short_run, steps_that_reach
from ..toys import Nano, tokens

STEPS, INTERVAL = 8, 4


def train(folder, how, at="0", on_alert="warn"):
    """Gives rank 0's records, the true gradient norms, the warnings and the final weights."""
    model, rank, sink, norms = Nano(layers=1), dist.get_rank(), ListSink(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def backward(step):
        model(tokens(seed=2 * step + rank)).square().mean().backward()

    def update(step):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad / 2
            dist.all_reduce(parameter.grad)
        norms[step] = torch.cat([p.grad.double().flatten() for p in model.parameters()]).norm().item()
        if how != "unreduced":
            monitor.read_gradients()
        optimizer.step()
        optimizer.zero_grad()

    def take(step, odd):
        if odd and how == "evaluates":
            with monitor.step(), torch.no_grad():
                model(tokens())
        if odd and how == "skips":
            return update(step)
        try:
            with monitor.step(last=odd and how == "samples"):
                if odd and how in ("raises", "retries", "all_skip"):
                    raise torch.OutOfMemoryError("planted")
                backward(step)
                if not (how == "all_skip" and step == int(at)):
                    update(step)
                if odd and how == "afterwards":
                    raise torch.OutOfMemoryError("planted")
        except torch.OutOfMemoryError:
            {
                "raises": lambda: update(step),
                "retries": lambda: take(step, False),
            }.get(how, list)()
        optimizer.zero_grad()
        if odd and how == "saves":
            assert [monitor.state_dict()["tokens"] for _ in range(2)] == [None, None]
        return None

    soon = mock.patch.object(ranks, "BRIEF_SECONDS", 0.2) if how == "saves" else contextlib.nullcontext()
    with soon, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Monitor(model, optimizer=optimizer, interval=INTERVAL, sinks=[sink], on_alert=on_alert) as monitor:
            for step in range(1, STEPS + 1):
                take(step, (rank, step) == (1, int(at)))
                dist.barrier()
    return {
        "records": sink.records,
        "norms": norms,
        "said": [str(warning.message) for warning in caught],
        "coverage": monitor.coverage(),
        "weights": model.lm_head.weight.tolist(),
    }


def grown(folder):
    """Both ranks add a layer between two samples."""
    model = Nano(layers=1)
    with Monitor(model, interval=4, strict=True) as monitor:
        for step in range(1, 5):
            if step == 3:
                model.transformer.h.append(Nano().transformer.h[1])
            with monitor.step():
                model(tokens()).square().mean().backward()
    return monitor.latest(), monitor.state_dict()["tokens"]


def state_after_close(folder):
    model = Nano(layers=1)
    with Monitor(model, gradients=False, strict=True) as monitor:
        for _ in range(3):
            with monitor.step():
                model(tokens())
    return monitor.state_dict()["tokens"]


def alone(folder):
    """Only rank 0 builds a monitor."""
    model, soon = Nano(), mock.patch.multiple(ranks, BRIEF_SECONDS=0.1, RECORD_SECONDS=0.1)
    with soon, warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        monitor = None if dist.get_rank() else stack.enter_context(Monitor(model))
        with monitor.step() if monitor else contextlib.nullcontext():
            dist.all_reduce(total := torch.ones(1))
    return total.item(), [str(warning.message) for warning in caught]


def few_descriptors(folder):
    """With six to spare."""
    model, limits = Nano(layers=1), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 6, limits[1]))
    try:
        with Monitor(model, strict=True) as monitor, monitor.step():
            model(tokens()).sum().backward()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    return monitor.latest()["scalars"]["tokens/step"]


def late(folder):
    """Rank 1 builds its monitor only after rank 0 has gone on, and likewise ends every step after the first."""
    model, rank, stopped = Nano(layers=1), dist.get_rank(), []
    with mock.patch.multiple(ranks, BRIEF_SECONDS=0.05):
        rank and dist.barrier()
        monitor = Monitor(model, interval=1, on_alert="stop")
        rank or dist.barrier()
    with monitor:
        for step in range(1, 4):
            with mock.patch.object(ranks, "RECORD_SECONDS", 0.05 if rank == 0 and step > 1 else 20), monitor.step():
                (model(tokens()).sum() * (math.nan if step == 2 else 1)).backward()
                rank == 1 and step > 1 and dist.barrier()
            if rank == 0 and step > 1:
                dist.barrier()
                with monitor._run.on_all_ranks():
                    monitor.latest()
            model.zero_grad()
            stopped.append(monitor.should_stop)
    return stopped


def several_and_late(folder):
    """Rank 0 has built four monitors of one class, and closed the first, before rank 1 builds any."""
    rank, models = dist.get_rank(), [Nano(layers=1) for _ in range(4)]
    with mock.patch.object(ranks, "BRIEF_SECONDS", 0.02):
        rank and dist.barrier()
        Monitor(models[0], interval=7).close()
        monitors = [Monitor(model) for model in models[1:]]
        rank or dist.barrier()
    for number, (model, monitor) in enumerate(zip(models[1:], monitors, strict=True), 1):
        with monitor, monitor.step():
            model(tokens(number)).sum().backward()
    return [monitor.latest()["scalars"]["tokens/step"] for monitor in monitors]


def dry_run_on_one_rank(folder):
    """Rank 0 takes a step of its own under a monitor that it keeps, before all build the real one."""
    model, kept = Nano(layers=1), None
    if dist.get_rank() == 0:
        with mock.patch.object(ranks, "BRIEF_SECONDS", 0.02), (kept := Monitor(probe := Nano(layers=1))).step():
            probe(tokens(5)).sum().backward()
    with mock.patch.object(ranks, "BRIEF_SECONDS", 0.02):
        dist.get_rank() and dist.barrier()
        monitor = Monitor(model)
        dist.get_rank() or dist.barrier()
    with monitor, monitor.step():
        model(tokens()).sum().backward()
    return monitor.latest()["scalars"]["tokens/step"], kept and kept.latest()


def probe_takes_the_partner(folder):
    """Rank 0's probe has connected to rank 1's real monitor, and rank 0 then builds its own on that same line."""
    model = Nano(layers=1)
    probe = Monitor(Nano(layers=1)) if dist.get_rank() == 0 else None
    with mock.patch.multiple(ranks, RECORD_SECONDS=0.2, BRIEF_SECONDS=0.2 if probe else 20), Monitor(model) as monitor:
        dist.barrier()
        for each in filter(None, (probe, monitor)):
            with each.step():
                model(tokens()).sum().backward()
    dist.barrier()
    return monitor.latest(), probe and probe.latest()


def unequal_states(folder):
    """Only rank 1's state holds an alert that is yet to be acted on."""
    model = Nano(layers=1)
    with Monitor(model, interval=4) as monitor:
        for step in range(2):
            with monitor.step():
                (model(tokens()).sum() * (math.nan if step else 1)).backward()
            model.zero_grad()
        state = monitor.state_dict()
    with Monitor(model, interval=4, on_alert="stop") as monitor:
        monitor.load_state_dict(state if dist.get_rank() else {"step": 2})
        with monitor.step():
            model(tokens()).sum().backward()
    return monitor.should_stop


def injected(folder):
    """Rank 1 fails at each place of the runtime and the reduction, and at a seeded draw of the others."""
    warnings.simplefilter("ignore")
    rank, injector, changed, fired = dist.get_rank(), Injector(), [], 0
    ddp = lambda model: torch.nn.parallel.DistributedDataParallel(model)  # noqa: E731
    loop, bare = Loop(ddp), Loop(ddp)
    found = [steps_that_reach(injector, lambda: Loop(ddp))]
    dist.broadcast_object_list(found, 1)
    (needed,) = found
    chosen = [place for place in needed if place.startswith(("core", "signals"))]
    chosen += random.Random(0).sample(sorted(needed.keys() - chosen), 20)
    patience = ranks.BRIEF_SECONDS, ranks.RECORD_SECONDS
    ranks.BRIEF_SECONDS = ranks.RECORD_SECONDS = 0.2  # a rank whose set-up has failed never comes
    for place in chosen:
        if rank:
            injector.aim_at(place)
        short_run(loop, injector, needed[place], rank)
        for _ in range(needed[place]):
            bare.step(seed=rank)
        changed += [] if loop.has_the_weights_of(bare) else [place]
        fired += injector.fired
    warnings.resetwarnings()
    ranks.BRIEF_SECONDS, ranks.RECORD_SECONDS = patience
    return changed, fired
