"""A cause is raised alone. The rules here are made up, and find whatever the record names."""

import pytest

from internal_metrics.alerts import AlertEngine, Finding, StepFacts
from internal_metrics.alerts.finding import Note
from internal_metrics.alerts.rule import Rule
from internal_metrics.config import MetricsConfig


def cause(sample):
    return [(Finding if value else Note)(layer, 1, 0, "") for layer, value in sample.finite("cause").items()]


def symptom(sample):
    return [Finding(layer, 1, 0, "") for layer in sample.finite("symptom")]


@pytest.fixture
def judge():
    def run(samples, **options):
        rules = {"symptom": Rule(symptom), "cause": Rule(cause, **options)}
        engine, found = AlertEngine(MetricsConfig(), built_in=rules), []
        for step, scalars in enumerate(samples, 1):
            record = {"step": step, "scalars": scalars, "vectors": {}, "alerts": []}
            found += [(one["kind"], one["step"], one["layer"]) for one in engine.check(record, StepFacts())]
            found += [("note", one["step"], one["layer"]) for one in record["notes"]]
        return found

    return run


BOTH, SYMPTOM = {"cause/h.1": 1, "symptom/h.1.mlp": 1}, {"symptom/h.1.mlp": 1}


def test_a_symptom_that_outlasts_its_cause_is_raised_then(judge):
    assert judge([BOTH] * 4 + [SYMPTOM], explains=("symptom",)) == [("cause", 1, "h.1"), ("symptom", 5, "h.1.mlp")]


def test_a_cause_in_one_layer_leaves_the_others_alone(judge):
    found = judge([BOTH | {"symptom/h.10": 1}] * 2, explains_in_layer=("symptom",))
    assert found == [("symptom", 1, "h.10"), ("cause", 1, "h.1")]


def test_a_symptom_waits_for_a_patient_cause(judge):
    assert judge([BOTH] * 4, explains=("symptom",), patient=True) == [("cause", 3, "h.1")]
    assert judge([BOTH, BOTH, SYMPTOM], explains=("symptom",), patient=True) == [("symptom", 1, "h.1.mlp")]


def test_a_note_comes_once_explains_nothing_and_may_become_an_alert(judge):
    found = judge([BOTH | {"cause/h.1": 0}] * 2 + [BOTH], explains=("symptom",))
    assert found == [("symptom", 1, "h.1.mlp"), ("note", 1, "h.1"), ("cause", 3, "h.1")]
