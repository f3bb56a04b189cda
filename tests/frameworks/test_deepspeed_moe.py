"""DeepSpeed's MoE on two CPU ranks, against its own numbers. Each k has a gating function of its own there."""

import pytest
import torch

from ..distributed.ranks import launch

pytestmark = pytest.mark.xdist_group("deepspeed_moe")
GATE, TOKENS = "layers.0.deepspeed_moe.gate", 48


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios = [f"values-{top_k}" for top_k in (1, 2, 3)]
    return launch("tests.frameworks.deepspeed_runs", scenarios, 2, tmp_path_factory.mktemp("deepspeed_moe"))


@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_its_own_numbers(results, top_k):
    ranks = results(f"values-{top_k}")
    scalars, vectors = ranks[0]["record"]["scalars"], ranks[0]["record"]["vectors"]
    assert scalars["grad_norm/total"] == pytest.approx(ranks[0]["norm"], rel=1e-4)
    assert vectors[f"expert_load/{GATE}"] == sum(rank["counts"] for rank in ranks).tolist()
    dropped = 1 - sum(rank["served"] for rank in ranks) / (top_k * TOKENS)
    assert 0 < scalars[f"capacity_dropped/{GATE}"] == pytest.approx(dropped)
    logits = torch.cat([rank["logits"] for rank in ranks])  # without the noise of a second choice
    assert scalars[f"router_z/{GATE}"] == pytest.approx(logits.logsumexp(1).square().mean().item(), rel=1e-5)
