import json
import math

import pytest

from internal_metrics.alerts import AlertEngine, StepFacts
from internal_metrics.alerts.changes import Changes
from internal_metrics.alerts.rules import RULES
from internal_metrics.alerts.sample import BuiltinSample
from internal_metrics.catalog import Catalog
from internal_metrics.checks.rules import ALL_RULES
from internal_metrics.config import MetricsConfig
from internal_metrics.steps import NonFinite, Step

FACTS = StepFacts(top_k={"r": 2}, adam_eps=1e-8)
EVEN, COLLAPSED = [32.0] * 8, [19.0, 18.0, 18.0, 128.0, 18.0, 18.0, 18.0, 19.0]


def record(step, values):
    scalars = {tag: value for tag, value in values.items() if not isinstance(value, list)}
    vectors = {tag: value for tag, value in values.items() if isinstance(value, list)}
    return {"step": step, "scalars": scalars, "vectors": vectors, "alerts": []}


def run(samples, facts=FACTS, **thresholds):
    engine = AlertEngine(MetricsConfig(thresholds=thresholds))
    return [alert for n, values in enumerate(samples, 1) for alert in engine.check(record(10 * n, values), facts)]


def logits(value, layer="a"):
    return {f"attn_max_logits/{layer}": value, f"attn_max_logits_by_head/{layer}": [0.0, value, 0.0]}


def entropy(*heads):
    return {"attn_entropy/a": sum(heads) / len(heads), "attn_min_entropy/a": min(heads)} | {
        "attn_entropy_by_head/a": list(heads)
    }


def experts(ratio):
    return {"expert_act_max_ratio/r": ratio, "expert_act_rms/r": [math.nan, 1.0, ratio, 1.0]}


def norms(*blocks):
    tags = {f"grad_norm/b.{n}": norm for n, norm in enumerate(blocks)}
    return (
        tags
        | {f"grad_norm/b.{n}.mlp": norm / 2 for n, norm in enumerate(blocks)}
        | {"grad_norm/total": math.hypot(*blocks)}
    )


def rms(value):
    return {"grad_rms/b.0": 1e-4, "grad_rms/b.1": value, "grad_rms/b.1.mlp": value / 2}


def timing(seconds, tokens=1000):
    return {"throughput/step_seconds": seconds, "throughput/tokens_per_second": tokens / seconds}


# kind: a healthy sample, a bad one, and the alert's step, layer, index and value when the sixth sample is the first bad
CASES = {
    "attn_logit_growth": (logits(8.0), logits(150.0), (60, "a", 1, 150)),
    "attn_entropy_collapse": (entropy(3.0, 3.0), entropy(3.0, 0.1), (80, "a", 1, 0.1)),
    "router_collapse": ({"expert_load/r": EVEN}, {"expert_load/r": COLLAPSED}, (80, "r", 3, 1)),
    "expert_blowup": (experts(1.5), experts(40.0), (60, "r", 2, 40)),
    "grad_vanishing": (rms(1e-4), rms(1e-10), (80, "b.1", None, 1e-10)),
    "recompile": ({"throughput/recompiles": 0.0}, {"throughput/recompiles": 2.0}, (60, None, None, 2)),
    "slowdown": (timing(1.0), timing(3.0), (80, None, None, 3)),
    "nonfinite": ({"act_max/b.0": 1.0}, {"act_max/b.0": math.nan}, (60, "b.0", None, math.nan)),
}


def test_every_kind_has_a_case():
    assert set(CASES) == {kind for kind, rule in RULES.items() if not rule.every_step and "alerts" in rule.flags}


@pytest.mark.parametrize("kind", CASES)
def test_it_fires_once_per_episode_and_says_where(kind):
    healthy, bad, (step, layer, index, value) = CASES[kind]
    (alert,) = run([healthy] * 5 + [bad] * 4 + [healthy] + [bad] * 30)
    assert (alert["kind"], alert["step"], alert["layer"], alert["index"]) == (kind, step, layer, index)
    assert alert["value"] == pytest.approx(value, nan_ok=True)
    assert all(
        str(part) in alert["message"] for part in (f"step {step}", layer or "", RULES[kind].advice.split("{")[0])
    )
    assert [alert["step"] for alert in run(([healthy] * 5 + [bad] * 3 + [healthy] * 12) * 2)] == [step, step + 200]


