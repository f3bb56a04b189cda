"""Varied runs whose records a release has pinned. Like `programs`, they use only what the user docs show."""

import math
import os
import re
import tempfile

import torch
import torch.distributed as dist
from torch import nn

import internal_metrics
from internal_metrics import Monitor

try:
    from . import programs
except ImportError:  # write_fixtures.py runs as a script
    import programs

_TIMED = ("seconds", "wait_seconds")
_TIMED_ALERTS = ["data_stall", "straggler", "slowdown"]
SETTINGS = {"preset": "full", "interval": 3, "strict": True, "mute": _TIMED_ALERTS}
ALERTING = {"preset": "light"} | dict.fromkeys(("alerts", "checks", "nonfinite", "activations", "gradients"), True)


def comparable(records):
    """Records without what depends on time, and with messages that do not depend on rounding."""

    def findings(found):
        return [finding | {"message": re.sub(r"\d[\d.,e+-]*", "#", finding["message"])} for finding in found]

    return [
        {
            "step": record["step"],
            "scalars": {tag: value for tag, value in record["scalars"].items() if not programs.is_timing(tag)},
            "vectors": record["vectors"],
            "history": {name: values for name, values in record["history"].items() if name not in _TIMED},
            "alerts": findings(record["alerts"]),
            "notes": findings(record["notes"]),
        }
        for record in records
    ]


def loop(model, steps, *, optimizer=None, parts=1, before=None, batch=programs.batch, scaler=None, **fields):
    optimizer, records = optimizer or programs.sgd(model), programs.Records()
    with Monitor(model, SETTINGS, optimizer=optimizer, scaler=scaler, sinks=[records], **fields) as monitor:
        for step in range(1, steps + 1):
            if before:
                before(step)
            with monitor.step():
                for part in range(parts):
                    loss = model(**batch(step * parts + part))["loss"] / parts
                    (scaler.scale(loss) if scaler else loss).backward()
                monitor.log("reward", step / 4)
                if scaler:
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                optimizer.zero_grad()
    return list(records)


def dense():
    return loop(programs.Toy(), 4)


def moe_with_accumulation():
    return loop(programs.Toy(moe=True), 3, parts=2)


def adam_on_a_wide_epsilon():
    model = programs.Toy()  # so wide that the rounding of a gradient near zero stays small
    return loop(model, 3, optimizer=torch.optim.AdamW(model.parameters(), 0.01, eps=1e-2))


def loss_scaler():
    return loop(programs.Toy(), 3, scaler=torch.amp.GradScaler("cpu", init_scale=1024.0), preset="standard")


def nan_in_one_row():
    model, state = programs.Toy(), {}

    def spoil(module, args, output):
        state["calls"] = state.get("calls", 0) + 1
        return output * torch.tensor([1.0, math.nan if state["calls"] == 10 else 1.0, 1.0])[:, None, None]

    model.layers[1].mlp.register_forward_hook(spoil)
    return loop(model, 6, parts=2, **ALERTING)


def spike_from_one_row():
    model, state = programs.Toy(), {}

    def amplify(module, args, output):
        if state["step"] == 70:
            output.register_hook(lambda gradient: gradient * torch.tensor([1.0, 1.0, 400.0])[:, None, None])

    model.layers[1].register_forward_hook(amplify)
    slow = torch.optim.SGD(model.parameters(), lr=1e-3)
    return loop(model, 100, optimizer=slow, before=lambda step: state.update(step=step), interval=50, **ALERTING)


def parameters_left_out():
    model = programs.Toy()
    model.layers[0].unused = programs.fill(nn.Linear(8, 8))
    held = [parameter for name, parameter in model.named_parameters() if not name.startswith("layers.1.mlp")]
    return loop(model, 60, optimizer=torch.optim.SGD(held, lr=0.01), interval=20, **ALERTING)


def compiled():
    torch.compiler.reset()
    records = loop(torch.compile(programs.Toy(), backend="aot_eager"), 3, preset="standard")
    torch.compiler.reset()
    return records


def llama_with_lora():
    import peft
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=programs.VOCABULARY, num_hidden_layers=1, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config)
    return loop(programs.fill(peft.get_peft_model(model, peft.LoraConfig(r=2))).train(), 3)


def under_the_trainer():
    records = programs.Records()
    callback = internal_metrics.InternalMetricsCallback(SETTINGS, preset="light", sinks=[records])
    with tempfile.TemporaryDirectory() as folder:
        trainer = programs.trainer(folder, callback, 4)
        trainer.train_dataset = [programs.rows()[0]] * 16  # whatever its shuffling
        trainer.optimizer = programs.sgd(trainer.model)
        trainer.train()
    return list(records)


def three_ranks():
    """Rank 2's copy of a layer drifts, two ranks get the same data, and then rank 1 has a NaN in one row."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder,), 3)
        return torch.load(os.path.join(folder, "records"))


def _rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=3)
    model, state = programs.Toy(), {}

    def before(step):
        state["step"] = step
        if step == 4 and rank == 2:
            model.layers[0].attn.out.weight.data += 0.25

    def spoil(module, args, output):
        return output * torch.tensor([1.0, 1.0, math.nan if (rank, state["step"]) == (1, 14) else 1.0])[:, None, None]

    model.layers[0].mlp.register_forward_hook(spoil)
    wrapped = nn.parallel.DistributedDataParallel(model)
    records = loop(wrapped, 15, before=before, batch=lambda step: programs.batch(2 * step + rank % 2), **ALERTING)
    if rank == 0:
        torch.save(records, os.path.join(folder, "records"))
    dist.destroy_process_group()


RUNS = {
    run.__name__: run
    for run in (
        dense,
        moe_with_accumulation,
        adam_on_a_wide_epsilon,
        loss_scaler,
        nan_in_one_row,
        spike_from_one_row,
        parameters_left_out,
        compiled,
        llama_with_lora,
        under_the_trainer,
        three_ranks,
    )
}
