import math
import os

import pytest
import torch

from internal_metrics import Monitor
from internal_metrics.runfile.lines import checkpoint_line
from internal_metrics.runfile.reader import RunReader
from internal_metrics.runfile.stream import read_unprefixed
from internal_metrics.runfile.troubles import MOST_OF_A_KIND, Troubles
from internal_metrics.runfile.verdict import judge
from internal_metrics.sinks import JsonlSink
from tests.sinks.records import ATTENTION, log, record
from tests.support import build, padded


def take_in(troubles, reader):
    for entry in read_unprefixed(reader, "records", "history"):
        troubles.add(entry)
    return judge(troubles, reader)


def verdict_of(file):
    return take_in(Troubles(), RunReader(file))


def alerted(step, kind, **fields):
    one = record(step, alert="look")
    one["alerts"][0] |= {"kind": kind, "layer": None, "index": None} | fields
    return one


def unchecked(step, **history):
    one = record(step) | {"history": {"step": [step], **{name: [value] for name, value in history.items()}}}
    del one["scalars"]["alerts/count"]
    return one


def add_checkpoints(file, *checkpoints):
    with file.open("ab") as opened:
        opened.writelines(checkpoint_line(*checkpoint) for checkpoint in checkpoints)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "internal_metrics" / "run.jsonl"


def test_the_verdict_gives_the_first_bad_step_and_the_head(file):
    log(JsonlSink(file), [record(10), alerted(30, "attn_logit_growth", since=10, layer=ATTENTION, index=3)])
    assert verdict_of(file).text == f"Trouble since step 10: attn_logit_growth in {ATTENTION}, head 3."


def test_a_late_nan_outranks_an_early_recompilation(file):
    nan = alerted(900, "nonfinite", rank=1, micro_batch=0, row=2)
    log(JsonlSink(file), [alerted(30, "recompile"), alerted(60, "recompile"), nan, alerted(910, "slowdown")])
    assert verdict_of(file).text == (
        "Trouble since step 900: nonfinite at rank 1, micro-batch 0, row 2. "
        "Before it: recompile since step 30 (2 times). Then: slowdown since step 910."
    )


def test_a_flood_of_one_kind_is_counted_and_hides_no_other(file):
    spikes = [alerted(step, "grad_spike") for step in range(1, 3 * MOST_OF_A_KIND)]
    log(JsonlSink(file), [*spikes, alerted(5000, "divergence")])
    verdict = verdict_of(file)
    assert verdict.text.endswith(f"divergence. Before it: grad_spike since step 1 ({len(spikes)} times).")
    assert len(verdict.alerts) == MOST_OF_A_KIND + 1


def test_the_checkpoint_is_from_before_the_first_bad_step_and_one_that_still_exists(file, tmp_path):
    log(JsonlSink(file), [record(1), alerted(50, "divergence", since=30)])
    add_checkpoints(file, *((step, f"../checkpoint-{step}") for step in (10, 20, 30, 40)))
    assert verdict_of(file).text.endswith("The last checkpoint before it is checkpoint-20 (step 20, not found now).")
    for step in (10, 30):
        (tmp_path / f"checkpoint-{step}").mkdir()
    assert verdict_of(file).checkpoint == (10, tmp_path.resolve() / "checkpoint-10")
    add_checkpoints(file, (29, None))
    assert verdict_of(file).text.endswith("The last checkpoint before it is the one of step 29.")


def test_a_checkpoint_that_was_overwritten_after_the_trouble_is_none(file):
    log(JsonlSink(file), [record(1), alerted(50, "divergence")])
    add_checkpoints(file, (10, "run.jsonl"), (60, "run.jsonl"))
    assert verdict_of(file).checkpoint is None


def test_without_checkpoint_lines_the_trainers_folders_count_unless_they_are_older_than_the_run(file, tmp_path):
    log(JsonlSink(file), [record(1), alerted(50, "divergence")])
    for step in (9, 10, 20, 50):
        (tmp_path / f"checkpoint-{step}").mkdir()
    os.utime(tmp_path / "checkpoint-20", (0, 0))
    assert verdict_of(file).checkpoint.step == 10


def test_a_slow_run_needs_no_checkpoint(file):
    log(JsonlSink(file), [record(1), alerted(50, "slowdown")])
    add_checkpoints(file, (10, None))
    assert verdict_of(file).text == "Slow since step 50: slowdown."


def test_a_resume_takes_back_the_trouble_that_a_follower_has_seen(file):
    broken = alerted(4, "divergence") | {"history": {"step": [3, 4], "loss": [math.nan] * 2}}
    state = log(JsonlSink(file), [record(1), broken])
    troubles, reader = Troubles(), RunReader(file)
    assert take_in(troubles, reader).text.startswith("Dead since step 3: nonfinite. Then: divergence")
    log(JsonlSink(file), [record(3)], resume=(2, state))
    assert take_in(troubles, reader).text == verdict_of(file).text == "No alerts up to step 3."


