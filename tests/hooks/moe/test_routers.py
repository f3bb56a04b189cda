"""Routers and experts."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from internal_metrics import RouterOutput, register_router
from internal_metrics.runfile.nonfinite import unused_experts

from ...reference import mismatches, router_tags
from ...support import build, checkpointed, measure, padded
from ...toys import BareMoe, Nano, tokens


def load(record):
    return next(value for tag, value in record["vectors"].items() if tag.startswith("expert_load/"))


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_recomputation_is_not_counted(reentrant):
    model = build("mixtral")
    assert sum(load(measure(model if reentrant is None else checkpointed(model, reentrant), padded([8]))[0])) == 16


@pytest.mark.parametrize("side", ["left", "right"])
def test_pads_are_not_counted(side):
    assert sum(load(measure(build("mixtral"), padded([5], side, width=8))[0])) == 10


def test_a_correction_bias_decides():
    model = build("deepseek_v3")
    model.model.layers[1].mlp.gate.e_score_correction_bias[3] = 100
    assert load(measure(model, padded([8, 8]))[0])[3] == 16


class Fixed(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate, self.experts = gate, nn.ModuleList(nn.Linear(2, 2) for _ in range(4))

    def forward(self, x):
        self.gate(x.flatten(0, 1))
        return self.experts[0](x)


class Gate(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(torch.tensor([0.7, 0.1, 0.1, 0.1]).expand(len(x), 4), torch.zeros(len(x), 1).long())


@pytest.mark.parametrize("form", ["logits", "softmax", "probabilities", "RouterOutput"])
def test_logits_or_probabilities(form):
    function = {
        "logits": lambda p, chosen: (p.log() + 2, p[:, :1], chosen),
        "softmax": lambda p, chosen: ((p.log() + 2).softmax(-1), p[:, :1], chosen),
        "probabilities": lambda p, chosen: (p, p[:, :1], chosen),
        "RouterOutput": lambda p, chosen: RouterOutput(logits=p.log() + 2, indices=chosen),
    }[form]
    record, coverage = measure(Fixed(Gate(function)), torch.ones(1, 6, 2), capacity_factor=2.0)
    assert record["scalars"]["router_entropy/gate"] == pytest.approx(0.9404, abs=1e-4)
    assert [record["scalars"][f"{name}/gate"] for name in ("maxvio", "drop_ratio", "dead_experts")] == [3, 0.5, 3]
    if form == "probabilities":
        assert "probabilities" in coverage["router_z/gate"]
    else:
        assert record["scalars"]["router_z/gate"] == pytest.approx(4)


def test_an_unreadable_router_is_absent_until_it_is_registered():
    class Odd(Gate):
        pass

    model = Fixed(Odd(lambda p, chosen: (p.log().T, chosen.T.tolist())))
    assert "register_router" in measure(model, torch.ones(1, 6, 2))[1]["maxvio/gate"]
    register_router(Odd, lambda module, args, out: RouterOutput(logits=out[0].T, indices=torch.tensor(out[1]).T))
    assert load(measure(model, torch.ones(1, 6, 2))[0]) == [6, 0, 0, 0]
    register_router(Odd, lambda module, args, out: RouterOutput(logits=out[0].T, indices=out[0]))
    with pytest.raises(ValueError, match="integer indices"):
        measure(model, torch.ones(1, 6, 2))
    with pytest.raises(TypeError, match="class and a function"):
        register_router(model.gate, print)


def expert_tags(name, outputs):
    rms = torch.stack([rows.square().mean().sqrt() for rows in outputs])
    used = rms[~rms.isnan()]
    ratios = {"max": used.max() / used.quantile(0.5), "min": used.min() / used.quantile(0.5)}
    return {f"expert_act_rms/{name}": rms.tolist()} | {
        f"expert_act_{k}_ratio/{name}": v.item() for k, v in ratios.items()
    }


def test_a_bare_gate_and_a_list_of_experts():
    model = Nano(mlp=BareMoe)
    model.transformer.h[1].mlp.correction[:2] = torch.tensor([0.2, -5.0])
    wide, inputs = copy.deepcopy(model).double(), []
    moe = wide.transformer.h[1].mlp
    moe.register_forward_pre_hook(lambda _, args: inputs.append(args[0].flatten(0, 1)))
    wide(tokens())
    logits = moe.gate(inputs[0])
    chosen = (logits.softmax(-1) + moe.correction).topk(2).indices
    outputs = [expert(inputs[0][(chosen == number).any(1)]) for number, expert in enumerate(moe.experts)]
    name = "transformer.h.1.mlp.gate"
    assert not mismatches(measure(model, tokens())[0], router_tags(name, logits, chosen) | expert_tags(name, outputs))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_expert_outputs(name, implementation):
    model, batch, calls = build(name, initializer_range=0.1), padded([9, 4]), []
    experts = model.model.layers[2].mlp.experts if hasattr(model.model.layers[2], "mlp") else None
    if not hasattr(experts, "gate_up_proj"):
        pytest.skip("this transformers has lists of experts")
    model.config._experts_implementation = implementation
    experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    record, _ = measure(model, batch)
    real = batch["attention_mask"].flatten().bool()
    x, chosen, outputs = calls[0][0][real].double(), calls[0][1][real], []
    for number in range(8):
        gate, up = (x[(chosen == number).any(1)] @ experts.gate_up_proj[number].double().T).chunk(2, -1)
        outputs.append((F.silu(gate) * up) @ experts.down_proj[number].double().T)
    assert not mismatches(record, expert_tags("model.layers.2.mlp.gate", outputs))


def test_tokens_really_dropped():
    record, _ = measure(build("switch_transformers", expert_capacity=1), padded([16, 16]))
    dropped = [value for tag, value in record["scalars"].items() if tag.startswith("capacity_dropped/")]
    assert dropped
    assert all(0.5 <= value < 1 for value in dropped)  # 8 experts have room for 8 of a row's 16 tokens


def _dense(logits, weights, chosen):
    return torch.zeros_like(logits).scatter(1, chosen, weights)


def _megatron(logits):
    values, chosen = logits.topk(2)
    return _dense(logits, values.softmax(-1), chosen), _dense(logits, 1.0, chosen).bool()


def _one_more_than_k(logits):
    values, chosen = logits.topk(3, dim=1)
    return _dense(logits, values[:, :2].softmax(1), chosen[:, :2])


@pytest.mark.parametrize(
    "choose",
    [
        _megatron,
        _one_more_than_k,
        lambda logits: logits.softmax(-1).topk(2),
        lambda logits: (logits.sigmoid() + 1).topk(2),
    ],
)
def test_routers_that_do_not_return_their_logits(choose):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(1, 9, 2), torch.randn(2, 4), torch.randn(4)

    class Router(nn.Module):
        def forward(self, x):
            logits = (x @ weight + bias) / 4
            x @ -weight  # another product of the same width, as for noise
            return choose(logits)

    logits = (x[0].double() @ weight.double() + bias) / 4
    assert not mismatches(measure(Fixed(Router()), x)[0], router_tags("gate", logits, logits.topk(2).indices))


@pytest.mark.parametrize("name", ["longcat_flash", "zaya"])
def test_an_expert_that_computes_nothing_has_no_output(name):
    """Its tokens go through a real expert, whose output for them gets a weight of 0."""
    model, batch = build(name), padded([30, 20])
    layer, router = next((path, part) for path, part in model.named_modules() if type(part).__name__.endswith("Router"))
    experts = model.get_submodule(layer.rpartition(".")[0]).experts
    if not hasattr(experts, "gate_up_proj"):
        pytest.skip("this transformers has lists of experts")
    if name == "zaya":
        router.balancing_biases.zero_()  # which begin by ruling the skip expert out
        nn.init.normal_(router.router_mlp.out_proj.weight, std=10)
    seen = []
    experts.register_forward_pre_hook(lambda _, args: seen.extend(args))
    record, _ = measure(model, batch)
    real = batch["attention_mask"].flatten().bool()
    hidden, chosen, weights = (tensor.detach()[real] for tensor in seen)
    outputs, count = [], len(experts.gate_up_proj)
    for number, (first, second) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        served = hidden[((chosen == number) & (weights != 0)).any(1)].double()
        gate, up = F.linear(served, first.double()).chunk(2, -1)
        outputs.append(F.linear(F.silu(gate) * up, second.double()))
    idle = record["vectors"][f"expert_load/{layer}"][count:]
    assert sum(idle) > 0
    assert not mismatches(record, expert_tags(layer, outputs + [hidden[:0].double()] * len(idle)))
    assert unused_experts(record, f"expert_act_rms/{layer}") >= set(range(count, count + len(idle)))
