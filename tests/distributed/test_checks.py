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
    scenarios = [*(f"faulty-{name}" for name in EXPECTED), "expert_ranks"]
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
