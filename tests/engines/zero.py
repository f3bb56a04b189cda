"""Steps under the real DeepSpeed. `tests/distributed/test_engines.py` runs them on its ranks."""

import copy
import importlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from internal_metrics import Monitor

from ..toys import Nano, tokens

WIDE = 2048
PRECISIONS = {
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8}},
    "static": {"fp16": {"enabled": True, "loss_scale": 128}},
    "bf16": {"bf16": {"enabled": True}},
    "autocast16": {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    "autocastbf16": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
}
OPTIONS = {
    "accumulate32": {"data_types": {"grad_accum_dtype": "fp32"}},
    "unmanaged": {"managed_gradient_accumulation": False},
}


class Fused(torch.optim.AdamW):
    """Stands for FusedAdam, which needs a compiler. DeepSpeed chooses its wrapper by the class."""


def initialize(model, optimizer, stage, offload=False, zero=(), **config):
    deepspeed = pytest.importorskip("deepspeed")
    zero = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5, **dict(zero)}
    zero |= {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    zero |= {"offload_optimizer": {"device": "cpu"}} if offload else {}
    zero |= {"offload_param": {"device": "cpu"}} if offload and stage == 3 else {}
    config |= {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    # These last for the process, which is a rank's own.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # it would compile C++
    importlib.import_module("deepspeed.runtime.engine").FusedAdam = Fused
    accelerator = deepspeed.get_accelerator()  # what a CPU is said to support depends on its instruction set
    accelerator.is_fp16_supported = accelerator.is_bf16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def signs(seed, *shape):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed)).float()


def new_model():
    """Small whole numbers, so that no precision rounds. The ranks' parts end inside a parameter."""
    model = nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 3))
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = signs(seed, *parameter.shape)
    return model


def loss(model, micro_batch, like):
    return model(signs(10 + micro_batch, 2, 7).to(like)).float().sum() / 1024


def reference(world):
    """In float64, with two micro-batches on each rank."""
    model = new_model().double()
    for micro_batch in range(2 * world):
        (loss(model, micro_batch, torch.float64) / (2 * world)).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return {"grad_norm/total": gradient.norm().item()}


def new_engine(stage, precision, option=None):
    model, config = new_model(), PRECISIONS[precision] | OPTIONS.get(option, {})
    optimizer = (Fused if option == "fused" else torch.optim.AdamW)(model.parameters(), 0.0)
    config |= {"gradient_accumulation_steps": 2, "gradient_clipping": 1e-4}
    return initialize(model, optimizer, int(stage), option == "offload", **config)


def train_step(engine, factor=1, unmanaged=False):
    like = torch.zeros(0, dtype=next(engine.parameters()).dtype, device=engine.device)
    for index in range(2):
        engine.backward(factor * loss(engine, 2 * dist.get_rank() + index, like))
        if index or not unmanaged:
            engine.step()


def gradients(stage, precision, option=None, factor=1):
    engine = new_engine(stage, precision, option)
    if option == "unmanaged" and not hasattr(engine, "managed_gradient_accumulation"):
        pytest.skip("this DeepSpeed always counts the micro-batches itself")
    if option == "external":
        engine.optimizer.override_loss_scale(32.0)
    if option == "scaling":  # as in the versions whose stage 0 does scale the loss
        engine.torch_autocast_z0_gradscaler = mock.Mock(scale=lambda value: value * 64)
    given = {"model": engine.module, "optimizer": engine.optimizer} if option == "unwrapped" else {"model": engine}
    with Monitor(**given, strict=True) as monitor, monitor.step():
        train_step(engine, factor, option == "unmanaged")
    return monitor.latest()


def overflow(stage, precision):
    return gradients(stage, precision, factor=2**30)


def round_robin(stage, option=None):
    """A step's values with the parameters dealt out to the ranks in turn, and with them in their own order."""
    records = []
    for reordered in (True, False):
        torch.manual_seed(0)
        model, zero = Nano(), {"round_robin_gradients": reordered}
        zero |= {"parameter_alignment": True} if option == "aligned" else {}
        model.register_parameter("odd", nn.Parameter(torch.ones(3)))  # whatever follows needs padding to be aligned
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        engine = initialize(model, optimizer, int(stage), option == "offload", zero, **PRECISIONS["bf16"])
        with Monitor(engine, preset="full", strict=True) as monitor, monitor.step():
            engine.backward(engine(tokens()).float().square().mean() + model.odd.sum())
            engine.step()
        records.append(monitor.latest())
    return records


def forgotten(stage, offload=None):
    """The alerts of a run whose optimizer was not given the first block."""
    model = Nano()
    given = [parameter for name, parameter in model.named_parameters() if ".h.0." not in name]
    engine = initialize(model, torch.optim.SGD(given, 0.1), int(stage), offload)
    with Monitor(engine, interval=10, strict=True) as monitor:
        alerts = []
        for step in range(20):
            with monitor.step():
                engine.backward(engine(tokens(seed=2 * step + dist.get_rank())).square().mean())
                engine.step()
            alerts += monitor.latest()["alerts"]
    return {(alert["kind"], alert["layer"]) for alert in alerts}


def pipeline():
    """A step of two micro-batches under DeepSpeed's pipeline, and its values in float64."""
    nano = Nano()
    layers, batches = [nano.transformer.wte, *nano.transformer.h, nano.lm_head], [tokens(seed=seed) for seed in (0, 1)]
    exact = copy.deepcopy(nn.Sequential(*layers)).double()
    exact(torch.cat(batches)).square().mean().backward()
    norms = [torch.cat([each.grad.flatten() for each in part.parameters()]).norm() for part in (*exact, exact)]
    expected = {f"grad_norm/{name}": norm.item() for name, norm in zip([*"0123", "total"], norms, strict=True)}
    pipe = pytest.importorskip("deepspeed.pipe")
    model = pipe.PipelineModule(layers, 2, loss_fn=lambda out, _: out.square().mean(), partition_method="uniform")
    engine = initialize(model, torch.optim.SGD(model.parameters(), 0.1), 0, gradient_accumulation_steps=2)
    with Monitor(engine, mesh={"pp": engine.grid.get_pipe_parallel_group()}, strict=True) as monitor, monitor.step():
        engine.train_batch((batch, batch) for batch in batches)
    return monitor.latest(), expected | {"tokens/step": 32}


def memory(stage, offload=None):
    """The most bytes that reading the gradients holds at once, and the norm of a gradient of ones."""
    model = nn.Linear(WIDE, WIDE, bias=False)
    engine = initialize(model, torch.optim.SGD(model.parameters(), 0.0), int(stage), offload, **PRECISIONS["bf16"])
    with Monitor(engine, strict=True) as monitor, monitor.step():
        engine.backward(engine(torch.ones(1, WIDE, dtype=torch.bfloat16)).sum())
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
            monitor.read_gradients()
        engine.step()
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")
    return max(held), monitor.latest()["scalars"]["grad_norm/total"]
