"""Scenarios for two ranks: torchtitan's Trainer and debug models. Each returns ours beside its own."""

from . import torchtitan_cpu  # isort: skip

import importlib
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

from internal_metrics import Finding
from internal_metrics.integrations.torchtitan import attach

MODELS = {"llama3": "llama3_debugmodel", "gpt_oss": "gpt_oss_debugmodel_flex", "deepseek_v3": "deepseek_v3_debugmodel"}


def build(folder, model="llama3", *options, steps=1):
    config = getattr(importlib.import_module(f"torchtitan.models.{model}.config_registry"), MODELS[model])()
    config.dump_folder, config.debug.seed = str(folder), 0
    config.training.steps, config.training.disable_cuda_graphs = steps, True
    config.training.mixed_precision_param = "bfloat16" if model == "gpt_oss" else "float32"
    depth = 4 if "pp" in options else 2 if not {"checkpoints", "short"} & set(options) else 1
    config.model_spec.model.layers = config.model_spec.model.layers[:depth]
    config.metrics.enable_tensorboard = True
    config.checkpoint.enable, config.checkpoint.interval = "checkpoints" in options, 3
    parallelism = config.parallelism
    for option, name in (("tp", "tensor"), ("pp", "pipeline"), ("ep", "expert")):
        setattr(parallelism, f"{name}_parallel_degree", 2 if option in options else 1)
    parallelism.pipeline_parallel_schedule = "Interleaved1F1B" if "interleaved" in options else "1F1B"
    if "short" in options:
        config.dataloader = torchtitan_cpu.RandomTokens.Config(batches=2)
    return config.build()


def values(folder, model, *options):
    trainer, own = build(folder, model, *options), {"loads": {}}
    log = trainer.metrics_processor.log

    def note_log(step, loss, largest_loss, norm, **more):
        own.update(loss=loss, grad_norm=norm)
        log(step, loss, largest_loss, norm, **more)

    def note_choice(module, args, output):
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            own["loads"].setdefault("last", output[1].flatten().bincount(minlength=output[2].shape[-1]))

    def note_scores(module, args, kwargs):
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            q, k = (part.detach().double().transpose(1, 2) for part in args[:2])
            scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * kwargs["scale"]
            scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
            own.setdefault("lse", torch.logaddexp(scores.logsumexp(-1), torch.tensor(4.0)).amax((0, 2)))

    trainer.metrics_processor.log = note_log
    if model != "llama3":
        layer = trainer.model_parts[0].layers["1"]
        layer.moe.router.register_forward_hook(note_choice)
    if model == "gpt_oss":
        layer.attention.sinks.data.fill_(4.0)
        layer.attention.inner_attention.register_forward_pre_hook(note_scores, with_kwargs=True)
    attached = attach(trainer, preset="full", strict=True)
    torch.use_deterministic_algorithms("pp" in options, warn_only=True)  # so a dry run's empty tensors hold NaN
    try:
        trainer.train()
    finally:
        torch.use_deterministic_algorithms(False)
        trainer.close()
    return own | {
        "record": attached.monitor.latest(),
        "flops": trainer.metrics_processor.num_flops_per_token,
        "folder": folder,
    }


def resume(folder):
    """Runs of one folder: two steps without us, two with us, and one without. Then two runs with us."""
    records = []
    for steps, with_us in ((2, False), (4, True), (5, False)):
        trainer = build(folder / "mixed", "llama3", "checkpoints", steps=steps)
        attached = attach(trainer, strict=True) if with_us else None
        trainer.train()
        trainer.close()
        records.append(attached.monitor.latest() if attached else trainer.step)
    for steps in (2, 3):
        trainer = build(folder / "ours", "llama3", "checkpoints", steps=steps)
        attached = attach(trainer, strict=True)
        trainer.train()
        trainer.close()
    return (
        folder,
        records,
        attached.monitor.latest(),
        [name for name in vars(trainer) if "step" in name and callable(vars(trainer)[name])],
    )


def at_step_two(sample):
    if sample.step == 2:
        yield Finding(None, 1.0, 0.0, "planted")


def stop(folder):
    trainer = build(folder, "llama3", "checkpoints", steps=9)
    attach(trainer, interval=1, on_alert="stop", rules=[at_step_two], strict=True)
    trainer.train()
    trainer.close()
    return trainer.step, sorted(path.name for path in (folder / "checkpoint").iterdir())


def out_of_data(folder):
    trainer = build(folder, "llama3", "short", steps=9)
    attach(trainer, strict=True)
    trainer.train()
    trainer.close()
    return folder


def example(folder):
    options = "--module llama3 --config llama3_debugmodel --training.steps 1 --training.disable_cuda_graphs"
    with mock.patch.object(sys, "argv", ["", *options.split(), "--dump_folder", str(folder)]):
        runpy.run_path(str(Path(__file__).parents[2] / "examples/frameworks/titan.py"), run_name="__main__")
    return folder
