"""`change_ratio`, `lost_updates` and `adam_staleness`, against all of the weights in float64."""

import copy
import json

import pytest
import torch
from torch import nn

from internal_metrics import Monitor

from ..support import build, loss_of, padded
from ..toys import BareMoe, Nano, tokens

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics. found no attention")
SAMPLED = 0.12  # about three standard errors of a sketch of 512 sums over 1,024 elements of each parameter


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def train(model, optimizer, steps, state=None, batch=None, **fields):
    """Gives the last record's scalars, the monitor's state and its coverage."""
    with Monitor(model, optimizer=optimizer, interval=2, strict=True, **fields) as monitor:
        if state:
            monitor.load_state_dict(state)
        for step in steps:
            with monitor.step():
                loss_of(model(**batch) if batch else model(tokens(seed=step))).backward()
                optimizer.step()
                optimizer.zero_grad()
        return monitor.latest()["scalars"], json.loads(json.dumps(monitor.state_dict())), monitor.coverage()


def changes(scalars):
    return {tag.partition("/")[2]: value for tag, value in scalars.items() if tag.startswith("change_ratio/")}


def exact(first, last, layer):
    old, new = (flat(p for p in model.get_submodule(layer).parameters() if p.requires_grad) for model in (first, last))
    return ((new - old).norm() / old.norm()).item()


@pytest.mark.parametrize(("width", "steps", "tolerance"), [(4, 4, 1e-5), (96, 1, SAMPLED), (96, 4, SAMPLED)])
def test_the_change_since_the_start(width, steps, tolerance):
    model = Nano(width=width)
    model.transformer.h[0].mix.qkv.requires_grad_(False)
    first, random_state = copy.deepcopy(model), torch.get_rng_state()
    found = changes(train(model, torch.optim.AdamW(model.parameters(), 1e-2), range(steps))[0])
    assert torch.equal(torch.get_rng_state(), random_state)
    for layer in ("transformer.h.0", "transformer.h.0.mix", "transformer.h.1", "lm_head"):
        assert found[layer] == pytest.approx(exact(first, model, layer), rel=tolerance)


def test_many_experts_are_pooled():
    model = Nano(mlp=lambda width: BareMoe(width, experts=16, top_k=16))
    first = copy.deepcopy(model)
    scalars, state, _ = train(model, torch.optim.AdamW(model.parameters(), 1e-3), range(2))
    assert changes(scalars)["transformer.h.1"] == pytest.approx(exact(first, model, "transformer.h.1"), rel=SAMPLED)
    assert len(json.dumps(state["first_weights"])) < 30_000


def test_a_resume_changes_nothing():
    whole, halves = Nano(width=48), Nano(width=48)
    expected = changes(train(whole, torch.optim.SGD(whole.parameters(), 0.1), range(4))[0])
    optimizer = torch.optim.SGD(halves.parameters(), 0.1)
    state = train(halves, optimizer, range(2))[1]
    assert changes(train(halves, optimizer, range(2, 4), state)[0]) == expected
    scalars, _, coverage = train(halves, optimizer, range(1), {"step": 4})
    assert not changes(scalars)
    assert "resumed without" in coverage["change_ratio/lm_head"]


def test_frozen_layers_are_absent_and_a_rate_of_zero_gives_zero():
    model = Nano()
    model.transformer.h[0].requires_grad_(False)
    scalars, _, coverage = train(model, torch.optim.SGD(model.parameters(), 0.0), range(2))
    assert set(changes(scalars).values()) == {0}
    assert "frozen" in coverage["change_ratio/transformer.h.0"]


def test_a_replaced_head_begins_anew_and_the_rest_goes_on():
    model = Nano(width=4)
    first, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    with Monitor(model, optimizer=optimizer, interval=1, strict=True) as monitor:
        for step in range(4):
            if step == 2:
                model.lm_head = nn.Linear(4, 100)
                first.lm_head = copy.deepcopy(model.lm_head)
                optimizer.add_param_group({"params": model.lm_head.parameters()})
            with monitor.step():
                loss_of(model(tokens())).backward()
                optimizer.step()
                optimizer.zero_grad()
    for layer in ("lm_head", "transformer.h.1"):
        assert changes(monitor.latest()["scalars"])[layer] == pytest.approx(exact(first, model, layer), rel=1e-4)


def merged(model, layer):
    """The adapted matrices of a layer, as PEFT itself merges them."""
    names = [name for name, module in model.base_model.model.named_modules() if hasattr(module, "lora_A")]
    plain = copy.deepcopy(model).double().merge_and_unload()
    return flat(plain.get_submodule(name).weight for name in names if name.startswith(layer))


