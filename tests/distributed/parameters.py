"""Steps on two ranks for the checks and metrics of parameters. `test_parameters.py` launches them."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from internal_metrics import Monitor

from ..engines import zero
from ..support import ListSink
from ..toys import Block, Nano, tokens

STEPS = 16


def loss(model, step, rank=0):
    return model(tokens(seed=2 * step + rank)).float().square().mean()


def said(monitor, sink):
    monitor.latest()
    found = {key: [one for record in sink.records for one in record[key]] for key in ("alerts", "notes")}
    return found | {"coverage": monitor.coverage()}


def watch(model, sink, **fields):
    return Monitor(model, sinks=[sink], strict=True, mute=["slowdown", "straggler", "data_stall"], **fields)


def drift(folder, fault):
    model, rank, sink = Nano(), dist.get_rank(), ListSink()
    group = dist.new_subgroups(1)[0] if fault == "islands" else None  # as in DiLoCo
    options = {"gradient_as_bucket_view": True, "process_group": group}
    wrapped = model if fault == "local" else nn.parallel.DistributedDataParallel(model, **options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with watch(wrapped, sink, optimizer=optimizer, interval=2) as monitor:
        for step in range(1, 9):
            if fault == "nudged" and step == 3 and rank:
                model.transformer.h[1].norm.weight.data += 1e-3
            with monitor.step(), wrapped.no_sync() if fault == "no_sync" else contextlib.nullcontext():
                optimizer.zero_grad(set_to_none=False)
                loss(
                    model if fault == "bypassed" or (fault == "odd_steps" and step % 2) else wrapped, step, rank
                ).backward()
                optimizer.step()
        return said(monitor, sink)


def sharded(model):
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def fault(folder, engine, kind):
    model, sink = Nano(width=8), ListSink()
    if kind == "detached":
        model.transformer.h[0].register_forward_hook(lambda _, args, output: output.detach().requires_grad_())
    model = sharded(model) if engine == "fsdp2" else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.0 if kind == "rate" else 1e-5)
    if engine != "fsdp2":
        model = zero.initialize(model, optimizer, int(engine[-1]), **zero.PRECISIONS["bf16"])
    with watch(model, sink, optimizer=optimizer, interval=8) as monitor:
        if kind == "reset":
            monitor.load_state_dict({"step": 9})
        for step in range({"reset": 1, "rate": 24}.get(kind, STEPS)):
            with monitor.step():
                value = loss(model, step, dist.get_rank())
                if engine == "fsdp2":
                    _ = kind == "stale" or optimizer.zero_grad(set_to_none=False)
                    value.backward()
                    optimizer.step()
                else:
                    model.backward(value)
                    model.step()
        return said(monitor, sink)


def masters(folder, stage, option=None):
    """DeepSpeed in bf16 at a rate far below its precision. Gives our values, and those of its float32 copies."""
    utils, model = pytest.importorskip("deepspeed.utils"), Nano()
    optimizer = (zero.Fused if option == "fused" else torch.optim.AdamW)(model.parameters(), 1e-6)
    engine = zero.initialize(model, optimizer, int(stage), option == "offload", **zero.PRECISIONS["bf16"])

    def whole():
        if stage == "0":
            copies = [tensor.detach().flatten() for tensor in optimizer.param_groups[0]["params"]]
            return torch.cat(copies)[-model.lm_head.weight.numel() :].double()
        return utils.safe_get_full_fp32_param(model.lm_head.weight).double()

    history = [whole()]
    with Monitor(engine, preset="full", interval=1, strict=True) as monitor:
        for step in range(2):
            with monitor.step():
                engine.backward(loss(engine, step, dist.get_rank()))
                engine.step()
            history.append(whole())
    first, before, last = history
    exact = {
        "update_ratio": (last - before).norm() / before.norm(),
        "change_ratio": (last - first).norm() / first.norm(),
    }
    return monitor.latest()["scalars"], {family: value.item() for family, value in exact.items()}


def lora(folder=None, engine="alone"):
    """Three steps of PiSSA, of which every rank has the same batch."""
    peft = pytest.importorskip("peft")
    base = Nano()
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=["qkv", "proj"], init_lora_weights="pissa"))
    if engine == "fsdp1":  # as PEFT advises: each trainable module is a unit of its own
        policy = ModuleWrapPolicy([Block, nn.Linear])
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    if engine == "fsdp2":
        sharded(base)
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 0.1)
    if engine == "zero3":
        model = zero.initialize(model, optimizer, 3, gradient_clipping=0.0)
    with Monitor(model, optimizer=optimizer, preset="full", interval=1, strict=True) as monitor:
        for step in range(3):
            with monitor.step():
                if engine == "zero3":
                    model.backward(loss(model, step))
                    model.step()
                else:
                    loss(model, step).backward()
                    optimizer.step()
                    optimizer.zero_grad()
        return monitor.latest()["scalars"], monitor.coverage(), monitor.state_dict()["first_weights"]
