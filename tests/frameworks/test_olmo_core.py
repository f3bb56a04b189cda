"""OLMo-core's Trainer on CPU ranks, against its own numbers."""

import pytest

from internal_metrics import load_history, load_run

from ..distributed.ranks import launch

pytestmark = pytest.mark.xdist_group("olmo_core")
LAYOUTS = ["dense-async", "dense-tp", "moe", "moe-capacity"]
TOKENS, ROUTER = 8 * 32, "blocks.0.feed_forward_moe.router"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios = [*(f"values-{layout}" for layout in LAYOUTS), "resume", "on_alert-save", "on_alert-stop"]
    return launch("tests.frameworks.olmo_runs", scenarios, 2, tmp_path_factory.mktemp("olmo_core"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_its_loggers_get_our_tags_beside_its_own(results, layout):
    found = results(f"values-{layout}")[0]
    sampled = {step: row for step, row in found["logged"].items() if "grad_norm/total" in row}
    assert list(sampled) == [1, 2, 4, 5]
    for step, row in sampled.items():
        assert row["grad_norm/total"] == pytest.approx(row["optim/total grad norm"], rel=1e-4)
        assert row["tokens/total"] == step * TOKENS
    assert found["record"]["history"]["loss"] == pytest.approx([sampled[5]["train/CE loss"]], rel=1e-5)
    heads = [len(values) for tag, values in found["record"]["vectors"].items() if tag.startswith("attn_max_lse")]
    assert heads == [4, 4]


def test_what_a_capacity_dropped(results):
    ranks = results("values-moe-capacity")
    served = sum(count for rank in ranks for count in rank["served"])
    assert 0 < ranks[0]["record"]["scalars"][f"capacity_dropped/{ROUTER}"] == pytest.approx(1 - served / (2 * TOKENS))


def test_a_dropless_layer_drops_nothing(results):
    record = results("values-moe")[0]["record"]
    assert sum(record["vectors"][f"expert_load/{ROUTER}"]) == 2 * TOKENS
    assert f"capacity_dropped/{ROUTER}" not in record["scalars"]


def test_checkpoints_load_with_us_and_without(results):
    folder, logged = results("resume")[0]
    assert logged[True, True][3]["tokens/total"] == 3 * TOKENS
    assert list(load_history(folder / "True-True")["step"]) == [1, 2, 3]
    assert [record["step"] for record in load_run(folder / "False-True")] == [3]
    assert [step for step, row in logged[True, False].items() if "train/CE loss" in row] == [3]


def test_an_alert_saves_or_stops(results):
    assert results("on_alert-save") == [(3, ["step2", "step3"])] * 2
    assert results("on_alert-stop") == [(2, ["step2"])] * 2


def test_the_example(tmp_path):
    (folder,) = launch("tests.frameworks.olmo_runs", ["example"], 1, tmp_path)("example")
    assert [record["step"] for record in load_run(folder)] == [1, 2, 4, 5]
