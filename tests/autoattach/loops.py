"""Training loops, each run in a fork of this process: as it is, and with a monitor of its own for reference.

A loop calls `watch(model, ...)` and `with step():` where a user of `Monitor` would. Unedited, both do nothing.
"""

import contextlib
import copy
import os
import sys

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from internal_metrics import Monitor
from internal_metrics.sinks import JsonlSink
from tests.autoattach.support import CONFIG, run_forked
from tests.toys import BareMoe, Nano, tokens

STEPS = 4


def batch(step, micro=0):
    return tokens(seed=100 * step + 10 * micro + int(os.environ.get("RANK", 0)))


def loss_of(model, ids):
    return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2)


def train(watch, model, *optimizers, forward=None, steps=range(STEPS), **options):
    step = watch(model, optimizer=list(optimizers), **options)
    for number in steps:
        with step():
            loss_of(forward or model, batch(number)).backward()
            for optimizer in optimizers:
                optimizer.step()
        model.zero_grad()


def plain(watch):
    """With accumulation, clipping, a schedule, forked workers, and evaluation before and between steps."""
    model = Nano(mlp=BareMoe)
    optimizer = adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    step = watch(model, optimizer=optimizer)
    data = torch.utils.data.DataLoader(
        [batch(0, 1)], batch_size=None, num_workers=1, collate_fn=nn.Identity(), multiprocessing_context="fork"
    )
    for number in range(STEPS):
        with torch.no_grad():
            model(batch(9))
        if number:
            model.eval()(batch(9))
        model.train()
        with step():
            for ids in (batch(number), *data):
                loss_of(model, ids).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        list(data)


def scaler(watch):
    model, scaler = Nano(), torch.amp.GradScaler("cpu")
    optimizer = adam(model.parameters())
    step = watch(model, optimizer=optimizer, scaler=scaler)
    for number in range(STEPS):
        with step():
            scaler.scale(loss_of(model, batch(number)) * (torch.inf if number in (0, 2) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()


def two_optimizers(watch):
    model = Nano()
    unused = adam(model.parameters())  # noqa: F841
    train(watch, model, adam(model.transformer.parameters()), torch.optim.SGD(model.lm_head.parameters(), lr=0.1))


def closure(watch):
    model = Nano()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    step = watch(model, optimizer=optimizer)

    def evaluate():
        optimizer.zero_grad()
        (loss := loss_of(model, batch(0))).backward()
        return loss

    for _ in range(STEPS):
        with step():
            optimizer.step(evaluate)


def subclass(watch):
    class Decaying(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].mul_(0.5)

    model = Nano()
    torch.optim.SGD(model.parameters())  # now the base class's step runs the hooks too
    train(watch, model, Decaying(model.parameters(), lr=0.1))


def teacher(watch):
    teacher, model, helper = Nano(layers=3), Nano(), nn.Linear(2, 2)
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer, _ = adam(model.parameters()), adam(helper.parameters())

    def forward(ids):
        return helper(torch.ones(2))[0] * 0 + teacher(ids).detach() + average(ids).detach() + model(ids)

    train(watch, model, optimizer, forward=forward)


def held_with_its_teacher(watch):
    class Distiller(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = Nano().requires_grad_(False)
            self.second = Nano()

        def forward(self, ids):
            return self.first(ids) + self.second(ids)

    both = Distiller()
    train(watch, both.second, adam(both.parameters()), forward=both)


def forward_called_directly(watch):
    model = copy.deepcopy(Nano())
    model.transformer.requires_grad_(False)
    train(watch, model, adam(model.lm_head.parameters()), forward=model.forward)


def resumed(watch):
    model = Nano()
    optimizer = adam(model.parameters())
    for parameter in model.parameters():
        moments = {name: torch.ones_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(6.0), **moments}
    train(watch, model, optimizer, done=6)


def compiled(watch):
    model = torch.compile(Nano(layers=1), backend="eager", fullgraph=True)
    optimizer = adam(model.parameters())
    train(watch, model, optimizer)
    with torch.no_grad():
        model.eval()(batch(0))


def compiled_functions(watch):
    model = Nano(layers=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    forward = torch.compile(lambda ids: loss_of(model, ids), backend="eager", fullgraph=True)
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    step = watch(model, optimizer=optimizer)
    for number in range(STEPS):
        with step():
            forward(batch(number)).backward()
            update()
        optimizer.zero_grad()


def accelerate(watch):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Nano()
    model, optimizer = accelerator.prepare(model, adam(model.parameters()))
    step = watch(model, optimizer=optimizer)
    for number in range(STEPS):
        with step():
            for micro in range(2):
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, batch(number, micro)))
                    optimizer.step()
                    optimizer.zero_grad()


def ddp(watch):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(Nano(mlp=BareMoe), find_unused_parameters=True)
    train(watch, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))


def fsdp(watch):
    from torch.distributed.fsdp import fully_shard

    model = Nano()
    for module in (*model.transformer.h, model):
        fully_shard(module)
    train(watch, model, adam(model.parameters()))


def deepspeed(watch):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
    model = Nano()
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam(model.parameters()), config=config)
    step = watch(engine)
    for number in range(STEPS):
        with step():
            for micro in range(2):
                engine.backward(loss_of(engine, batch(number, micro)))
                engine.step()


