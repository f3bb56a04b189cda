"""The real Trainer and Lightning on two ranks."""

import pytest

from internal_metrics import load_run

from ..integrations import data
from ..reference import mismatches
from ..support import values
from . import trainers
from .ranks import launch

pytestmark = [pytest.mark.xdist_group("trainer ranks"), pytest.mark.slow]
WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp2": "FSDPModule", "zero3": "DeepSpeedEngine"}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    scenarios = ["trainer", "interrupted", "lightning", "lightning_history", "fsdp2_resumed"]
    scenarios += ["preempted"]
    scenarios += [f"history-{name}" for name in WRAPPERS]  # DeepSpeed last: its settings stay in the process
    return launch(trainers.__name__, scenarios, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_two_ranks_give_one_processs_values(ranks, name, tmp_path):
    expected = values(getattr(trainers, name)(tmp_path), without=("throughput/", "tokens/est_"))
    for record in ranks(name):
        assert not mismatches(record, expected)


def test_resume_on_another_number_of_ranks(ranks):
    folder = ranks("interrupted")[0]
    counts = data.count_tokens(model := data.new_model(trainers.MOE))
    trainers.trainer(folder, steps=4, resume=str(folder / "checkpoint-2"), model=model)
    records = load_run(folder / "internal_metrics")
    assert [(r["step"], r["scalars"]["tokens/total"]) for r in records] == [
        (1, 40),
        (3, 80 + sum(counts[:2])),
        (4, 80 + sum(counts)),
    ]
    assert len(list((folder / "internal_metrics").glob("*.jsonl"))) == 1


@pytest.mark.parametrize("engine", WRAPPERS)
def test_the_history_is_the_trainers_log_up_to_an_early_stop(ranks, engine):
    folder, wrappers, logs = ranks(f"history-{engine}")[0]
    assert WRAPPERS[engine] in wrappers
    assert list(logs["loss"]) == [1, 2, 3, 4, 5, 6, 7]
    for ours, theirs in {"loss": "loss", "grad_norm": "grad_norm", "lr": "learning_rate"}.items():
        assert data.history_of(folder, ours) == data.as_logged(theirs, logs[theirs]), ours


def test_the_checkpoint_after_sigterm_has_the_tokens_of_all_ranks(ranks):
    (folder, first), (_, second) = ranks("preempted")
    totals = {record["step"]: record["scalars"]["tokens/total"] for record in load_run(folder)}
    assert (list(totals), totals[4]) == ([1, 2, 4], first + second)
    assert len(list((folder / "internal_metrics").glob("*.jsonl"))) == 1


def test_the_history_of_an_own_fsdp2_loop_across_a_resume(ranks):
    (folder, first), (_, second) = ranks("fsdp2_resumed")
    assert first != second
    assert data.history_of(folder, "loss") == pytest.approx({n: (first[n] + second[n]) / 2 for n in range(1, 7)})


def test_lightnings_loss_is_the_mean_over_ranks_up_to_an_early_stop(ranks):
    (folder, first), (_, second) = ranks("lightning_history")
    assert first != second
    assert data.history_of(folder, "loss") == pytest.approx({n: (first[n] + second[n]) / 2 for n in (1, 2, 3)})
