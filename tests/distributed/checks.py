"""Scenarios for the checks that compare ranks. Each rank has a clock of its own, which collectives bring together."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from internal_metrics import Monitor
from internal_metrics.metrics import clock

from ..alerts.silent import Labelled, Time, nan_in_backward
from ..toys import BareMoe, Nano, tokens


def meet(*_):
    """Wait for the latest rank."""
    now = torch.tensor(Time.now, dtype=torch.float64)
    dist.all_reduce(now, dist.ReduceOp.MAX)
    Time.now = now.item()


def faulty(folder, engine, fault):
    rank, model, alerts = dist.get_rank(), Labelled(summed=True), []
    for block in model.transformer.h:
        block.mlp.register_forward_hook(lambda *_: Time.sleep(0.5 if fault == "device" and rank else 0.1))
        if engine == "fsdp2":
            block.register_forward_pre_hook(meet)
    if fault == "skips" and rank:
        model.transformer.h[0].mlp.register_forward_hook(nan_in_backward)
    if engine == "fsdp2":
        for part in (*model.transformer.h, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(engine,)) if engine in ("tp", "cp") else None
    run = DistributedDataParallel(model) if engine == "ddp" else model
    model.transformer.wte.register_forward_hook(lambda _, args, output: output.register_hook(meet) and None)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", enabled=fault == "skips")
    settings = {"optimizer": optimizer, "scaler": scaler, "mesh": mesh, "on_alert": alerts.append, "strict": True}
    with mock.patch.object(clock, "time", Time), Monitor(run, **settings) as monitor:
        for step in range(1, {"skips": 31, "same": 11, "prompts": 11, "unlabelled": 11}.get(fault, 21)):
            Time.sleep(1.0 if (fault == "loader" and rank) or fault == "loaders" else 0.001)
            ids = tokens(seed=step + 100 * rank * (fault != "same"))
            if fault == "prompts":
                ids[:, :6] = tokens(seed=step)[:, :6]
            with monitor.step():
                scaler.scale(run(ids, ids * 0 - 100 if fault == "unlabelled" and rank else ids.roll(1, 1))).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                Time.sleep(0.15 if fault == "update" and rank else 0)
            if fault == "update":
                meet()
        coverage = {tag: reason for tag, reason in monitor.coverage().items() if tag.startswith("checks/")}
    return alerts, coverage


def expert_ranks(folder):
    """Gives the record, and the experts that this rank's tokens chose."""
    model, chosen = Nano(layers=1, mlp=BareMoe), []
    gate = model.transformer.h[0].mlp.gate
    gate.register_forward_hook(lambda _, args, logits: chosen.append(logits.double().topk(2).indices))
    with Monitor(model, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("ep",)), preset="light") as monitor:
        with monitor.step():
            model(tokens(seed=dist.get_rank()))
        return monitor.latest(), chosen[0]
