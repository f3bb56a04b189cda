"""What a failure of ours costs, what is tried again, and what the user is told."""

# ruff: noqa: PT031 (a whole run gives the warning)

import signal
import threading

import pytest
import torch
from torch import nn

from internal_metrics import Monitor
from internal_metrics.core.collector import Collector
from internal_metrics.metrics.activations import Activations
from internal_metrics.metrics.weights import Weights

from ..injection import left_behind
from ..support import ListSink
from ..toys import Nano, tokens

TAG = "act_rms/transformer.h.0"


def run(monitor, model, count):
    for _ in range(count):
        with monitor.step():
            model(tokens()).square().mean().backward()
        model.zero_grad()


def failing(monkeypatch, owner, name, action, times):
    original, left = getattr(owner, name), iter(range(times))

    def method(*args):
        if next(left, None) is not None:
            action()
        return original(*args)

    monkeypatch.setattr(owner, name, method)


def raiser(error):
    def action(*_):
        raise error

    return action


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("planted"), RuntimeError("DefaultCPUAllocator: can't allocate memory"), MemoryError()],
    ids=["device", "cpu", "python"],
)
def test_a_metric_that_ran_out_of_memory_is_tried_again(error, monkeypatch):
    failing(monkeypatch, Weights, "begin_step", raiser(error), 1)
    model, sink = Nano(), ListSink()
    with pytest.warns(UserWarning, match="tried again") as caught, Monitor(model, interval=3, sinks=[sink]) as monitor:
        run(monitor, model, 2)
        assert "tried again" in monitor.coverage()["weight_rms/lm_head"]
        run(monitor, model, 1)
    assert ["weight_rms/lm_head" in record["scalars"] for record in sink.records] == [False, True]
    assert (len(caught), monitor.coverage()["weight_rms/lm_head"]) == (1, None)


def test_the_pauses_grow_while_it_keeps_failing(monkeypatch):
    tried = []
    monkeypatch.setattr(Weights, "begin_step", lambda self: tried.append(self.context.step) or raiser(MemoryError())())
    model = Nano(layers=1)
    with pytest.warns(UserWarning, match="tried again"), Monitor(model, interval=1) as monitor:
        run(monitor, model, 9)
    assert tried == [1, 2, 4, 8]


@pytest.mark.parametrize("phase", ["begin_step", "end_step", "release", "compute", "state_dict"])
def test_one_metrics_failure_in_any_phase_costs_only_that_metric(phase, monkeypatch):
    monkeypatch.setattr(Weights, phase, raiser(ValueError("planted")))
    model = Nano()
    model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.warns(UserWarning, match="weights failed.*planted"), Monitor(model) as monitor:
        run(monitor, model, 1)
        assert monitor.state_dict()["tokens"] == 16
    assert TAG in monitor.latest()["scalars"]
    assert [alert["kind"] for alert in monitor.latest()["alerts"]] == ["nonfinite"]


@pytest.mark.parametrize("phase", ["begin_step", "end_step", "reduce"])
def test_a_failure_of_the_steps_machinery_costs_only_that_step(phase, monkeypatch):
    failing(monkeypatch, Collector, phase, raiser(torch.OutOfMemoryError("planted")), 1)
    model = Nano()
    with pytest.warns(UserWarning, match="planted"), Monitor(model, interval=2) as monitor:
        run(monitor, model, 2)
    assert (monitor.latest()["step"], monitor.coverage()[TAG]) == (2, None)
    assert monitor.latest()["scalars"].get("tokens/total") == (32 if phase == "reduce" else None)


class Preempted(Exception):
    pass


def unregistering(number, frame):
    signal.signal(number, signal.SIG_DFL)
    raise Preempted


@pytest.mark.parametrize("handler", [raiser(Preempted()), unregistering], ids=["stays", "unregisters"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(Weights, "begin_step"), (Activations, "on_block"), (Collector, "gradients_final"), (Collector, "reduce")],
)
def test_an_exception_from_a_signal_handler_is_the_users(handler, owner, name, monkeypatch):
    failing(monkeypatch, owner, name, lambda: signal.raise_signal(signal.SIGUSR1), 1)
    model, before = Nano(), signal.signal(signal.SIGUSR1, handler)
    try:
        with Monitor(model, interval=1) as monitor:
            with pytest.raises(Preempted):
                run(monitor, model, 1)
            assert not left_behind()
            run(monitor, model, 1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert TAG in monitor.latest()["scalars"]


class OddAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.num_heads, self.proj = heads, nn.Linear(width, width)

    def forward(self, x):
        return self.proj(x)


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        (lambda: Nano(mixer=OddAttention), {}, "attn_logits, attn_lse give nothing at step 1: .*register_attention"),
        (Nano, {"load_balance": True}, "load_balance gives nothing.*no such layer.*register_router"),
    ],
    ids=["unreadable attention", "no router"],
)
def test_a_flag_that_gives_nothing_warns_once(model, fields, words):
    model = model()
    with pytest.warns(UserWarning, match=words) as caught, Monitor(model, interval=1, **fields) as monitor:
        run(monitor, model, 3)
    assert len([warning for warning in caught if "nothing at step" in str(warning.message)]) == 1


def test_that_warning_has_its_reason_although_the_next_step_has_begun():
    model, go_on = Nano(mixer=OddAttention), threading.Event()
    with pytest.warns(UserWarning, match="nothing at step 1: it ran no softmax"), Monitor(model, interval=1) as monitor:
        monitor._run.parts.ranks.worker.submit(lambda: go_on.wait(30))
        run(monitor, model, 1)
        with monitor.step():
            go_on.set()
            monitor.latest()


def test_a_loss_that_runs_the_model_inside_backward():
    """As sentence-transformers' cached losses do: a forward without gradients, and the real one from a hook."""
    model = Nano()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def replay(gradient):
        with torch.enable_grad():
            model(tokens()).backward(gradient)

    with pytest.warns(UserWarning, match="tokens.* nothing at step 1"), Monitor(model) as monitor, monitor.step():
        with torch.no_grad():
            cached = model(tokens())
        cached.requires_grad_().register_hook(replay)
        cached.square().mean().backward()
        optimizer.step()
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double().norm().item()
    assert monitor.latest()["scalars"]["grad_norm/total"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("error:internal-metrics")
@pytest.mark.parametrize("preset", ["standard", "full"])
def test_a_presets_flags_for_layers_that_the_model_lacks_are_silent(preset):
    model = Nano()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Monitor(model, preset=preset, strict=True) as monitor, monitor.step():
        model(tokens()).square().mean().backward()
        optimizer.step()
    assert TAG in monitor.latest()["scalars"]
