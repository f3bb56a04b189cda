"""Weights, gradients and updates."""

import copy
import math

import pytest
import torch
from torch import nn

from internal_metrics import Monitor
from internal_metrics.parameters.norms import sums_of_squares

from ..reference import mismatches
from ..support import build, measure, padded
from ..toys import Nano, tokens

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics. found no attention")


def flat(parameters):
    return torch.cat([parameter.detach().double().flatten() for parameter in parameters])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_tensor_loses_no_digits(dtype):
    tensor = (torch.rand(40_000_000) + 1).to(dtype)
    exact = sum(chunk.double().square().sum() for chunk in tensor.split(2**20))
    assert sums_of_squares([tensor], tensor.device).item() == pytest.approx(exact.item(), rel=2e-5)


def test_gradients_are_unscaled_and_unclipped():
    model = nn.Linear(2, 1, bias=False)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", init_scale=1024)
    with Monitor(model, optimizer=optimizer, scaler=scaler, strict=True) as monitor, monitor.step():
        for x in ([1.0, 4.0], [2.0, 0.0]):
            scaler.scale(model(torch.tensor([x])).sum()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert not mismatches(monitor.latest(), {"grad_norm/total": 5, "grad_rms/model": 5 / math.sqrt(2)})


def test_a_loop_that_finishes_its_own_gradients():
    model = nn.Linear(2, 1, bias=False)
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=8), torch.optim.SGD(model.parameters(), 0.1)
    with Monitor(model, scaler=scaler, strict=True) as monitor, monitor.step():
        scaler.scale(model(torch.tensor([[30.0, 40.0]])).sum()).backward()
        scaler.unscale_(optimizer)
        model.weight.grad /= 10
        monitor.read_gradients()
    assert monitor.latest()["scalars"]["grad_norm/total"] == pytest.approx(5)


def test_outputs_that_hide_their_tensors():
    class Boxed(nn.Linear):
        def forward(self, x):
            return super().forward(x).sum

    model = Boxed(2, 1, bias=False)
    with Monitor(model, strict=True) as monitor, monitor.step():
        model(torch.tensor([[3.0, 4.0]]))().backward()
    assert monitor.latest()["scalars"]["grad_norm/total"] == pytest.approx(5)


def test_tied_weights_count_once_and_frozen_ones_are_absent():
    model = Nano()
    model.lm_head.weight = model.transformer.wte.weight
    model.transformer.h[0].requires_grad_(False)
    record, coverage = measure(model, tokens())
    total = flat(parameter.grad for parameter in model.parameters() if parameter.requires_grad).norm().item()
    tied = model.lm_head.weight.grad.norm().item()
    assert not mismatches(
        record, {"grad_norm/total": total, "grad_norm/lm_head": tied, "grad_norm/transformer.wte": tied}
    )
    assert "frozen" in coverage["grad_norm/transformer.h.0"]
    assert "frozen" in coverage["update_ratio/transformer.h.0"]


def test_weights_before_the_step_and_updates_of_several_optimizers():
    model = Nano(vocabulary=20_000)  # an embedding and a head that are larger than the sample
    before = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(model.transformer.parameters(), 0.5), torch.optim.Adam(model.lm_head.parameters())]
    with Monitor(model, optimizer=optimizers, updates=True, strict=True) as monitor, monitor.step():
        model(tokens()).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    for name, tolerance in [("transformer.h.1", 1e-4), ("transformer.h.0.mix", 1e-4), ("lm_head", 1e-2)]:
        old, new = (flat(version.get_submodule(name).parameters()) for version in (before, model))
        assert not mismatches(monitor.latest(), {f"weight_rms/{name}": old.square().mean().sqrt().item()})
        assert not mismatches(
            monitor.latest(), {f"update_ratio/{name}": ((new - old).norm() / old.norm()).item()}, tolerance
        )


def test_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    base = build("llama")
    layer = copy.deepcopy(base.model.layers[1])
    model = peft.get_peft_model(base, config).train()
    record, _ = measure(model, padded([8, 5]))
    parts = [base.model.layers[1].self_attn.q_proj, base.model.layers[1].self_attn.v_proj]
    factors = [(part.lora_B.default.weight, part.lora_A.default.weight) for part in parts]
    adapters = [weight for pair in factors for weight in pair]
    expected = {
        "weight_rms": flat(layer.parameters()).square().mean().sqrt(),
        "adapter_rms": flat(adapters).square().mean().sqrt(),
        "grad_rms": flat(weight.grad for weight in adapters).square().mean().sqrt(),
        "lora_delta_ratio": flat(3 * b.double() @ a.double() for b, a in factors).norm()
        / flat(p.weight for p in parts).norm(),
    }
    expected = {f"{family}/model.layers.1": value.item() for family, value in expected.items()}
    assert not mismatches(record, expected | {"tokens/step": 13, "tokens/labelled": 13})
    assert not [tag for tag in record["scalars"] if "base_" in tag]


def test_packed_weights_are_absent():
    model = Nano()
    model.transformer.h[0].mlp.register_parameter(
        "codes", nn.Parameter(torch.ones(8, dtype=torch.uint8), requires_grad=False)
    )
    _, coverage = measure(model, tokens())
    assert "quantized" in coverage["weight_rms/transformer.h.0"]
    assert coverage["weight_rms/transformer.h.0.mix"] is None


def test_the_range_of_a_log():
    model = build("qwen3_next")
    decay = model.model.layers[0].linear_attn.A_log
    expected = {
        f"weight_{end}/model.layers.0.linear_attn.A_log": getattr(decay, end)().item() for end in ("min", "max")
    }
    assert not mismatches(measure(model, padded([8]))[0], expected)


def test_a_scaler_shared_by_two_optimizers():
    model, scaler = Nano(), torch.amp.GradScaler("cpu", init_scale=1024)
    parts = [list(model.transformer.parameters()), list(model.lm_head.parameters())]
    optimizers = [torch.optim.SGD(part, 0.0) for part in parts]
    with Monitor(model, optimizer=optimizers, scaler=scaler, strict=True) as monitor, monitor.step():
        for part, optimizer in zip(parts, optimizers, strict=True):
            scaler.scale(model(tokens()).square().mean()).backward(inputs=part)
            scaler.step(optimizer)
    assert not mismatches(monitor.latest(), {"grad_norm/total": flat(p.grad for p in model.parameters()).norm().item()})
