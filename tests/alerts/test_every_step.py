"""The rules that see every step, on series of numbers."""

import json
import math
import random

import pytest

from internal_metrics.alerts import AlertEngine, StepFacts
from internal_metrics.checks.rules import ALL_RULES
from internal_metrics.config import MetricsConfig
from internal_metrics.steps import NonFinite, Outlier, Step

# BLOOM-176B's steps 31214 to 31222, from chronicles.md in bigscience-workshop/bigscience. It was back by step 31250.
BLOOM_LOSSES = [2.199, 2.220, 2.595, 2.242, 2.345, 5.098, 3.492, 3.213, 2.805]
BLOOM_NORMS = [0.242, 0.947, 2.39, 15.9, 145, 960, 353, 379, 650]
BLOCKS = ("embed", "b.0", "b.1", "b.2", "head")


def noisy(level, count, share=0.02, seed=0):
    rng = random.Random(seed)
    return [level * (1 + rng.gauss(0, share)) for _ in range(count)]


def series(losses=(), norms=(), first=1):
    steps = [Step(first + n) for n in range(max(len(losses), len(norms)))]
    for name, values in (("loss", losses), ("grad_norm", norms)):
        for step, value in zip(steps, values, strict=False):
            step.history |= {} if value is None else {name: value}
    return steps


def detailed(count=100):
    """A flat run with blocks and rows."""
    steps = series(noisy(2.0, count), noisy(1.0, count, 0.1))
    for step in steps:
        step.grad_norms = dict(zip(BLOCKS, noisy(0.4, 5, 0.1, step.number), strict=True))
        step.act_rms = dict(zip(BLOCKS[:-1], noisy(3.0, 4, 0.02, step.number), strict=True))
        step.worst_predicted, step.largest_gradient = Outlier(0, 0, 1, 8, 1.08, 0.05), Outlier(0, 1, 0, 8, 1.5, 0.3)
    return steps


def judge(steps, interval=10, *, resuming=False, loss_scaled=False, **thresholds):
    """The alerts and the notes."""
    config = MetricsConfig(thresholds=thresholds, strict=True)
    engine, alerts, notes = AlertEngine(config, built_in=ALL_RULES), [], []
    recorded = len(steps) // interval * interval
    for start in range(0, recorded, interval):
        part = steps[start : start + interval]
        record = {"step": part[-1].number, "scalars": {}, "vectors": {}, "alerts": []}
        alerts += engine.check(record, StepFacts(steps=part, loss_scaled=loss_scaled))
        notes += record["notes"]
        engine.raise_pending()
        if resuming:
            saved, engine = json.dumps(engine.state_dict(), allow_nan=False), AlertEngine(config, built_in=ALL_RULES)
            engine.load_state_dict(json.loads(saved))
    last = engine.finish(steps[-1].number, StepFacts(steps=steps[recorded:], loss_scaled=loss_scaled))
    engine.raise_pending()
    return alerts + last[0], notes + last[1]


def brief(found, *keys):
    return [tuple(one[key] for key in keys or ("kind", "step")) for one in found]


def bloom(with_norms=True):
    losses = noisy(2.2, 200, 0.005) + BLOOM_LOSSES + [2.805 - n * 0.021 for n in range(28)] + noisy(2.216, 100, 0.005)
    norms = noisy(0.24, 200) + BLOOM_NORMS + [650 * 0.757**n for n in range(28)] + noisy(0.267, 100)
    return series(losses, norms if with_norms else (), first=31014)


@pytest.mark.parametrize(
    ("with_norms", "expected"), [(True, ("grad_spike", 31217, 31215)), (False, ("loss_spike", 31219, 31216))]
)
def test_blooms_spike_is_one_alert(with_norms, expected):
    alerts, notes = judge(bloom(with_norms))
    assert (brief(alerts, "kind", "step", "since"), notes) == ([expected], [])
    assert "batch was" not in alerts[0]["message"]
    assert "row" not in alerts[0]["message"]


