"""The checks and metrics of parameters on two ranks."""

import pytest

from . import parameters
from .ranks import launch

pytestmark = [pytest.mark.xdist_group("parameters on two ranks"), pytest.mark.slow]

DRIFTS = {"none": ([], []), "nudged": (["replica_drift"], []), "bypassed": (["replica_drift"], [])}
DRIFTS["odd_steps"] = ["replica_drift"], []
DRIFTS |= {case: ([], ["replica_drift"]) for case in ("local", "no_sync", "islands")}
FAULTS = {"fsdp2-none": None, "fsdp2-stale": "stale_gradients", "fsdp2-reset": "optimizer_reset"}
FAULTS |= {"fsdp2-detached": "no_gradient", "zero2-none": None, "zero2-detached": "no_gradient"}
FAULTS |= {"zero2-rate": "stalled_weights", "zero3-reset": "optimizer_reset"}
MASTERS = ["0", "0-fused", "1", "2-offload", "3"]
LORA = ["fsdp1", "fsdp2", "zero3"]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    cases = {"drift": DRIFTS, "fault": FAULTS, "masters": MASTERS, "lora": LORA}
    scenarios = [f"{name}-{case}" for name in cases for case in cases[name]]
    return launch(parameters.__name__, scenarios, 2, tmp_path_factory.mktemp("parameters"))


def kinds(found):
    return [one["kind"] for one in found]


@pytest.mark.parametrize("case", DRIFTS)
def test_replicas_that_drift(two, case):
    said = two(f"drift-{case}")[0]
    assert (kinds(said["alerts"]), kinds(said["notes"])) == DRIFTS[case]
    assert said["coverage"]["checks/replica_drift"] is None
    if case in ("bypassed", "odd_steps"):
        assert "gradients are not averaged" in said["alerts"][0]["message"]
    if case == "nudged":
        assert (said["alerts"][0]["layer"], said["alerts"][0]["since"]) == ("transformer.h.1", 4)
        assert "transformer.h.1.norm.weight" in said["alerts"][0]["message"]


@pytest.mark.parametrize("case", FAULTS)
def test_faults_in_sharded_runs(two, case):
    said = two(f"fault-{case}")[0]
    assert kinds(said["alerts"]) == [FAULTS[case]] * bool(FAULTS[case])
    assert "no two ranks" in said["coverage"]["checks/replica_drift"]


@pytest.mark.parametrize("case", MASTERS)
def test_deepspeeds_updates_are_those_of_its_master_weights(two, case):
    for scalars, exact in two(f"masters-{case}"):
        assert scalars["update_ratio/lm_head"] == pytest.approx(exact["update_ratio"], rel=1e-4)
        assert scalars["change_ratio/lm_head"] == pytest.approx(exact["change_ratio"], rel=0.12)
        assert scalars["lost_updates/lm_head"] < 0.05
        assert 0.5 < scalars["adam_staleness/lm_head"] < 2**0.5  # its bound in Adam's second step


@pytest.mark.parametrize("engine", LORA)
def test_sharded_lora_has_the_change_of_one_process(two, engine):
    alone, _, first_weights = parameters.lora()
    for scalars, coverage, state in two(f"lora-{engine}"):
        tag = "change_ratio/transformer.h.1"
        assert scalars[tag] == pytest.approx(alone[tag], rel=1e-3)
        assert {name: saved[0] for name, saved in state.items()} == {n: saved[0] for n, saved in first_weights.items()}
        assert "sharded" in coverage["lora_delta_ratio/transformer.h.1"]
