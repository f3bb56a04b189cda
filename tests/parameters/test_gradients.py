"""The gradient that each optimizer applied, whenever it steps."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn

from internal_metrics import Monitor
from internal_metrics.parameters import gradients

from ..support import ListSink
from ..toys import Block, Mixer, Nano, tokens


def norm(parameters):
    return math.sqrt(sum(p.grad.to(torch.complex128).abs().square().sum() for p in parameters if p.grad is not None))


def backward(model, seed=0):
    model(tokens(seed=seed)).square().mean().backward()


def total(monitor):
    return monitor.latest()["scalars"].get("grad_norm/total")


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("critic_steps", [1, 2])
def test_two_optimizers(given, critic_steps):
    class Gan(nn.Module):
        def __init__(self):
            super().__init__()
            self.G, self.D = (nn.ModuleList([Block(8, Mixer(8, 2), nn.Linear(8, 8))]) for _ in range(2))

        def forward(self, x, part):
            return getattr(self, part)[0](x)

    model = Gan()
    g, d = torch.optim.Adam(model.G.parameters()), torch.optim.Adam(model.D.parameters())
    with Monitor(model, optimizer=[g, d] if given else None, interval=1, strict=True) as monitor:
        for _ in range(2):
            with monitor.step():
                fake = model(torch.randn(2, 4, 8), "G")
                for _ in range(critic_steps):
                    d.zero_grad()
                    model(fake.detach(), "D").square().mean().backward()
                    applied = norm(model.D.parameters())
                    d.step()
                g.zero_grad()
                model(fake, "D").sum().backward()
                g.step()
    scalars, generator = monitor.latest()["scalars"], norm(model.G.parameters())
    assert norm(model.D.parameters()) > 2 * applied
    found = [scalars[f"grad_norm/{name}"] for name in ("D.0", "G.0", "total")]
    assert found == pytest.approx([applied, generator, math.hypot(applied, generator)], rel=1e-5)


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("least_ndim", [0, 2])
@pytest.mark.parametrize("by_hand", [False, True])
def test_an_optimizer_inside_backward(to_none, least_ndim, by_hand):
    model, used, sink = Nano(), [], ListSink()
    optimizers = {p: torch.optim.SGD([p], 0.01) for p in model.parameters() if p.ndim >= least_ndim}

    def update(parameter):
        used.append(norm([parameter]))
        if by_hand:
            with torch.no_grad():
                parameter.sub_(parameter.grad, alpha=0.01)
        else:
            optimizers[parameter].step()
        optimizers[parameter].zero_grad(set_to_none=to_none)

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    with Monitor(model, interval=1, sinks=[sink], strict=True) as monitor:
        for _ in range(4):
            used.clear()
            with monitor.step():
                backward(model)
                expected = math.hypot(*used, norm(model.parameters()))
                model.zero_grad(set_to_none=to_none)
    assert total(monitor) == (None if by_hand else pytest.approx(expected, rel=1e-5))
    assert ("inside the backward pass" in (monitor.coverage()["grad_norm/total"] or "")) == by_hand
    assert not [alert for record in sink.records for alert in record["alerts"]]


def test_a_hook_that_only_looks_costs_nothing():
    model = Nano()
    model.unused = nn.Parameter(torch.ones(3))
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: None)
    with Monitor(model, strict=True) as monitor, monitor.step():
        backward(model), backward(model, 1)
    assert total(monitor) == pytest.approx(norm(model.parameters()), rel=1e-5)


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("how", ["assigned", "some inputs", "with a penalty"])
def test_gradients_from_autograd_grad_or_for_some_inputs(how, to_none):
    model = Nano()
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, 0.01)
    with Monitor(model, interval=1, strict=True) as monitor:
        for _ in range(2):
            with monitor.step():
                loss = model(tokens()).square().mean()
                if how == "assigned":
                    for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                        parameter.grad = grad
                elif how == "some inputs":
                    loss.backward(inputs=parameters[3:])
                else:
                    (slope,) = torch.autograd.grad(loss, parameters[-1], create_graph=True)
                    (loss + slope.square().sum()).backward()
                expected = norm(parameters)
                for parameter in parameters[3:] if how != "assigned" else ():
                    parameter.grad.mul_(0.5)
                optimizer.step()
                optimizer.zero_grad(set_to_none=to_none)
    assert total(monitor) == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:internal-metrics")
@pytest.mark.parametrize("in_turns", [False, True])
def test_parts_that_are_called_by_themselves(in_turns):
    model = nn.ModuleDict({"G": nn.Linear(4, 8), "D": nn.Linear(8, 1)})
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.01) for name, part in model.items()}
    with Monitor(model, optimizer=list(optimizers.values()), interval=1, checks=False, strict=True) as monitor:
        for step in range(4):
            applied = {}
            with monitor.step():
                for name in "DG"[step % 2] if in_turns else "DG":
                    optimizers[name].zero_grad()
                    fake = model.G(torch.randn(16, 4))
                    model.D(fake.detach() if name == "D" else fake).square().mean().backward()
                    applied[f"grad_norm/{name}"] = norm(model[name].parameters())
                    optimizers[name].step()
            found = {tag: value for tag, value in monitor.latest()["scalars"].items() if tag.startswith("grad_norm/")}
            assert found == pytest.approx(applied | {"grad_norm/total": math.hypot(*applied.values())}, rel=1e-5)
    assert ("did not step" in (monitor.coverage()["grad_norm/D"] or "")) == in_turns


def test_a_penalty_on_the_weights_counts_and_another_models_backward_does_not():
    model, other, code = Nano(), nn.Linear(2, 1), torch.autograd.backward.__code__
    with Monitor(model, strict=True) as monitor, monitor.step():
        backward(model)
        model.lm_head.weight.square().sum().backward()
        expected = norm(model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        other(torch.ones(2)).backward()
    assert total(monitor) == pytest.approx(expected, rel=1e-5)
    assert torch.autograd.backward.__code__ is code


def test_an_optimizer_that_is_replaced_is_followed_and_freed():
    model = Nano()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    old = weakref.ref(optimizer)
    with Monitor(model, optimizer=optimizer, interval=4, preset="full", strict=True) as monitor:
        for step in range(1, 5):
            optimizer = torch.optim.AdamW(model.parameters(), 1e-4) if step == 3 else optimizer
            with monitor.step():
                backward(model)
                optimizer.step()
                optimizer.zero_grad()
        assert monitor.latest()["history"]["lr"] == [1e-3, 1e-4, 1e-4]
        gc.collect()
        assert old() is None


def test_the_rate_is_that_of_the_optimizer_that_steps():
    model = Nano()
    optimizers = [torch.optim.SGD(model.parameters(), rate) for rate in (0.01, 0.02)]
    with Monitor(model, optimizer=optimizers, strict=True) as monitor, monitor.step():
        backward(model)
        optimizers[1].step()
    assert monitor.latest()["history"]["lr"] == [0.02]


def test_complex_parameters():
    class Spectral(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(width, dtype=torch.cfloat))

        def forward(self, x):
            return torch.fft.irfft(torch.fft.rfft(x, dim=1) * self.weight.conj() * 1j, n=x.shape[1], dim=1)

    model = Nano(mlp=Spectral)
    weight = model.transformer.h[0].mlp.weight
    with Monitor(model, preset="full", strict=True) as monitor, monitor.step():
        backward(model)
    scalars = monitor.latest()["scalars"]
    assert scalars["grad_norm/total"] == pytest.approx(norm(model.parameters()), rel=1e-5)
    assert scalars["weight_rms/transformer.h.0.mlp"] == pytest.approx(weight.abs().square().mean().sqrt().item())


@pytest.mark.filterwarnings("ignore:internal-metrics")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [4, 4096])
def test_huge_but_finite_weights_and_gradients(dtype, size):
    model = nn.Sequential(nn.Linear(size, 1, bias=False)).to(dtype)
    nn.init.constant_(model[0].weight, 2.0**100)
    with Monitor(model, strict=True) as monitor, monitor.step():
        model[0].weight.grad = torch.full_like(model[0].weight, 2.0**90)
        monitor.read_gradients()
    scalars = monitor.latest()["scalars"]
    assert (scalars["weight_rms/0"], scalars["grad_rms/0"]) == pytest.approx((2.0**100, 2.0**90))
    assert not monitor.latest()["alerts"]


@pytest.mark.parametrize("then", ["clips", "steps", "nothing", "clips by hand", "clears"])
def test_many_parameters_are_read_once_a_step_unless_the_loop_changes_them(then, monkeypatch):
    monkeypatch.setattr(gradients, "MANY_PARAMETERS", 8)
    monkeypatch.setattr(gradients, "_SPOT_CHECKS", 4)
    reads, read = [], gradients.StepGradients.read
    monkeypatch.setattr(gradients.StepGradients, "read", lambda self: reads.append(1) or read(self))
    model, found = Nano(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Monitor(model, interval=1, strict=True) as monitor:
        for _ in range(2):
            reads.clear()
            model.zero_grad()
            with monitor.step():
                for seed in range(3):
                    backward(model, seed)
                expected = norm(model.parameters())
                if then == "clips":
                    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
                for parameter in model.parameters() if then == "clips by hand" else ():
                    parameter.grad.data.mul_(0.5)
                if then == "clears":
                    model.zero_grad()
                if then != "nothing":
                    optimizer.step()
            found.append((total(monitor) and round(total(monitor) / expected, 4), len(reads)))
    assert found == ([(None, 1), (1, 3)] if then in ("clips by hand", "clears") else [(1, 1)] * 2)


@pytest.mark.parametrize("factor", [1.0, 2.0])
@pytest.mark.parametrize("logged_at", [1, 3, 4])
def test_the_trainers_own_norm_is_compared(factor, logged_at, recwarn):
    model = Nano()
    with Monitor(model, interval=4) as monitor:
        for step in range(1, 5):
            model.zero_grad()
            with monitor.step():
                backward(model, step)
            if step >= logged_at:
                monitor.log_from_trainer({"grad_norm": factor * norm(model.parameters())})
    said = [str(warning.message) for warning in recwarn if "the trainer's" in str(warning.message)]
    assert [f"at step {logged_at} " in text for text in said] == [True] * (factor != 1)