def eventful():
    steps = detailed(420)
    steps[39].history["loss"] = 3.0
    steps[59].history["grad_norm"] = 0.0
    steps[69].worst_predicted = Outlier(1, 0, 2, 8, 2.0, 0.05)
    steps[99].history["grad_norm"], steps[99].grad_norms["b.1"] = 500.0, 500.0
    for step in steps[199:]:
        step.history["loss"] += 3
    steps[-2].history["loss"] = 50.0
    return steps


@pytest.mark.parametrize(("interval", "resuming"), [(1, False), (7, True), (50, True), (1000, False)])
def test_neither_the_interval_nor_a_resume_changes_a_verdict(interval, resuming):
    alerts, notes = judge(eventful())
    assert brief(alerts) == [("grad_spike", 100), ("loss_spike", 200), ("divergence", 200)]
    assert brief(notes) == [("loss_spike", 40), ("zero_gradient", 60), ("outlier_row", 70)]
    again, keys = (
        judge(eventful(), interval, resuming=resuming),
        ("kind", "step", "since", "layer", "value", "threshold"),
    )
    assert [brief(found, *keys) for found in again] == [brief(alerts, *keys), brief(notes, *keys)]
    assert resuming or again == (alerts, notes)  # a resume may be taken for the cause


def pretraining(rng):
    """A falling loss, whose hard batches reach nearly twice the median, sometimes two in a row."""
    losses = [(3 + 8 / (1 + n / 30)) * (1 + rng.gauss(0, 0.025)) for n in range(3000)]
    for n in rng.sample(range(100, 2999), 20):
        losses[n] *= rng.uniform(1.2, 1.9)
        losses[n + 1] *= rng.choice([1, 1, 1.3])
    return series(losses)


def classifier(rng):
    """The loss falls to 1e-4. As the model grows sure, ever rarer hard batches get norms far above the median."""
    losses, norms = [], []
    for n in range(2000):
        easy = max(1e-4, 0.7 * 0.97 ** max(0, n - 30)) * rng.uniform(0.8, 1.2)
        hard = rng.uniform(0.02, 0.7) if n > 50 and rng.random() < 40 / n else 0
        losses.append(easy + hard)
        norms.append(min(1.5, 15 * easy) + (rng.uniform(2, 70) * min(1, (n / 100) ** 3) if hard else 0))
    return series(losses, norms)


def grpo(rng, beta=0.0):
    """Most groups tie. The others give a loss of either sign, for four steps each."""
    losses, norms = [], []
    for n in range(400):
        tied, loss, kl = n < 3 or rng.random() < 0.7, rng.gauss(0, 0.15), beta * max(0, n - 3) / 400
        losses += [kl + (0 if tied else loss)] * 4
        norms += [kl / 10 + (0 if tied else rng.uniform(0.2, 1))] * 4
    return series(losses, norms)