def second_stage(watch):
    """Never in training mode, as after `from_pretrained`, and with a new optimizer halfway."""
    model = Nano().eval()
    for _ in range(2):
        train(lambda *_, **__: contextlib.nullcontext, model, adam(model.parameters()), steps=range(2))


def two_models(watch):
    for layers in (1, 2):
        model = Nano(layers)
        train(lambda *_, **__: contextlib.nullcontext, model, adam(model.parameters()))


def left_out(watch):
    """Two optimizers go on after `eval()`, and then a model trains whose optimizer was built at the start."""
    first, second = Nano(), Nano(1)
    optimizers = adam(first.transformer.parameters()), adam(first.lm_head.parameters()), adam(second.parameters())
    for model, used in ((first, optimizers[:2]), (first, optimizers[:2]), (second, optimizers[2:])):
        train(lambda *_, **__: contextlib.nullcontext, model, *used, steps=range(2))
        first.eval()


def pipeline(watch):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    part = nn.Sequential(nn.Linear(4, 4))
    schedule = ScheduleGPipe(PipelineStage(part, dist.get_rank(), 2, torch.device("cpu")), 2, loss_fn=F.mse_loss)
    optimizer = adam(part.parameters())
    schedule.step(target=torch.ones(2, 4)) if dist.get_rank() else schedule.step(torch.ones(2, 4))
    optimizer.step()


def stops(watch):
    sys.modules["internal_metrics.integrations.autoattach.process"].PROCESS.settings.config["on_alert"] = "stop"
    model = Nano()
    train(
        lambda *_, **__: contextlib.nullcontext,
        model,
        adam(model.parameters()),
        forward=lambda ids: model(ids) * torch.nan,
    )


def raises(watch):
    model = Nano()
    train(watch, model, adam(model.parameters()), steps=(1 // (3 - number) for number in range(STEPS)))


def main(name, edited):
    if "RANK" in os.environ:
        store = dist.PrefixStore(f"{name}/{edited}", dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])))
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    with contextlib.ExitStack() as stack:

        def watch(model, done=0, **options):
            if not edited:
                return contextlib.nullcontext
            monitor = stack.enter_context(Monitor(model, CONFIG, sinks=[JsonlSink(".")], **options))
            if done:
                monitor.load_state_dict({"step": done})
            return monitor.step

        globals()[name](watch)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    for name in {"accelerate", "deepspeed"} & {*sys.argv}:
        __import__(name)
    run_forked(main, sys.argv[1:])
