"""The checks on two real ranks."""

import pytest
import torch

from . import checks
from .ranks import launch

pytestmark = pytest.mark.xdist_group("checks on two ranks")

# scenario: each alert's kind, step, first step, rank and layer
EXPECTED = {
    "ddp-same": [("repeated_data", 10, 1, 1, None)],
    "fsdp2-same": [("repeated_data", 10, 1, 1, None)],
    "tp-same": [],
    "cp-same": [],
    "ddp-prompts": [],
    "ddp-unlabelled": [],
    "ddp-skips": [("skipped_steps", 25, 1, None, "transformer.h.0")],
    "ddp-device": [("straggler", 20, 1, 1, None)],
    "fsdp2-device": [("straggler", 20, 1, 1, None)],
    "ddp-loader": [("straggler", 20, 1, 1, None)],
    "fsdp2-loader": [("straggler", 20, 1, 1, None)],
    "ddp-loaders": [("data_stall", 16, 2, None, None)],
    "ddp-update": [],  # rank 0 waits between steps, and must not be blamed
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios = [*(f"faulty-{name}" for name in EXPECTED), "expert_ranks", "joined-equal", "joined-unequal"]
    scenarios += [f"cut_by_hand-{fault}" for fault in ("none", "clips", "whole")]
    return launch(checks.__name__, scenarios, 2, tmp_path_factory.mktemp("checks"))


@pytest.mark.parametrize("scenario", EXPECTED)
def test_both_ranks_reach_the_same_verdict(results, scenario):
    (alerts, coverage), (others, _) = results(f"faulty-{scenario}")
    assert alerts == others
    alerts = [alert for alert in alerts if scenario[:2] not in ("tp", "cp") or alert["kind"] != "replica_drift"]
    assert [(a["kind"], a["step"], a["since"], a["rank"], a["layer"]) for a in alerts] == EXPECTED[scenario]
    if scenario[:2] in ("tp", "cp"):
        assert "checks/repeated_data" not in coverage
        assert "wait for each other" in coverage["checks/straggler"]
    else:
        assert coverage["checks/repeated_data"] is coverage["checks/straggler"] is None


def test_expert_rank_imbalance(results):
    records, chosen = zip(*results("expert_ranks"), strict=True)
    by_rank = (torch.cat(chosen) // 2).flatten().bincount().double()
    assert by_rank[0] != by_rank[1]
    for record in records:
        imbalance = record["scalars"]["expert_rank_imbalance/transformer.h.0.mlp.gate"]
        assert imbalance == pytest.approx((by_rank.max() / by_rank.mean()).item(), rel=1e-12)


def test_under_join_only_the_steps_that_the_ranks_took_together_are_recorded(results):
    assert results("joined-equal")[0] == ([], [1, 2, 4, 6, 8, 10, 12], None)
    alerts, steps, reason = results("joined-unequal")[0]
    assert (alerts, steps) == ([], [1, 2, 4])
    assert "under DDP.join(), rank 1 had fewer batches" in reason


def test_tensor_parallelism_without_a_mesh(results):
    alerts, coverage = results("cut_by_hand-none")[0]
    assert not alerts
    assert all("mesh=" in coverage[tag] for tag in ("tokens/step", "grad_norm/total", "weight_rms/1"))
    (alert,), _ = results("cut_by_hand-clips")[0]
    assert all(words in alert for words in ("replica_drift", "1.norm.weight", "clipping"))
    assert "up.weight" not in alert
    (alert,), coverage = results("cut_by_hand-whole")[0]
    assert alert.startswith("repeated_data")
    assert coverage["tokens/step"] is None