HEALTHY = {
    "pretraining": pretraining,
    "a classifier": classifier,
    "GRPO": grpo,
    "GRPO with a growing KL term": lambda rng: grpo(rng, 0.04),
    "a loss that falls through 0": lambda rng: series([3 - n / 100 + rng.gauss(0, 0.1) for n in range(1000)]),
    "batches of one row": lambda rng: series(*([rng.lognormvariate(0, 0.6) for _ in range(2000)] for _ in range(2))),
    "a classifier with one row to a batch": lambda rng: series(
        [rng.expovariate(0.5) if rng.random() < 0.12 else rng.uniform(0.2, 0.4) for _ in range(3000)]
    ),
    "epochs": lambda rng: series([2 / (1 + n // 200) * (1 + n % 200 / 1000 + rng.gauss(0, 0.05)) for n in range(1000)]),
    "batches grouped by length": lambda rng: series([1 + n % 50 / 50 + rng.gauss(0, 0.05) for n in range(1000)]),
    "a norm that grows in warm-up": lambda rng: series(norms=[n * rng.uniform(0.5, 1.5) for n in range(1, 300)]),
    "gaps": lambda rng: series([value if rng.random() < 0.2 else None for value in noisy(2, 500)], noisy(1, 500)),
}


@pytest.mark.parametrize("make", HEALTHY.values(), ids=HEALTHY)
def test_no_alert_and_few_notes_for(make):
    steps = make(random.Random(1))
    alerts, notes = judge(steps)
    assert alerts == []
    assert len(notes) < len(steps) / 40


def test_a_step_that_the_loss_scaler_skips_is_a_gap_and_hides_no_spike():
    steps = series(noisy(2, 60), [*noisy(1, 40), math.inf, math.nan, 1.0, 300.0, *noisy(1, 16)])
    assert brief(judge(steps, loss_scaled=True)[0]) == [("grad_spike", 44)]


def test_unfreezing_layers_is_no_spike():
    steps = detailed()
    for step in steps[:50]:
        step.history["grad_norm"], step.grad_norms = 0.01, {"head": 0.01}
    assert judge(steps) == ([], [])


def test_a_hard_batch_is_a_note_even_on_the_last_step():
    alerts, notes = judge(series([*noisy(2, 50), 6.0], [*noisy(1, 50), 15.0]))
    assert (alerts, brief(notes)) == ([], [("loss_spike", 51)])


def test_a_norm_that_is_near_its_limit_must_stay_there():
    norms = noisy(1, 100, 0.2)
    norms[60:63] = [12.0] * 3
    assert brief(judge(series(norms=norms))[0]) == [("grad_spike", 61)]
    norms[62] = 1.0
    assert [brief(found) for found in judge(series(norms=norms))] == [[], [("grad_spike", 61)]]


def test_a_spike_does_not_hide_the_next():
    norms = noisy(1, 300)
    norms[50] = norms[100] = norms[150] = norms[200] = 40.0
    norms[250] = 4000.0
    assert brief(judge(series(noisy(2, 300), norms))[0], "step") == [(51,), (101,), (151,), (201,), (251,)]
    assert brief(judge(series(noisy(2, 300), norms), grad_spike=50)[0], "step") == [(251,)]


def test_a_spike_that_ends_in_a_nan_says_no_more():
    steps = series(noisy(2, 50) + [4.0, 9.0, math.nan] + [30.0, 1e4, math.nan] * 40)
    steps[52].nonfinite = NonFinite(53, "b.1", "forward")
    alerts, notes = judge(steps)
    assert (brief(alerts), notes) == ([("nonfinite", 53)], [])


@pytest.mark.parametrize("after", [15, 600])
def test_a_loss_that_jumps_and_stays_has_diverged(after):
    losses = [max(0.002, 4.5 * 0.9**n) for n in range(100)] + noisy(8.4, after)
    alerts, _ = judge(series(losses))
    assert brief(alerts, "kind", "since") == [("loss_spike", 101), ("divergence", 101)]
    assert alerts[1]["value"] in losses[100:]


@pytest.mark.parametrize("level", [2.0, -2.0])
def test_a_slow_climb_is_one_divergence_and_names_its_block(level):
    steps = detailed(2200)
    for n, step in enumerate(steps):
        step.history["loss"] += level - 2 + max(0, n - 200) / 500
        step.act_rms["b.1"] *= 1 + max(0, n - 200) / 200
    (alert,), _ = judge(steps)
    assert (alert["kind"], alert["layer"]) == ("divergence", "b.1")
    assert 200 < alert["since"] < 330 < alert["step"] < 550


def test_a_loss_that_settles_higher_is_watched_again():
    alerts, _ = judge(series(noisy(2, 100) + noisy(4, 400) + [9.0] * 3 + noisy(4, 30)))
    assert brief(alerts) == [("loss_spike", 101), ("divergence", 101), ("loss_spike", 501)]


def test_the_block_that_moved_first_is_named():
    steps = detailed()
    steps[58].history["grad_norm"] = 4.0
    steps[58].grad_norms |= {"embed": 3.0, "b.0": 2.5, "b.1": 2.0}
    steps[60].history["grad_norm"], steps[60].grad_norms = 900.0, dict.fromkeys(BLOCKS, 400.0)
    assert brief(judge(steps)[0], "step", "since", "layer") == [(61, 59, "b.1")]
    steps[58].act_rms |= {"b.0": 9.0, "b.1": 12.0, "b.2": 12.0}
    assert brief(judge(steps)[0], "layer") == [("b.0",)]


def test_a_spike_is_put_down_to_one_row_or_to_the_whole_batch():
    steps = detailed()
    steps[60].history["grad_norm"] = 100.0
    steps[60].largest_gradient = Outlier(1, 2, 3, 8, 6.0, 0.3)  # it leads, but by too little to explain the spike
    (alert,), _ = judge(steps)
    assert alert["row"] is None
    assert "The whole batch" in alert["message"]
    steps[60].largest_gradient = Outlier(1, 2, 3, 8, 300.0, 0.3)
    (alert,), notes = judge(steps)
    assert (brief([alert], "step", "rank", "micro_batch", "row"), notes) == ([(61, 1, 2, 3)], [])
    assert "bad data" in alert["message"]


def test_row_notes_neither_open_an_incident_nor_displace_its_spike():
    steps = detailed()
    for step in steps[49:60:3]:
        step.worst_predicted = Outlier(0, 0, 2, 8, 3.0, 0.05)
    rows = [("outlier_row", number) for number in (50, 53, 56, 59)]
    steps[60].history["loss"] = 6.0
    assert [brief(found) for found in judge(steps)] == [[], [*rows, ("loss_spike", 61)]]
    steps[60].history["grad_norm"] = 100.0
    alerts, notes = judge(steps)
    assert (brief(alerts, "step", "since", "row"), brief(notes)) == ([(61, 61, None)], rows)


def test_a_spike_with_a_bad_row_does_not_hide_a_worse_batch():
    steps = detailed()
    steps[58].history["loss"], steps[58].worst_predicted = 3.0, Outlier(0, 0, 2, 8, 3.0, 0.05)
    steps[60].history["loss"] = 1000.0
    assert brief(judge(steps)[1], "step", "row") == [(59, 2), (61, None)]


@pytest.mark.parametrize(("ratio", "growth", "row"), [(300.0, 1, 3), (300.0, 20, None), (20.0, 1, None)])
def test_a_row_is_blamed_only_if_it_explains_the_rise_and_no_output_grew(ratio, growth, row):
    steps = detailed()
    steps[60].history["grad_norm"], steps[60].largest_gradient = 100.0, Outlier(0, 0, 3, 8, ratio, 0.3)
    steps[60].act_rms["b.0"] *= growth
    (alert,), notes = judge(steps)
    assert (alert["row"], "bad data" in alert["message"], notes) == (row, row is not None, [])
    assert "whole batch" not in alert["message"]


@pytest.mark.parametrize(("rows", "spread"), [(8, 0.2), (2, 0.0)])
def test_rows_that_often_lead_widely_are_rarely_noted(rows, spread):
    steps, rng = detailed(300), random.Random(0)
    for step in steps:
        step.worst_predicted = Outlier(0, 0, 1, rows, math.exp(rng.lognormvariate(0, 0.5)), spread)
    assert len(judge(steps)[1]) <= 6


def test_a_blow_up_before_there_is_a_level_has_diverged():
    steps = detailed(80)
    for step in steps[1:]:
        step.history["loss"] *= 1000
    assert judge(steps)[0] == []  # the first batch may have been easy
    for step in steps[1:]:
        step.act_rms["b.1"] *= 100
    assert brief(judge(steps, resuming=True)[0], "kind", "since", "layer") == [("divergence", 2, "b.1")]
    assert brief(judge(series([9.6, *noisy(2e14, 80, 0.3)]))[0]) == [("divergence", 2)]


def test_a_network_that_dies_soon_after_its_first_fall_has_diverged():
    losses = [3.5 * 0.94**n for n in range(59)] + noisy(3.5, 100)
    alerts, _ = judge(series(losses, noisy(1, 59) + [0.0] * 100))
    assert brief(alerts, "kind", "since") == [("loss_spike", 60), ("divergence", 60)]


@pytest.mark.parametrize("cut", [44, 48, 58])
@pytest.mark.parametrize("resuming", [False, True])
def test_steps_held_for_a_checkpoint_are_judged_once(cut, resuming):
    steps = series(noisy(2, 42) + [9.0] * 5 + noisy(2, 8) + [math.nan] + noisy(2, 4))
    engine = AlertEngine(MetricsConfig(strict=True))
    engine.hold(StepFacts(steps=steps[:30]))
    engine.hold(StepFacts(steps=steps[30:cut]))
    if resuming:
        saved, engine = json.dumps(engine.state_dict(), allow_nan=False), AlertEngine(MetricsConfig(strict=True))
        engine.load_state_dict(json.loads(saved))
    alerts, notes = engine.finish(60, StepFacts(steps=steps[cut if resuming else 0 :]))
    assert (brief(alerts, "kind", "since"), notes) == ([("loss_spike", 43), ("nonfinite", 56)], [])
    assert alerts[0]["value"] == 9.0


def test_a_nan_in_the_loss_alone_points_to_the_labels_and_hides_nothing():
    steps = detailed()
    steps[56].history["loss"], steps[56].nonfinite = math.nan, NonFinite(57, None, "loss")
    steps[60].history["grad_norm"] = 100.0
    steps[65].history |= {"loss": math.nan, "grad_norm": math.nan}
    alerts, _ = judge(steps)
    assert brief(alerts) == [("nonfinite", 57), ("grad_spike", 61), ("nonfinite", 66)]
    assert [("labels" in one["message"], "checkpoint" in one["message"]) for one in alerts[::2]] == [
        (True, False),
        (True, True),
    ]


def test_the_highest_of_rows_that_all_differ_widely_does_not_stand_out():
    steps = detailed()
    steps[60].worst_predicted = Outlier(0, 0, 2, 8, 3.0, 0.5)
    assert judge(steps) == ([], [])


def test_a_row_with_a_large_advantage_is_not_bad_data():
    steps = detailed()
    steps[60].worst_predicted = Outlier(0, 0, 2, 8, 3.0, 0.05)
    assert brief(judge(steps)[1]) == [("outlier_row", 61)]
    for step in steps:
        step.history["loss"] -= 2
    assert judge(steps) == ([], [])


def test_steps_without_a_signal_are_one_note_a_stretch():
    norms = [1.0] * 10 + [0.0, 0.0, 1.0] * 30 + [1.0] * 30 + [0.0]
    assert [brief(found) for found in judge(series(norms=norms))] == [
        [],
        [("zero_gradient", 11), ("zero_gradient", 131)],
    ]


def test_notes_do_not_flood():
    steps = detailed(1000)
    for step in steps[20::5]:
        step.worst_predicted = Outlier(0, 0, 2, 8, 2.0, 0.05)
    assert 25 < len(judge(steps)[1]) <= 30


def test_the_state_stays_small_and_reset_forgets_it():
    engine = AlertEngine(MetricsConfig())
    fresh = engine.state_dict()
    engine.finish(420, StepFacts(steps=eventful()))
    assert 1000 < len(json.dumps(engine.state_dict())) < 16_000
    engine.reset()
    assert engine.state_dict() == fresh
