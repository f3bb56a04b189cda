"""A model that changes in mid-run is measured as it now is, and nothing of the old one is kept."""

import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from internal_metrics import Monitor, load_history
from internal_metrics.sinks import JsonlSink

from ..reference import mismatches
from ..support import hook_count, values
from ..toys import BareMoe, Block, Mixer, Nano, tokens

ACROSS_STEPS = ("throughput/", "alerts/", "tokens/total", "expert_load_total", "change_ratio", "summary/change_ratio")


def add_lora(model):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False), model)


def resize_in_place(model):
    for module in (model.lm_head, model.transformer.wte):
        module.weight.data = torch.cat([module.weight.data, torch.ones(8, 16)])


CHANGES = {
    "new head": lambda model: setattr(model, "lm_head", nn.Linear(16, 5)),
    "new attention": lambda model: setattr(model.transformer.h[0], "mix", Mixer(16, 4)),
    "upcycled": lambda model: setattr(model.transformer.h[1], "mlp", BareMoe(16)),
    "grown": lambda model: model.transformer.h.append(Block(16, Mixer(16, 2), nn.Linear(16, 16))),
    "pruned": lambda model: model.transformer.h.__delitem__(0),
    "new parameter": lambda model: setattr(model.lm_head, "bias", nn.Parameter(torch.ones(128))),
    "tied": lambda model: setattr(model.lm_head, "weight", model.transformer.wte.weight),
    "reloaded": lambda model: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}, assign=True),
    "unfrozen": lambda model: model.requires_grad_(True),
    "frozen": lambda model: model.transformer.h[1].requires_grad_(False),
    "resized": resize_in_place,
    "cast": lambda model: model.double(),
    "adapted": add_lora,
}


def step(monitor, model):
    with monitor.step():
        model(tokens()).square().mean().backward()
    norm = torch.cat([p.grad.double().flatten() for p in model.parameters() if p.grad is not None]).norm().item()
    model.zero_grad()
    return norm


@pytest.mark.filterwarnings("error:internal-metrics")
@pytest.mark.parametrize("change", CHANGES)
def test_the_values_are_those_of_a_monitor_built_after_the_change(change, tmp_path):
    model = Nano()
    model.transformer.h[0].norm.requires_grad_(False)
    with Monitor(model, interval=4, preset="full", strict=True, sinks=[JsonlSink(tmp_path)]) as monitor:
        norms = [step(monitor, model), step(monitor, model)]
        CHANGES[change](model)
        norms += [step(monitor, model), step(monitor, model)]
    assert hook_count(model) == 0
    with Monitor(model, preset="full", strict=True) as fresh:
        step(fresh, model)
    expected = values(fresh.latest(), without=ACROSS_STEPS)
    assert values(monitor.latest(), without=ACROSS_STEPS).keys() == expected.keys()
    assert not mismatches(monitor.latest(), expected)
    assert monitor.coverage().keys() == fresh.coverage().keys()
    assert monitor.latest()["scalars"]["tokens/total"] == 4 * 16
    assert list(load_history(tmp_path)["grad_norm"]) == pytest.approx(norms, rel=1e-5)


def test_a_layer_that_is_unfrozen_after_the_step_has_begun():
    model = Nano().requires_grad_(False)
    with Monitor(model, strict=True) as monitor, monitor.step():
        block = model.transformer.h[1].requires_grad_(True)
        model(tokens()).square().mean().backward()
    gradient = torch.cat([parameter.grad.double().flatten() for parameter in block.parameters()])
    scalars = monitor.latest()["scalars"]
    assert scalars["grad_norm/total"] == pytest.approx(gradient.norm().item(), rel=1e-5)
    assert scalars["grad_rms/transformer.h.1"] == pytest.approx(gradient.square().mean().sqrt().item(), rel=1e-5)
    assert monitor.coverage()["grad_norm/transformer.h.0"] == "its parameters are frozen"


@pytest.mark.parametrize("how", ["cast", "replaced"])
def test_no_old_storage_is_kept(how):
    model = Nano(mlp=BareMoe)
    with Monitor(model, preset="full", strict=True) as monitor:
        step(monitor, model)
        monitor.latest()
        old = [StorageWeakRef(parameter.untyped_storage()) for parameter in model.transformer.h.parameters()]
        if how == "cast":
            model.to(torch.bfloat16)  # as for a rollout: the memory is wanted before the next step
        else:
            model.transformer["h"] = Nano(mlp=BareMoe).transformer.h
            step(monitor, model)
        gc.collect()
        assert all(storage.expired() for storage in old)