@pytest.mark.parametrize("kind", [kind for kind in CASES if kind not in ("recompile", "slowdown")])
def test_resuming_at_any_step_changes_nothing(kind):
    healthy, bad, _ = CASES[kind]
    samples = [healthy] * 5 + [bad] * 6
    engine, alerts = AlertEngine(MetricsConfig()), []
    for n, values in enumerate(samples, 1):
        alerts += engine.check(record(10 * n, values), FACTS)
        saved = json.dumps(engine.state_dict(), allow_nan=False)
        assert "/" not in saved
        engine = AlertEngine(MetricsConfig())
        engine.load_state_dict(json.loads(saved))
    assert repr(alerts) == repr(run(samples))


def test_warm_up_after_a_resume_is_no_alarm():
    engine = AlertEngine(MetricsConfig())
    for step in range(1, 9):
        engine.check(record(step, timing(1.0)), FACTS)
    engine.load_state_dict(engine.state_dict())
    on_fewer_devices = [timing(4.0) | {"throughput/recompiles": float(n < 2)} for n in range(8)]
    assert not any(engine.check(record(9 + n, values), FACTS) for n, values in enumerate(on_fewer_devices))


def test_a_newer_state_is_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        AlertEngine(MetricsConfig()).load_state_dict({"version": 3})


@pytest.mark.parametrize("kind", CASES)
def test_rules_leave_the_sample_that_they_share_unchanged(kind):
    memory = {}
    for age, values in enumerate([CASES[kind][0]] * 5 + [CASES[kind][1]]):
        sample = BuiltinSample(FACTS, MetricsConfig().thresholds, Changes())
        sample.take(record(age, values))
        sample.age = age
        sample.memory, before = memory, repr((sample.scalars, sample.vectors, FACTS))
        findings, memory = RULES[kind].findings(sample), sample.memory
        assert repr((sample.scalars, sample.vectors, FACTS)) == before
    assert findings


def test_advice_is_the_first_paragraph_and_evidence_is_a_family():
    assert RULES["nonfinite"].advice.endswith("and go back to {checkpoint}.")
    assert {rule.evidence for rule in ALL_RULES.values()} <= {None, *Catalog().families}


QUIET = {
    "logits that start high": [logits(value) for value in (900.0, 1200.0, 700.0, 1500.0, 1100.0)],
    "logits that grow but stay low": [logits(value) for value in (0.3, 5.0, 35.0, 60.0)],
    "entropy that starts low": [entropy(0.2, 0.01), entropy(0.1, 0.001)] * 3,
    "one batch of memorised text": [entropy(2.0, head) for head in (1.1, 1.1, 1.1, 0.2, 1.1, 1.1)],
    "a head that sharpens slowly": [entropy(3.0, 3.0 * 0.9**n) for n in range(60)],
    "a router that starts skewed": [{"expert_load/r": [120.0, 100.0, 6.0, 6.0, 6.0, 6.0, 6.0, 6.0]}] * 6,
    "one skewed batch": [{"expert_load/r": load} for load in (EVEN, COLLAPSED, EVEN, COLLAPSED, COLLAPSED, EVEN)],
    "tiny batches": [{"expert_load/r": EVEN}] + [{"expert_load/r": [4.0, 4.0, 0, 0, 0, 0, 0, 0]}] * 6,
    "a router that uses every expert": [{"expert_load/r": [64.0, 64.0]}] * 6,
    "an expert that starts large": [experts(80.0), experts(100.0)] * 3,
    "no gradient at all": [norms(1.0) | rms(1e-4)] + [norms(0.0) | rms(0.0)] * 5,
    "gradients that start at zero": [norms(0.0) | rms(0.0)] + [norms(1.0) | rms(1e-4)] * 5,
    "longer batches": [timing(1.0)] * 5 + [timing(4.0, tokens=4000)] * 5,
    "more padding": [timing(1.0)] * 5 + [timing(1.0, tokens=100)] * 5,
    "one slow step": [timing(1.0)] * 5 + [timing(9.0)] + [timing(1.0)] * 3,
    "empty steps": [{}] * 5,
}


@pytest.mark.parametrize("samples", QUIET.values(), ids=QUIET)
def test_no_alarm_for(samples):
    assert run(samples) == []


