"""Right names and numbers for models and optimizers that are not the usual ones."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map
from transformers.optimization import Adafactor, AdafactorSchedule

from internal_metrics import Monitor
from tests.support import ListSink

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics")
QUIET = ["slowdown", "data_stall"]


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.patch_embed = nn.LayerNorm(8), nn.Conv2d(3, 8, 4, 4)
        self.position, self.mask_token = nn.Parameter(torch.randn(4, 8)), nn.Parameter(torch.ones(8))
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(8, 10)

    def forward(self, images):
        hidden = self.patch_embed(images).flatten(2).mT + self.position + 0 * self.mask_token
        return self.head(self.norm(self.blocks(hidden)).mean(1))


def train(model, optimizers, steps=1, batch=lambda: torch.randn(4, 3, 8, 8), before=None, after=None, **fields):
    optimizers, sink = optimizers if isinstance(optimizers, list) else [optimizers], ListSink()
    with Monitor(model, optimizer=optimizers, sinks=[sink], strict=True, mute=QUIET, **fields) as monitor:
        for step in range(1, steps + 1):
            model.zero_grad()
            if before:
                before(step)
            with monitor.step():
                (model(batch()) - 1).square().mean().backward()
                for optimizer in optimizers:
                    optimizer.step()
                if after:
                    after()
    return sink.records


def alerts_of(records):
    return [(alert["kind"], alert["layer"]) for record in records for alert in record["alerts"]]


def test_every_parameter_has_a_place():
    model = Vit()
    records = train(model, torch.optim.AdamW(model.parameters()), 8, interval=1)
    places = ["norm", "patch_embed", "position", "mask_token", "blocks.0", "blocks.1", "head"]
    for place in places:
        grads = [p.grad.double() for name, p in model.named_parameters() if f"{name}.".startswith(f"{place}.")]
        expected = sum(grad.square().sum() for grad in grads).sqrt().item()
        assert records[-1]["scalars"][f"grad_norm/{place}"] == pytest.approx(expected, rel=1e-5)
    assert "weight_rms/patch_embed" in records[-1]["scalars"]
    assert "grad_vanishing" not in dict(alerts_of(records))


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("patch_embed.weight", "patch_embed"),
        ("position", "position"),
        ("norm.bias", "norm"),
        ("blocks.1.linear1.bias", "blocks.1"),
    ],
)
def test_a_nan_weight_names_its_place(name, place):
    model = Vit()

    def spoil(step):
        if step == 3:
            model.get_parameter(name).data.view(-1)[0] = math.nan

    assert alerts_of(train(model, torch.optim.AdamW(model.parameters()), 10, before=spoil)) == [("nonfinite", place)]


def test_fabric_is_unwrapped():
    from lightning.fabric import Fabric

    model = Vit()
    bare = train(twin := copy.deepcopy(model), torch.optim.SGD(twin.parameters()))
    wrapped = train(Fabric(accelerator="cpu", devices=1).setup(model), torch.optim.SGD(model.parameters()))
    assert wrapped[0]["scalars"].keys() == bare[0]["scalars"].keys()


class Lstm(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(32, 8), nn.LSTM(8, 8, batch_first=batch_first), nn.Linear(8, 32)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


@pytest.mark.parametrize("batch_first", [False, True])
def test_rows_are_named_only_where_they_are_known(batch_first):
    model, ids = Lstm(batch_first), torch.zeros(7, 4, dtype=torch.long)
    ids[5, 2], model.embed.weight.data[31] = 31, math.nan
    (record,) = train(model, torch.optim.SGD(model.parameters()), batch=lambda: ids)
    assert record["alerts"][0]["row"] == (5 if batch_first else None)
    assert ("throughput/samples_per_second" in record["scalars"]) == batch_first
    assert record["scalars"]["tokens/step"] == 28


def test_channels_are_no_tokens():
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU(), nn.Conv1d(8, 2, 3))
    (record,) = train(model, torch.optim.SGD(model.parameters()), batch=lambda: torch.randn(4, 3, 50))
    assert "tokens/step" not in record["scalars"]
    assert "tokens" not in record["history"]
    assert record["scalars"]["act_rms/0"] > 0


class ScheduleFree(torch.optim.SGD):
    """As `schedulefree`'s optimizers keep their warm-up: in the group, with `lr` left at its peak."""

    def __init__(self, parameters):
        super().__init__([{"params": list(parameters), "k": 0, "weight_lr_power": 2.0, "scheduled_lr": 0.0}], 1e-3)

    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            group["scheduled_lr"] = group["lr"] * group["k"] / 100


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda own: torch.optim.Adafactor(own, lr=0.5), 6**-0.5),
        (lambda own: torch.optim.Adafactor(own, lr=0.1), 0.1),
        (lambda own: Adafactor(own, lr=None), 1e-2),
        (lambda own: Adafactor(own, lr=None, warmup_init=True), 6e-6),
        (lambda own: Adafactor(own, lr=3e-3, relative_step=False, scale_parameter=False), 3e-3),
        (ScheduleFree, 6e-5),
    ],
)
def test_the_learning_rate_is_the_one_applied(build, expected):
    model = nn.Linear(4, 4)
    optimizer = build(model.parameters())
    schedule = AdafactorSchedule(optimizer).step if optimizer.param_groups[0].get("relative_step") else None
    records = train(model, optimizer, 6, lambda: torch.randn(2, 4), after=schedule, interval=6)
    assert records[-1]["history"]["lr"][-1] == pytest.approx(expected)


def test_muon_beside_adamw():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))
    for parameter in model.parameters():  # between Adam's epsilon and Muon's
        parameter.register_hook(lambda grad: grad * (5e-8 / grad.square().mean().sqrt()))
    biases = [{"params": [block[0].bias]} for block in model]
    optimizers = [torch.optim.Muon([block[0].weight for block in model], 0.02), torch.optim.AdamW(biases, 1e-3)]
    records = train(model, optimizers, 10, lambda: torch.randn(4, 8), interval=1)
    rates = {name: values for name, values in records[-1]["history"].items() if name.startswith("lr")}
    assert rates == {"lr": [0.02], "lr/group_1": [1e-3]}
    assert "grad_vanishing" not in dict(alerts_of(records))


class Wrapped(torch.Tensor):
    """A weight inside a tensor subclass, as torchao's float8 all-gather keeps it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        args, kwargs = tree_map(lambda value: value.inner if isinstance(value, cls) else value, (args, kwargs or {}))
        return cls(func(*args)) if func is torch.ops.aten.detach.default else func(*args, **kwargs)


def test_weights_that_cannot_be_sampled_have_no_lost_updates():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[0].weight = nn.Parameter(Wrapped(model[0].weight.detach()))
    (record,) = train(model, torch.optim.SGD(model.parameters(), 0.1), batch=lambda: torch.randn(4, 8), updates=True)
    assert {tag: value for tag, value in record["scalars"].items() if tag.startswith("lost_")} == {"lost_updates/1": 0}
