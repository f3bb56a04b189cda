"""Scenarios for the checks that compare ranks. Each rank has a clock of its own, which collectives bring together."""

import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from internal_metrics import Monitor
from internal_metrics.metrics import clock

from ..alerts.silent import Labelled, Time, nan_in_backward
from ..support import ListSink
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


def joined(folder, lengths):
    """Two epochs under DDP's `join()`. Gives the alerts, the records' steps and the reasons in the coverage."""
    model, sink = DistributedDataParallel(Nano(layers=1)), ListSink()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with warnings.catch_warnings(), Monitor(model, optimizer=optimizer, interval=2, sinks=[sink]) as monitor:
        warnings.simplefilter("ignore")
        for epoch in range(2):
            with model.join():
                for step in range(4 if lengths == "unequal" and dist.get_rank() else 6):
                    with monitor.step():
                        model(tokens(seed=100 * epoch + 2 * step + dist.get_rank())).square().mean().backward()
                        optimizer.step()
                        optimizer.zero_grad()
    alerts = [alert["kind"] for record in sink.records for alert in record["alerts"]]
    return alerts, [record["step"] for record in sink.records], monitor.coverage()["grad_norm/total"]


def _summed(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor


class _CutByHand(nn.Module):
    """Megatron's tensor parallelism on plain tensors."""

    def __init__(self, is_cut):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False)
        for weight in self.up.weight, self.down.weight:
            weight.data, weight.tensor_model_parallel = (
                torch.randn(2, *weight.shape)[dist.get_rank() * is_cut] / 8,
                True,
            )

    def forward(self, hidden):
        (shared := self.norm(hidden).clone()).register_hook(_summed)
        part = self.down(self.up(shared).relu())
        return hidden + _summed(part.detach()) + (part - part.detach())


def cut_by_hand(folder, fault):
    """With no mesh. Under "clips", only rank 0 clips the copied weights. Under "whole", the marks cut nothing."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(64, 8), _CutByHand(fault != "whole"), _CutByHand(fault != "whole"), nn.Linear(8, 64)
    )
    optimizer, alerts = torch.optim.SGD(model.parameters(), 0.1), []
    settings = {"optimizer": optimizer, "on_alert": alerts.append, "interval": 3, "mute": ["straggler", "slowdown"]}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with Monitor(model, **settings) as monitor:
            for step in range(9):
                with monitor.step():
                    model(tokens(seed=step) % 64).square().mean().backward()
                    for weight in model.parameters():
                        if fault != "clips" or not dist.get_rank() or hasattr(weight, "tensor_model_parallel"):
                            weight.grad.mul_(0.5)
                    optimizer.step()
                    optimizer.zero_grad()
    return [alert["message"] for alert in alerts], monitor.coverage()
