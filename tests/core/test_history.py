"""The history of every step, in an own loop."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from internal_metrics import Monitor, load_history, load_run
from internal_metrics.metrics import clock
from internal_metrics.signals import table
from internal_metrics.sinks import JsonlSink

from ..support import ListSink, build, padded
from ..toys import Nano, tokens


@pytest.fixture
def time(monkeypatch):
    """A clock that moves only when the test says so."""

    class Time:
        now = 0.0
        perf_counter = classmethod(lambda cls: cls.now)

    monkeypatch.setattr(clock, "time", Time)
    return Time


def norm_of(model):
    return math.sqrt(sum(p.grad.double().square().sum() for p in model.parameters() if p.grad is not None))


def step_of(monitor, model, **logged):
    with monitor.step():
        model(tokens()).square().mean().backward()
        for name, value in logged.items():
            monitor.log(name, value)
    model.zero_grad()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_step_with_accumulation_clipping_and_a_schedule(compiled, tmp_path):
    torch._dynamo.reset()
    model, sink, expected = build("llama", num_hidden_layers=1, use_cache=False), ListSink(), []
    run = torch.compile(lambda **batch: model(**batch), fullgraph=True, backend="aot_eager") if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with Monitor(model, optimizer=optimizer, sinks=[sink, JsonlSink(tmp_path)], interval=3, strict=True) as monitor:
        for step in range(1, 9):
            with monitor.step():
                losses = [run(**padded([9, step], seed=seed)).loss for seed in (step, -step)]
                for loss in losses:
                    (loss / 2).backward()
                expected.append((step, sum(losses).item() / 2, norm_of(model), 0.1 / step, 2 * (9 + step)))
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.param_groups[0]["lr"] = 0.1 / step
                optimizer.step()
                optimizer.zero_grad()
    assert [record["history"]["step"] for record in sink.records] == [[1], [2, 3], [4, 5, 6]]
    history = load_history(tmp_path)
    for name, values in zip(("step", "loss", "grad_norm", "lr", "tokens"), zip(*expected, strict=True), strict=True):
        assert list(history[name]) == pytest.approx(values, rel=1e-5)


def test_whose_loss_is_taken():
    model, batch = build("llama", num_hidden_layers=1), padded([6])
    with Monitor(model, interval=4, preset="light") as monitor:
        for step in range(4):
            with monitor.step():
                own = model(**batch, return_dict=step != 1)[0].item()
                for value in (torch.tensor([1.0]), 2) if step >= 2 else ():
                    monitor.log("loss", value)
                if step == 3:
                    monitor.log_from_trainer({"loss": 7.0})
    assert monitor.latest()["history"]["loss"] == pytest.approx([own, 1.5, 7])
    assert "grad_norm" not in monitor.latest()["history"]


@pytest.mark.parametrize("in_tuple", [False, True])
def test_an_unnamed_number_is_not_the_loss_without_labels(in_tuple):
    class WithPenalty(Nano):
        def forward(self, idx):
            logits = super().forward(idx)
            return (logits, logits.mean()) if in_tuple else logits.mean()

    model = WithPenalty()
    with Monitor(model) as monitor, monitor.step():
        model(tokens())
    assert "loss" not in monitor.latest()["history"]


def test_logged_numbers_are_copied_and_gaps_are_nan():
    model, reused = Nano(), torch.zeros(())
    with Monitor(model, interval=4) as monitor:
        for step in range(1, 5):
            step_of(monitor, model, a=reused.fill_(step), **({"b": np.float32(0.5)} if step == 3 else {}))
    history = monitor.latest()["history"]
    assert (history["a"], history["b"]) == ([2, 3, 4], pytest.approx([math.nan, 0.5, math.nan], nan_ok=True))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("a", torch.ones(3), r"shape \[3\]. Log its .mean"),
        ("a", np.ones((2, 1)), r"shape \[2, 1\]"),
        ("a", "1.5", "one real number"),
        ("a", None, "one real number"),
        ("a", torch.tensor(1j), "one real number"),
        ("step", 1, "other than 'step'"),
        (1.5, "loss", "a name first"),
    ],
)
def test_log_refuses(name, value, message):
    with Monitor(Nano()) as monitor:
        with monitor.step(), pytest.raises((TypeError, ValueError), match=message):
            monitor.log(name, value)
        with pytest.raises(RuntimeError, match="inside a step"):
            monitor.log("loss", 1.0)


def test_a_trainers_later_numbers_reach_their_step(tmp_path):
    model = Nano()
    with Monitor(model, sinks=[JsonlSink(tmp_path)], interval=3) as monitor:
        for step in range(1, 5):
            step_of(monitor, model)
            monitor.log_from_trainer({"eval_loss": torch.tensor(step / 2), "tokens": -1, "loss": 9, "name": "text"})
    history = load_history(tmp_path)
    assert (list(history["eval_loss"]), list(history["tokens"])) == ([0.5, 1, 1.5, 2], [16] * 4)
    assert "name" not in history
    assert 9 not in history["loss"]


def test_throughput_is_the_mean_with_loading_and_without_evaluation_or_saving(time):
    model = Nano()
    with Monitor(model, interval=6, peak_tflops=1) as monitor:
        for step in range(1, 7):
            time.now += 3  # the loader
            with monitor.step():
                model(tokens(rows=step)).sum().backward()
                time.now += 1
            if step == 1:
                first = monitor.latest()["scalars"]
            elif step == 2:
                model.eval()(tokens())
                model.train()
            elif step == 3:
                monitor.state_dict()
            time.now += 100 * (step in (2, 3, 4))
            if step == 4:
                monitor.restart_clock()
    record = monitor.latest()
    assert record["history"]["seconds"] == [4, 1, 1, 4, 4]
    assert record["history"]["wait_seconds"] == pytest.approx([3, math.nan, math.nan, 3, 3], nan_ok=True)
    speed = {tag.removeprefix("throughput/"): value for tag, value in record["scalars"].items()}
    assert (speed["step_seconds"], speed["samples_per_second"], speed["tokens_per_second"]) == (
        14 / 5,
        20 / 14,
        160 / 14,
    )
    assert speed["tflops"] == pytest.approx(first["throughput/tflops"] * 20 / 14)


@pytest.mark.filterwarnings("ignore:.*found no attention")
def test_samples_per_second_without_tokens(time):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3))
    with Monitor(model) as monitor, monitor.step():
        model(torch.ones(5, 3, 8, 8)).sum().backward()
        time.now += 2
    assert monitor.latest()["scalars"]["throughput/samples_per_second"] == 2.5
    assert "tokens" not in monitor.latest()["history"]


def test_a_resume_between_samples_loses_no_step_and_samples_the_next(tmp_path):
    model = Nano()
    with Monitor(model, sinks=[JsonlSink(tmp_path)], interval=5) as monitor:
        for step in range(1, 13):
            step_of(monitor, model, loss=step)
            if step == 7:
                state = json.dumps(monitor.state_dict())
        assert monitor.latest()["history"]["step"] == [6, 7, 8, 9, 10]
    with Monitor(model, sinks=[JsonlSink(tmp_path)], interval=5) as monitor:
        monitor.load_state_dict(json.loads(state))
        for step in range(8, 11):
            step_of(monitor, model, loss=step + 0.5)
    assert [record["step"] for record in load_run(tmp_path)] == [1, 5, 8, 10]
    assert list(load_history(tmp_path)["loss"]) == [*range(1, 8), 8.5, 9.5, 10.5]


def test_the_window_is_bounded_at_any_interval(monkeypatch):
    monkeypatch.setattr(table, "DETAILED_STEPS", 4)
    monkeypatch.setattr(table, "MOST_STEPS", 20)
    model, seen = Nano(layers=1), []
    with Monitor(model, interval=50, strict=True) as monitor:
        for step in range(1, 51):
            with monitor.step():
                (model(tokens()).square().mean() * step).backward()
                monitor.log("loss", torch.tensor(float(step)))
            seen.append(norm_of(model))
            model.zero_grad()
    history = monitor.latest()["history"]
    assert 16 < len(history["step"]) <= 20
    assert history["step"] == history["loss"] == list(range(51 - len(history["step"]), 51))
    assert history["grad_norm"] == pytest.approx(seen[-len(history["step"]) :], rel=1e-5)
    assert monitor.latest()["scalars"]["tokens/total"] == 800


def test_a_layer_unfrozen_between_samples_counts_at_once():
    model, norms = Nano(), []
    model.lm_head.requires_grad_(False)
    with Monitor(model, interval=4) as monitor:
        for step in range(1, 5):
            model.lm_head.requires_grad_(step >= 3)
            with monitor.step():
                model(tokens()).square().mean().backward()
            norms.append(norm_of(model))
            model.zero_grad()
    assert monitor.latest()["history"]["grad_norm"] == pytest.approx(norms[1:], rel=1e-5)


@pytest.mark.parametrize("replayed", [(3,), (3, 4, 5)])
def test_a_replayed_step_is_never_undercounted(replayed):
    """As from a CUDA graph: the gradients appear without any Python of the model running."""
    model, other = Nano(), Nano()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def train(step):
        running = other if step in replayed else model
        loss = F.cross_entropy(running(tokens()).flatten(0, 1), tokens().flatten())
        for parameter, grad in zip(model.parameters(), torch.autograd.grad(loss, running.parameters()), strict=True):
            parameter.grad = grad
        optimizer.step()

    with Monitor(model, optimizer=optimizer, interval=5) as monitor, pytest.warns(UserWarning, match="CUDA graph"):
        [monitor.begin_step() or train(step) or monitor.end_step() for step in range(1, 6)]
    record, coverage = monitor.latest(), monitor.coverage()
    assert not {"tokens/total", "throughput/tokens_per_second"} & set(record["scalars"])
    assert coverage["tokens/total"]
    assert [math.isnan(count) for count in record["history"]["tokens"]] == [step in replayed for step in range(2, 6)]
    assert record["history"]["grad_norm"][1] == pytest.approx(norm_of(model), rel=1e-5)
    assert ("CUDA graph" in (coverage["act_rms/lm_head"] or "")) == (5 in replayed)


def test_an_alert_on_closing_is_not_repeated_by_a_resume(tmp_path):
    model, state = Nano(layers=1), {"step": 0}
    for steps in (range(1, 48), range(48, 61)):
        with Monitor(model, sinks=[JsonlSink(tmp_path / "run.jsonl")]) as monitor:
            monitor.load_state_dict(state)
            for step in steps:
                step_of(monitor, model, loss=9.0 if 43 <= step <= 47 else 1 + step % 3 / 100)
            state = monitor.state_dict()
    alerts = [alert for record in load_run(tmp_path) for alert in record["alerts"] if alert["kind"] != "slowdown"]
    assert [(alert["kind"], alert["since"]) for alert in alerts] == [("loss_spike", 43)]