def train(file, fault, **settings):
    model = build("mixtral", num_hidden_layers=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with Monitor(model, optimizer=optimizer, sinks=[JsonlSink(file)], alerts=False, **settings) as monitor:
        for step in range(1, 13):
            if step == 7:
                fault(model)
            with monitor.step():
                model(**padded([6, 5], seed=step)).loss.backward()
                optimizer.step()
                optimizer.zero_grad()


def poison(model):
    model.model.layers[1].input_layernorm.weight.data[0] = math.nan


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"preset": "light", "interval": 5, "tag_prefix": "in/"}, "Dead since step 7: nonfinite."),
        ({"preset": "light", "interval": 5, "history": False}, "Dead since step 10: nonfinite in model."),
        ({"preset": "light", "interval": 1}, "Dead since step 7: nonfinite in model.layers.1"),
    ],
)
def test_a_real_run_that_went_nan_with_alerts_off_is_dead(file, settings, text):
    train(file, poison, **settings)
    add_checkpoints(file, (5, None), (8, None))
    verdict = verdict_of(file)
    assert (verdict.status, verdict.text[: len(text)], verdict.checkpoint.step) == ("trouble", text, 5)


def test_unused_experts_are_no_nan(file):
    def starve(model):
        for layer in model.model.layers:
            (gate,) = (module for name, module in layer.named_modules() if name.endswith(".gate"))
            gate.weight.data.zero_()

    train(file, starve, preset="full", interval=1)
    assert b'"NaN"' in file.read_bytes()
    assert verdict_of(file).status == "unchecked"


def test_a_passing_nan_loss_and_overflows_of_the_gradient_are_no_death(file):
    norms = [math.inf, 1.0, 1.0, math.nan]
    records = [unchecked(step, loss=math.nan if step == 2 else 1.0, grad_norm=norms[step - 1]) for step in (1, 2, 3, 4)]
    records[-1]["scalars"]["grad_norm/total"] = math.nan
    state = log(JsonlSink(file), records)
    assert verdict_of(file).status == "unchecked"
    log(JsonlSink(file), [unchecked(5, loss=math.nan, grad_norm=math.nan)], resume=(4, state))
    add_checkpoints(file, (3, None), (4, None))
    assert verdict_of(file).text == "Dead since step 4: nonfinite. The last checkpoint before it is the one of step 3."


def with_losses(one, first, losses):
    return one | {"history": {"step": list(range(first, first + len(losses))), "loss": losses}}


@pytest.mark.parametrize("alerts", [(), (20,), (20, 24)])
def test_a_run_is_dead_since_the_nan_that_it_did_not_survive(file, alerts):
    losses = [math.nan if step == 20 or step >= 24 else 1.0 for step in range(1, 31)]
    records = [record(10), with_losses(record(20, math.nan), 1, losses[:20]), record(30, math.nan)]
    records[2] = with_losses(records[2], 21, losses[20:])
    for one, step in zip(records[1:], alerts, strict=False):
        one["alerts"] = alerted(step, "nonfinite")["alerts"]
    log(JsonlSink(file), records)
    add_checkpoints(file, (10, None), (22, None), (25, None))
    before = " Before it: nonfinite since step 20." if alerts else ""
    text = "Dead since step 24: nonfinite. The last checkpoint before it is the one of step 22."
    assert verdict_of(file).text == text + before


@pytest.mark.parametrize(("nans", "status"), [(1, "unchecked"), (2, "unchecked"), (3, "trouble")])
def test_where_nan_losses_have_passed_before_only_a_longer_stretch_is_death(file, nans, status):
    log(JsonlSink(file), [with_losses(unchecked(3 + nans), 1, [1.0, math.nan, 1.0] + [math.nan] * nans)])
    assert verdict_of(file).status == status


def test_one_nan_loss_with_a_finite_gradient_is_no_death(file):
    log(JsonlSink(file), [unchecked(1, loss=1.0, grad_norm=1.0), unchecked(2, loss=math.nan, grad_norm=1.0)])
    assert verdict_of(file).status == "unchecked"


def test_a_nan_in_one_head_names_it(file):
    log(JsonlSink(file), [unchecked(1), record(2, math.nan), unchecked(3)])
    assert verdict_of(file).text == f"Trouble since step 2: nonfinite in {ATTENTION}, head 0."


def test_a_nan_loss_that_the_rules_found_harmless_is_no_death(file):
    last = record(2) | {"history": {"step": [2], "loss": [math.nan]}, "notes": alerted(2, "nonfinite")["alerts"]}
    log(JsonlSink(file), [record(1), last])
    assert verdict_of(file).status == "healthy"