@pytest.mark.parametrize(
    ("name", "layer", "options"),
    [
        ("llama", "model.layers.1", {"rank_pattern": {"v_proj": 2}}),
        ("llama", "model.layers.1", {"init_lora_weights": "pissa"}),
        ("llama", "model.layers.1", {"use_dora": True}),
        ("gpt2", "transformer.h.1", {"fan_in_fan_out": True}),
    ],
)
def test_adapters_count_as_their_effective_weight(name, layer, options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        build(name, num_hidden_layers=2), peft.LoraConfig(r=4, lora_alpha=12, **options)
    ).train()
    first, optimizer, batch = merged(model, layer), torch.optim.AdamW(model.parameters(), 0.0), padded([8, 5])
    scalars, state, _ = train(model, optimizer, range(2), batch=batch)
    assert changes(scalars)[layer] == 0
    optimizer.param_groups[0]["lr"] = 1e-2
    found = changes(train(model, optimizer, range(2), state, batch)[0])[layer]
    assert found == pytest.approx(((merged(model, layer) - first).norm() / first.norm()).item(), rel=SAMPLED)


def test_other_adapters_are_absent():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build("llama", num_hidden_layers=1), peft.IA3Config()).train()
    coverage = train(model, torch.optim.AdamW(model.parameters()), range(1), batch=padded([8]))[2]
    assert "only for PEFT's LoRA" in coverage["change_ratio/model.layers.0"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lost_updates(dtype):
    model = Nano().to(dtype)
    first, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 2e-4)
    loss_of(first(tokens())).backward()
    scalars = train(model, optimizer, range(1), updates=True)[0]
    for layer in ("transformer.h.1", "transformer.wte"):
        old, new = (flat(version.get_submodule(layer).parameters()) for version in (first, model))
        is_due = flat(parameter.grad for parameter in first.get_submodule(layer).parameters()) != 0
        expected = (old == new)[is_due].double().mean().item()
        assert scalars[f"lost_updates/{layer}"] == pytest.approx(expected)
        assert (expected > 0.3) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("fused", [False, True])
def test_adam_staleness_of_a_gradient_that_jumps(fused):
    model = Nano()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, betas=(0.9, 0.99), fused=fused)
    with Monitor(model, optimizer=optimizer, updates=True, interval=20, strict=True) as monitor:
        for step in range(1, 21):
            optimizer.zero_grad()
            with monitor.step():
                (loss_of(model(tokens(seed=step))) * (50 if step == 20 else 1)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 10.0)
                optimizer.step()
    for layer in ("transformer.h.1", "transformer.h.0.mix", "transformer.wte"):
        parameters = list(model.get_submodule(layer).parameters())
        second = [optimizer.state[p]["exp_avg_sq"].double() / (1 - 0.99**20) for p in parameters]
        ratios = (p.grad.double() ** 2 / v.clamp(min=1e-16) for p, v in zip(parameters, second, strict=True))
        expected = max(ratio.mean().sqrt().item() for ratio in ratios)
        assert monitor.latest()["scalars"][f"adam_staleness/{layer}"] == pytest.approx(expected, rel=1e-4)
    assert monitor.latest()["scalars"]["adam_staleness/transformer.h.1"] > 2


@pytest.mark.parametrize("when", ["before", "after", "unknown"])
def test_adam_staleness_under_a_schedule_of_beta(when):
    model = Nano()
    optimizer = torch.optim.AdamW(model.parameters())

    def schedule(step):
        optimizer.param_groups[0].update(betas=(0.95 - step / 20, 0.999), lr=1e-3 if when == "unknown" else step / 1e4)

    with Monitor(model, optimizer=optimizer, updates=True, interval=3, strict=True) as monitor:
        for step in range(1, 4):
            optimizer.zero_grad()
            with monitor.step():
                loss_of(model(tokens(seed=step))).backward()
                if when == "before":
                    schedule(step)
                optimizer.step()
                schedule(step)
    if when == "unknown":
        assert "betas changed" in monitor.coverage()["adam_staleness/lm_head"]
    else:
        second = optimizer.state[model.lm_head.weight]["exp_avg_sq"].double() / (1 - 0.999**3)
        expected = (model.lm_head.weight.grad.double() ** 2 / second.clamp(min=1e-16)).mean().sqrt().item()
        assert monitor.latest()["scalars"]["adam_staleness/lm_head"] == pytest.approx(expected, rel=1e-4)
