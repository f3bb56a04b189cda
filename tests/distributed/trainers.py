"""The real trainers on several ranks."""

from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from internal_metrics import InternalMetricsCallback, Monitor
from internal_metrics.sinks import JsonlSink

from ..engines import zero
from ..integrations import data
from ..support import padded
from .engines import MOE

OPTIONS = {"preset": "full", "strict": True, "updates": False}


def trainer(folder, steps=1, resume=None, model=None):
    world, callback = dist.get_world_size() if dist.is_initialized() else 1, InternalMetricsCallback(**OPTIONS)
    options = {"ddp_backend": "gloo"} if world > 1 else {}
    options |= {"per_device_train_batch_size": 4 // world, "gradient_accumulation_steps": 2, "max_steps": steps}
    run = data.trainer(
        folder, callback, model=model or data.new_model(MOE), save_strategy="steps", save_steps=2, **options
    )
    run.train_dataset = data.examples(8)
    run.train(resume_from_checkpoint=resume)
    return callback.monitor.latest()


def interrupted(folder):
    trainer(folder, steps=3)
    return folder


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.step


def preempted(folder):
    """The checkpoint after SIGTERM, as step 4 begins, and a resume from it."""
    jit = pytest.importorskip("transformers.trainer_jit_checkpoint")

    class Preempt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 3 and not resume:
                jit.CheckpointManager(run).execute_jit_checkpoint()

    for resume in (None, True):
        callbacks = InternalMetricsCallback(interval=2, strict=True), Preempt()
        run = data.trainer(folder, *callbacks, model=data.new_model("llama"), ddp_backend="gloo", max_steps=4)
        if not resume:
            counts = data.count_tokens(run.model)
        run.train(resume_from_checkpoint=resume)
        dist.barrier()
    return folder, sum(counts)


def _sharded_on_loading(folder):
    config = getattr(pytest.importorskip("transformers.distributed"), "DistributedConfig", None)
    if not hasattr(config, "fsdp_size"):
        pytest.skip("this transformers runs FSDP only on an accelerator")
    if dist.get_rank() == 0:
        with mock.patch.object(dist, "is_initialized", return_value=False):
            data.new_model("llama").save_pretrained(folder / "model")
    dist.barrier()
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=config(fsdp_size=2))


def history(folder, engine):
    """Saved at step 3, stopped at 5, resumed, and stopped at 7, none of them sampled. FSDP2 runs straight through."""
    options = {"ddp_backend": "gloo", "gradient_accumulation_steps": 2, "max_steps": 20}
    options |= {"save_strategy": "steps", "save_steps": 3}
    if engine == "ddp":  # transformers 4 loads the optimizer's state onto "cpu:0", which torch.load does not know
        torch.serialization.register_package(99, lambda _: None, lambda data, to: data if to == "cpu:0" else None)
    if engine == "zero3":
        zero.initialize(layer := torch.nn.Linear(2, 2), torch.optim.SGD(layer.parameters()), 0)  # fits it to a CPU
        # Without an accelerator, accelerate would take each of DeepSpeed's ranks for the only one.
        accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
        config = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 10**5}, "gradient_clipping": "auto"}
        config |= {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
        options |= {"deepspeed": config, "use_cpu": False, "optim": "adamw_torch"}
    if engine == "fsdp2":  # on a CPU the Trainer takes it only when sharded on loading, and then cannot resume
        attempts, options["save_strategy"] = [(_sharded_on_loading(folder), 7, None)], "no"
    else:
        attempts = [(data.new_model("llama"), 5, None), (data.new_model("llama"), 7, str(folder / "checkpoint-3"))]
    for model, stop, resume in attempts:
        run = data.trainer(
            folder, InternalMetricsCallback(interval=6, strict=True), StopAt(stop), model=model, **options
        )
        run.train(resume_from_checkpoint=resume)
        dist.barrier()
    assert run.args.world_size == 2
    wrappers = {cls.__name__ for cls in type(run.model_wrapped).__mro__}
    return folder, wrappers, {name: data.logged(run, name) for name in ("loss", "grad_norm", "learning_rate")}


def fsdp2_resumed(folder):
    """An own loop that saves at step 3, goes on to 5, and resumes from 3 with the weights of 5."""
    model, losses, state = data.new_model("llama"), {}, None
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), [padded([3, 5 + dist.get_rank()]), padded([4, 7])]
    for steps in (range(1, 6), range(4, 7)):
        with Monitor(model, optimizer=optimizer, sinks=[JsonlSink(folder)], interval=2, strict=True) as monitor:
            if state:
                monitor.load_state_dict(state)
            for step in steps:
                with monitor.step():
                    (loss := sum(model(**batch).loss for batch in batches) / 2).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                losses[step], state = loss.item(), monitor.state_dict() if step == 3 else state
    return folder, losses


def lightning_history(folder):
    from internal_metrics.lightning import InternalMetricsCallback

    from ..integrations.test_lightning import Module, fit, mean_losses

    module, options = Module("llama"), {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2}
    module.on_train_batch_end = lambda *_: setattr(module.trainer, "should_stop", module.global_step == 3)
    fit(folder, InternalMetricsCallback(strict=True), module=module, count=40, max_steps=5, **options)
    return folder, mean_losses(module)


def lightning(folder):
    from internal_metrics.lightning import InternalMetricsCallback

    from ..integrations.test_lightning import Module, fit

    class Summing(Module):
        def training_step(self, batch):  # a sum over tokens, which splits over ranks
            return (self.lm(**batch).logits.logsumexp(-1) * batch["attention_mask"]).sum()

    world, callback = dist.get_world_size() if dist.is_initialized() else 1, InternalMetricsCallback(**OPTIONS)
    options = {"strategy": "ddp", "devices": 2} if world > 1 else {}
    fit(folder, callback, module=Summing(MOE), count=8, max_steps=1, accumulate_grad_batches=4 // world, **options)
    return callback.monitor.latest()