LOUD = {
    "slow growth from a high start": ([logits(500 * 1.01**n) for n in range(100)], "attn_logit_growth"),
    "growth seen only in the LSE": ([{"attn_max_lse/a": 5.0}, {"attn_max_lse/a": 120.0}], "attn_logit_growth"),
    "a layer that sharpens slowly": ([entropy(3.0 * 0.9**n) for n in range(60)], "attn_entropy_collapse"),
    "a router collapsed from the start": ([{"expert_load/r": COLLAPSED}] * 3, "router_collapse"),
    "half the experts dead": ([{"expert_load/r": EVEN}] + [{"expert_load/r": [64.0, 0.0] * 4}] * 3, "router_collapse"),
}


@pytest.mark.parametrize(("samples", "kind"), LOUD.values(), ids=LOUD)
def test_an_alarm_for(samples, kind):
    assert [alert["kind"] for alert in run(samples)] == [kind]


def test_layers_that_fail_together_share_an_alert_and_a_later_one_gets_its_own():
    def sample(*values):
        return {f"attn_max_logits/{layer}": value for layer, value in zip("abc", values, strict=True)}

    first, second = run([sample(1.0, 1.0, 1.0), sample(200.0, 300.0, 1.0), sample(200.0, 300.0, 101.0)])
    assert (first["layer"], second["layer"]) == ("b", "c")
    assert "Also in a." in first["message"]


def test_thresholds_are_the_configs():
    (alert,) = run([logits(8.0), logits(30.0)], attn_logit=20)
    assert alert["threshold"] == 20
    assert run([rms(1e-7)] * 3) == []
    assert run([rms(1e-7)] * 3, StepFacts(adam_eps=1e-6))[0]["threshold"] == 1e-6


def test_a_nan_between_samples_keeps_its_own_step_and_place():
    steps = [Step(6), Step(7, nonfinite=NonFinite(7, "b.2", "forward", 1, 0, 3))]
    (alert,) = run([{"act_max/b.0": math.nan}], StepFacts(steps=steps))
    assert [alert[key] for key in ("step", "since", "layer", "rank", "micro_batch", "row")] == [7, 7, "b.2", 1, 0, 3]
    assert "in b.2, rank 1, micro-batch 0, row 3:" in alert["message"]


def test_a_nan_loss_is_an_alarm_under_a_loss_scaler_too():
    steps = [Step(6, {"loss": 2.0, "grad_norm": math.inf}), Step(7, {"loss": math.nan})]
    (alert,) = run([{}], StepFacts(loss_scaled=True, steps=steps))
    assert alert["message"].startswith("nonfinite at step 7: the first NaN or Inf is in the loss.")


def test_an_alert_that_waited_says_since_when():
    (alert,) = run([rms(1e-4)] * 2 + [rms(1e-10)] * 3)
    assert (alert["step"], alert["since"], alert["row"]) == (50, 30, None)


@pytest.mark.parametrize(("loss", "steps"), [({"loss": 1e-7}, []), ({"loss": 2.0}, [3, 16]), ({}, [116])])
def test_a_tiny_gradient_is_no_alarm_while_rewards_may_be_tied(loss, steps):
    engine, alerts = AlertEngine(MetricsConfig()), []
    for step, norm in enumerate([1e-8] * 8 + [0.2] * 5 + [2e-6] + [1e-8] * 110, 1):
        facts = StepFacts(steps=[Step(step, loss | {"grad_norm": norm})])
        alerts += engine.check(record(step, {"grad_norm/total": norm, "grad_rms/b.0": norm / 1000}), facts)
    assert [(alert["kind"], alert["step"]) for alert in alerts] == [("grad_vanishing", step) for step in steps]


def test_an_overflow_is_an_alarm_only_without_a_loss_scaler():
    samples = [norms(1.0, 1.0)] * 4 + [norms(math.inf, 1e4)] + [norms(1.0, 1.0)]
    assert run(samples, StepFacts(loss_scaled=True)) == []
    assert [(alert["kind"], alert["layer"]) for alert in run(samples)] == [("nonfinite", "b.0")]
    assert len(run([{"act_max/b.0": math.inf}], StepFacts(loss_scaled=True))) == 1
