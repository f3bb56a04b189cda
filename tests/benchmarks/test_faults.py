"""The fault benchmark's scoring, and a quick part of it."""

import math

import pytest

pytest.importorskip("peft")
from benchmarks.faults import healthy, planted  # noqa: F401
from benchmarks.faults.baselines import six_sigma, zclip
from benchmarks.faults.cases import CASES, Case, Place
from benchmarks.faults.score import judge
from benchmarks.faults.tables import report
from benchmarks.faults.trial import Outcome, run_trial


def alert(step=45, record=50, kind="nonfinite", layer="model.layers.1.mlp"):
    return {"kind": kind, "step": step, "record": record, "layer": layer, "index": None, "message": f"in {layer}"}


@pytest.mark.parametrize("place", [Place(layer="layers.1"), Place(named="layers.1")])
@pytest.mark.parametrize(
    ("alerts", "hit"),
    [
        ([alert()], True),
        ([alert(), alert(46, kind="grad_spike")], True),
        ([], False),
        ([alert(), alert(44, kind="grad_spike")], False),
        ([alert(42), alert()], False),
        ([alert(layer="model.layers.11")], False),
        ([alert(record=80)], False),
    ],
)
def test_a_hit_is_the_first_alert_with_the_cause_and_place_in_time(place, alerts, hit):
    assert judge(Case(print, ("nonfinite",), 43, place), Outcome(alerts)).hit == hit


@pytest.mark.parametrize("rule", [six_sigma, zclip])
def test_the_baselines_fire_on_spikes_after_their_warmup(rule):
    history = {step: 2 + 0.1 * (step % 2) for step in range(1, 200)} | {10: 2.4, 160: 2.5, 180: math.nan}
    assert rule(history) == [160, 180]


def test_a_planted_fault_reaches_the_table():
    case = CASES["adam_in_fp16"]
    outcome = run_trial(case.program, 0, case.flags)
    assert outcome.error is None
    assert list(outcome.history["loss"]) == list(range(1, 41))
    assert "| With the right kind and place, too | 1 of 1 (100%) |" in report({case.name: [outcome]})


SPEED = ["slowdown", "data_stall"]
QUICK = ["corrupt_shard", "labels_shifted_twice", "rate_jumps", "gradient_ascent", "attention_rate_too_high"]
QUICK += ["gradient_burst", "output_grows_unseen", "nan_in_backward", "resume_without_moments"]


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_a_fault_is_found_and_diagnosed(name):
    outcome = run_trial(CASES[name].program, 0, {"mute": SPEED})
    verdict = judge(CASES[name], outcome)
    assert (verdict.hit, verdict.is_diagnosed) == (True, True), (verdict, outcome.error)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gradual_unfreezing", "resume", "fp16", "vision"])
def test_a_healthy_recipe_is_quiet(name):
    outcome = run_trial(CASES[name].program, 0, {"mute": SPEED})
    assert (outcome.error, outcome.alerts) == (None, [])
