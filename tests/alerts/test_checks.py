"""Failures that raise no error, planted in real runs of one process, and healthy runs that look like them."""

import json
import math
import warnings

import pytest
import torch
from torch import nn

from internal_metrics import Finding, MetricsConfig, Monitor
from internal_metrics.alerts import AlertEngine, StepFacts
from internal_metrics.checks.rules import ALL_RULES
from internal_metrics.metrics import clock
from internal_metrics.steps import Step
from internal_metrics.steps.given import Given
from internal_metrics.steps.inputs import LargestLabel

from ..support import ListSink
from ..toys import Nano, tokens
from .silent import Labelled, Time, nan_in_backward


@pytest.fixture(autouse=True)
def _fake_clock(monkeypatch):
    monkeypatch.setattr(clock, "time", Time)


def train(model, steps, *, before=lambda step: None, masked=(), scaler=None, run=None, seed=0, **fields):
    """Gives the alerts, the notes and the monitor."""
    optimizer, sink = torch.optim.AdamW(model.parameters(), 1e-3), ListSink()
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with Monitor(model, optimizer=optimizer, scaler=scaler, sinks=[sink], strict=True, **fields) as monitor:
        for step in range(1, steps + 1):
            before(step)
            ids = tokens(seed=seed + step)
            with monitor.step():
                labels = torch.full_like(ids, -100) if step in masked else ids.roll(-1, 1)
                scaler.scale((run or model)(ids, labels)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    alerts, notes = ([one for record in sink.records for one in record[name]] for name in ("alerts", "notes"))
    return alerts, notes, monitor


def brief(found, *fields):
    return [tuple(one[name] for name in ("kind", *(fields or ("step", "since")))) for one in found]


def judge(steps, *, resume=False, **facts):
    """The alerts of made-up steps, with a record for every tenth."""
    engine, alerts = AlertEngine(MetricsConfig(strict=True), built_in=ALL_RULES), []
    for start in range(0, len(steps), 10):
        window = steps[start : start + 10]
        record = {"step": window[-1].number, "scalars": {}, "vectors": {}, "alerts": []}
        alerts += engine.check(record, StepFacts(steps=window, **facts))
        engine.raise_pending()
        if resume:
            state, engine = (
                json.dumps(engine.state_dict(), allow_nan=False),
                AlertEngine(MetricsConfig(strict=True), built_in=ALL_RULES),
            )
            engine.load_state_dict(json.loads(state))
    return alerts


@pytest.mark.parametrize(("summed", "interval"), [(True, 10), (False, 10), (False, 1)])
def test_no_labels_is_the_only_thing_said(summed, interval):
    alerts, notes, monitor = train(Labelled(summed), 40, masked=range(41), interval=interval)
    assert (brief(alerts), notes) == ([("no_labels", 10, 1)], [])
    assert monitor.coverage()["checks/no_labels"] is None


def test_no_labels_in_a_compiled_run_that_ends_early():
    torch._dynamo.reset()
    model = Labelled(layers=1)
    run = torch.compile(lambda *batch: model(*batch), backend="eager", fullgraph=True)
    assert brief(train(model, 4, masked=range(5), run=run)[0]) == [("no_labels", 4, 1)]


def test_labels_that_end_in_mid_run():
    assert brief(train(Labelled(), 30, masked=range(14, 31))[0]) == [("no_labels", 23, 14)]


def test_a_symptom_waits_for_a_cause_only_while_that_is_undecided():
    alerts, notes, _ = train(Labelled(), 20, masked=(9, 10, 11))
    assert not alerts
    assert ("nonfinite", 9, 9) in brief(notes)


def test_one_micro_batch_with_labels_is_enough():
    model = Labelled(summed=True)
    alerts, _, _ = train(model, 20, run=lambda ids, labels: model(ids, labels) + model(ids, labels * 0 - 100))
    assert not alerts


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_whose_labels_have_gaps_needs_a_longer_one(resume):
    def steps(masked, label=-100):
        made = [Step(n, {"loss": 2.0, "grad_norm": 1.0}) for n in range(1, 81)]
        for step in made:
            step.add_fact(LargestLabel(label if step.number in masked else 5))
        return made

    assert not judge(steps({3, 4, *range(20, 35)}), resume=resume)
    assert brief(judge(steps({3, 4, *range(20, 81)}), resume=resume)) == [("no_labels", 39, 20)]
    assert not judge(steps(range(81), label=-1), resume=resume)


@pytest.mark.parametrize(("start", "tied", "step"), [(1, False, 25), (12, True, 25)])
def test_a_scaler_that_keeps_skipping(start, tied, step):
    model = Labelled(layers=3)
    if tied:
        model.lm_head[1].weight = model.transformer.wte.weight

    def plant(number):
        if number == start:
            model.transformer.h[1].mlp.register_forward_hook(nan_in_backward)

    alerts, _, monitor = train(model, 50, before=plant, scaler=torch.amp.GradScaler("cpu"))
    assert brief(alerts, "step", "since", "layer") == [("skipped_steps", step, start, "transformer.h.1")]
    assert monitor.coverage()["checks/skipped_steps"] is None


@pytest.mark.parametrize(
    ("skipped", "expected"),
    [
        (range(1, 23), []),
        ({1, 2, 3, 5, 6, 9, 40, 41, 80}, []),
        ({26, *range(43, 101)}, [("skipped_steps", 55, 43)]),
        (range(21, 101, 2), [("skipped_steps", 47, 21)]),
        ({*range(11, 26), *range(71, 91)}, [("skipped_steps", 24, 11), ("skipped_steps", 84, 71)]),
    ],
)
def test_routine_skips_are_healthy(skipped, expected):
    steps = [Step(n, {"loss": 2.0, "grad_norm": math.inf if n in skipped else 1.0}) for n in range(1, 101)]
    assert brief(judge(steps, loss_scaled=True, resume=True)) == expected


def test_a_block_whose_output_explodes():
    model = Labelled(layers=3)

    def plant(step):
        if step > 30:
            model.transformer.h[1].mlp[0].weight.data *= 1.3

    (alert,), _, _ = train(model, 80, before=plant)
    assert (alert["kind"], alert["layer"], alert["step"] <= 50) == ("activation_growth", "transformer.h.1", True)
    assert 31 <= alert["since"] <= 37


GROWTH = {
    "a cube of the step": (lambda n: 0.02 + 1e-5 * n**3, False),
    "a massive activation that forms": (lambda n: 1 + 80 / (1 + math.exp((150 - n) / 40)), False),
    "a jump": (lambda n: 1.0 if n < 200 else 50.0, True),
    "batches sorted by length": (lambda n: (50 - n % 50) ** -0.5 * 10, False),
    "5% a step": (lambda n: 1.05 ** max(0, n - 200), True),
    "from the first step": (lambda n: 1.2**n, True),
}


@pytest.mark.parametrize("shape", GROWTH)
def test_growth_that_training_explains_is_healthy(shape):
    rms, is_fault = GROWTH[shape]
    steps = [Step(n, act_rms={"a": 1.0, "b": rms(n), "c": 2 * rms(n)}) for n in range(1, 401)]
    assert brief(judge(steps, resume=True), "layer") == [("activation_growth", "b")] * is_fault


@pytest.mark.parametrize("warm_up", [5, 1000])
def test_an_output_may_grow_faster_while_the_rate_rises(warm_up):
    steps = [Step(n, act_rms={"a": max(1, n / 40) ** 5}) for n in range(1, 101)]
    for step in steps:
        step.add_fact(Given(min(step.number, warm_up)))
    assert brief(judge(steps, resume=True), "step") == [("activation_growth", 61)] * (warm_up == 5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_massive_activation_is_a_fault_only_near_its_dtypes_limit(dtype):
    model = Nano().to(dtype)
    model.transformer.h[1].mlp[0].bias.data[3] = 40_000
    with Monitor(model, strict=True) as monitor, monitor.step():
        model(tokens())
    expected = [("activation_growth", "transformer.h.1")] if dtype == torch.float16 else []
    assert brief(monitor.latest()["alerts"], "layer") == expected


def timed(seconds):
    model = Labelled(layers=1)
    model.transformer.h[0].register_forward_hook(lambda *_: Time.sleep(seconds))
    return model


def test_a_slow_loader_is_not_also_a_slowdown():
    alerts, _, _ = train(timed(0.2), 90, before=lambda step: Time.sleep(0.6 if step > 50 else 0.001))
    assert brief(alerts) == [("data_stall", 65, 51)]
    assert alerts[0]["value"] == pytest.approx(0.75)


@pytest.mark.parametrize("pause", ["milliseconds", "saving", "evaluation", "rollouts", "a server's rollouts"])
def test_other_pauses_are_no_stall(pause):
    model = timed(0.002 if pause == "milliseconds" else 0.2)

    def before(step):
        if pause in ("evaluation", "rollouts"):
            with torch.no_grad():
                model.train(pause == "rollouts")(tokens(), tokens())
            model.train()
        Time.sleep(0.02 if pause == "milliseconds" else 0 if pause == "saving" and step % 5 else 3)

    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.transformer, self.lm_head = model.transformer, model.lm_head

        def forward(self, idx, advantages):
            return Nano.forward(self, idx).mean()

    alerts, notes, _ = train(Policy() if "server" in pause else model, 30, before=before)
    assert not alerts
    assert ("data_stall" in [note["kind"] for note in notes]) == ("server" in pause)


def always(sample):
    yield Finding(None, 1, 0, "it is there")


def test_a_muted_kind_is_neither_reported_nor_acted_on():
    alerts, notes, monitor = train(
        Labelled(), 10, masked=range(11), rules=[always], mute=["always", "no_labels"], on_alert="stop"
    )
    assert (alerts, notes, monitor.should_stop) == ([], [], False)
    for mute, expected in (((), ["zero_gradient"]), ("zero_gradient", [])):
        assert [note["kind"] for note in train(Labelled(True), 10, masked=[3], mute=mute)[1]] == expected


@pytest.mark.parametrize(
    ("mute", "message"),
    [
        (["no_label"], "Did you mean 'no_labels'"),
        ("allways", "Did you mean 'always'"),
        ("a, b", "a list"),
        (1, "a list"),
    ],
)
def test_a_misspelt_kind_is_refused(mute, message):
    with pytest.raises(ValueError, match=message):
        Monitor(Nano(), mute=mute, rules=[always])


def test_checks_follow_the_alerts_flag_unless_they_are_given():
    assert not train(Labelled(True), 10, masked=range(11), alerts=False)[0]
    assert brief(train(Labelled(True), 10, masked=range(11), preset="light", checks=True)[0]) == [("no_labels", 10, 1)]


def test_an_action_that_the_flags_leave_idle_gives_a_warning():
    with pytest.warns(
        UserWarning, match="on_alert='stop' can never act.* Set alerts=True, nonfinite=True, gradients=T"
    ):
        Monitor(Nano(), preset="light", on_alert="stop").close()
    with pytest.warns(UserWarning, match="misses some failures.* Set nonfinite=True"):
        Monitor(Nano(), preset="light", alerts=True, on_alert="save").close()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Monitor(Nano(), preset="light").close()
        Monitor(Nano(), on_alert="stop", checks=False).close()
