"""Routers that return their choice as a map or a dispatch mask; and the watch's rest during the experts."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from internal_metrics import Monitor
from internal_metrics.hooks.moe.capacity import beyond_capacity

from ...toys import BareMoe, Nano, tokens

BIAS = torch.tensor([0.0, 0.0, 9.0, 0.0])


class Layer(nn.Module):
    def __init__(self, choose):
        super().__init__()
        torch.manual_seed(0)
        self.router, self.experts = Router(choose), nn.Linear(4, 4)

    def forward(self, x):
        self.router(x.flatten(0, 1))
        return self.experts(x)


class Router(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.weight, self.choose, self.top_k = nn.Parameter(torch.randn(4, 4)), choose, 2

    def forward(self, x):
        return self.choose(x @ self.weight)


def as_map(chosen):
    return F.one_hot(chosen, 4).sum(1).bool()


def biased_with_a_loss(logits):
    chosen = as_map((logits.sigmoid() + BIAS).topk(2).indices)
    logits.softmax(-1).topk(2)  # an auxiliary loss's
    return logits.sigmoid() * chosen, chosen


def threshold(logits):
    return logits.sigmoid() * (logits > 0), logits > 0


def zeros_and_ones(logits):
    gates, chosen = biased_with_a_loss(logits)
    return gates, chosen.long()


def dispatch(logits):
    chosen = as_map(logits.softmax(-1).topk(2).indices)
    place = chosen.cumsum(0) - 1
    mask = (place[..., None] == torch.arange(3)) & chosen[..., None]
    return mask * logits.softmax(-1)[..., None], mask


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("choose", [biased_with_a_loss, threshold, zeros_and_ones, dispatch])
def test_the_choice_in_any_form(choose, compiled):
    layer = Layer(choose)
    x = torch.randn(1, 10, 4)
    torch.compiler.reset()
    model = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer
    with Monitor(model, interval=1, strict=True) as monitor:
        with monitor.step():
            model(x).sum().backward()
        record = monitor.latest()
    logits = x[0].double() @ layer.router.weight.double()
    load = (as_map(logits.topk(2).indices) if choose is dispatch else choose(logits)[1]).sum(0)
    assert record["vectors"]["expert_load/router"] == load.tolist()
    assert record["scalars"]["router_z/router"] == pytest.approx(logits.logsumexp(1).square().mean().item(), rel=1e-5)
    dropped = (load - 3).relu().sum().item() / 20 if choose is dispatch else None
    assert record["scalars"].get("capacity_dropped/router") == dropped


def test_the_last_in_an_experts_queue_are_dropped():
    indices = torch.tensor([[0, 1], [1, 2], [1, 0], [0, 1]])
    assert beyond_capacity(indices, 3, 2).tolist() == [[False, False], [False, False], [True, False], [True, True]]


@pytest.mark.parametrize("experts", [False, True])
def test_experts_run_outside_the_watch_unless_their_outputs_are_wanted(experts):
    model, modes = Nano(layers=1, mlp=BareMoe), []
    moe = model.transformer.h[0].mlp
    for expert in moe.experts:
        expert[0].register_forward_pre_hook(lambda *_: modes.append(torch._C._len_torch_function_stack()))
    with Monitor(model, interval=1, experts=experts, throughput=False, strict=True) as monitor:
        with monitor.step():
            model(tokens()).sum().backward()
            assert not any(expert._forward_pre_hooks for expert in moe.experts)
        assert sum(monitor.latest()["vectors"]["expert_load/transformer.h.0.mlp.gate"]) == 32
    assert modes == [int(experts)] * 4
