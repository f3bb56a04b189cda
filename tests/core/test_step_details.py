"""What is kept of each block and row on every step, and when it reaches the disk."""

import contextlib
import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from internal_metrics import Monitor, load_run
from internal_metrics.core.recorder import Recorder
from internal_metrics.core.step_details import StepDetails
from internal_metrics.runfile.load import find_run
from internal_metrics.sinks import JsonlSink
from internal_metrics.steps import Step

from ..metrics.test_custom import real_outputs
from ..support import ListSink, build, checkpointed, padded
from ..toys import Nano, tokens


@pytest.fixture
def steps(monkeypatch):
    """Every `Step` that the rules get with a record."""
    seen, publish = [], Recorder.publish
    monkeypatch.setattr(Recorder, "publish", lambda *args: seen.extend(args[2].steps) or publish(*args))
    return seen


@pytest.mark.parametrize("how", ["eager", "reentrant", pytest.param("compiled", marks=pytest.mark.slow)])
def test_each_blocks_values_on_a_step_that_is_not_sampled(steps, how):
    torch._dynamo.reset()
    model, batches = (
        build("llama", num_hidden_layers=2, use_cache=False),
        [padded([9, 4], "left"), padded([9, 2], seed=1)],
    )
    outputs = real_outputs(model, ["model.embed_tokens", "model.layers.0", "model.layers.1"], batches)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else model
    if how == "reentrant":
        checkpointed(model, reentrant=True)
    with Monitor(model, interval=3, strict=True) as monitor:
        for _ in range(3):
            model.zero_grad()
            with monitor.step():
                for batch in batches:
                    run(**batch).loss.backward()
    grads = {name: [p.grad.flatten() for p in model.get_submodule(name).parameters()] for name in [*outputs, "lm_head"]}
    assert steps[1].act_rms == pytest.approx({k: x.square().mean().sqrt().item() for k, x in outputs.items()}, rel=1e-5)
    assert steps[1].grad_norms == pytest.approx(
        {k: torch.cat(g).double().norm().item() for k, g in grads.items()}, rel=1e-5
    )


@pytest.mark.parametrize("averaged_over", ["step", "micro-batch"])
def test_the_worst_row_whichever_way_the_loss_is_averaged(steps, averaged_over):
    """Each token's gradient at the head's input is a weight of our choosing, over the number of tokens."""
    model, weights = Nano(), {3: [1.0, 1.1], 12: [0.9, 3.0], 6: [1.05, 0.95]}  # by the micro-batch's length
    with Monitor(model) as monitor, monitor.step():
        for length, rows in weights.items():
            loss = (model(tokens(2, length))[..., 0] * torch.tensor(rows)[:, None]).sum()
            (loss / (42 if averaged_over == "step" else 2 * length)).backward()
    others = torch.tensor([1.0, 1.1, 0.9, 1.05, 0.95], dtype=torch.float64).log()
    outlier = steps[0].worst_predicted
    assert outlier[:4] == (0, 1, 1, 6)
    assert outlier[4:] == pytest.approx((3 / others.mean().exp().item(), others.std().item()), rel=2e-2)
    assert steps[0].largest_gradient[:4] == (0, 1, 1, 6)


def test_the_unexpected_loss_of_each_row_under_a_fused_loss(steps):
    """The head is never called, and one row has no label."""
    model, batch = build("llama", num_hidden_layers=1, initializer_range=0.3), padded([8, 8, 8, 5])
    labels = batch["labels"].index_fill(0, torch.tensor(1), -100)
    with Monitor(model) as monitor, monitor.step():
        hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        F.cross_entropy(F.linear(hidden, model.lm_head.weight).mT, labels).backward()
    weight, labelled = model.lm_head.weight.double(), labels >= 0
    logp = (hidden.double() @ weight.T).log_softmax(-1)
    unexpected = F.nll_loss(logp.mT, labels, reduction="none") + (logp.exp() * logp).sum(-1)  # loss less entropy
    norms = ((logp.exp() - F.one_hot(labels.clamp(min=0), logp.shape[-1])) @ weight).norm(dim=-1)
    scores = ((unexpected * labelled).sum(1) / (norms * labelled).sum(1))[[0, 2, 3]]
    ratio = (scores.max() - (scores.sum() - scores.max()) / 2).exp().item()
    assert steps[0].worst_predicted[:5] == pytest.approx((0, 0, [0, 2, 3][scores.argmax()], 3, ratio), rel=2e-3)


def test_no_row_is_named_where_time_may_come_first(steps):
    model = nn.Sequential(nn.Embedding(128, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(8, 128))
    with Monitor(model) as monitor, monitor.step():
        model(tokens(9, 4)).square().mean().backward()
    assert steps[0].worst_predicted is steps[0].largest_gradient is None
    assert "throughput/samples_per_second" not in monitor.latest()["scalars"]


def test_a_note_on_closing_reaches_the_run_file_and_makes_no_record(tmp_path):
    model, sink = Nano(layers=1), ListSink()
    with Monitor(model, sinks=[sink, JsonlSink(tmp_path)], interval=40) as monitor:
        for step in range(1, 46):
            with monitor.step():
                monitor.log("loss", 9.0 if step == 45 else 1 + step % 3 / 100)
    records = load_run(tmp_path)
    assert [record["step"] for record in records] == [record["step"] for record in sink.records] == [1, 40]
    assert [note["step"] for note in records[-1]["notes"]] == [45]


def poison(model, rows, when):
    def hook(module, args, output):
        return output.index_fill(0, torch.tensor(rows), math.nan) if when() else None

    model.transformer.h[1].mlp.register_forward_hook(hook)


@pytest.mark.parametrize(("rows", "row"), [([2], 2), ([0, 3], None)])
def test_a_nan_names_its_micro_batch_and_row_and_only_then_is_a_row_saved(tmp_path, rows, row):
    model, now = Nano(), [0, 0]
    poison(model, rows, lambda: now == [3, 1])
    with Monitor(model, interval=4, save_rows=True, sinks=[JsonlSink(tmp_path)]) as monitor:
        for now[0] in range(1, 5):
            with monitor.step():
                for now[1] in range(3):
                    model(tokens(4, seed=now[0] * 3 + now[1])).sum().backward()
            model.zero_grad()
    (alert,) = monitor.latest()["alerts"]
    place = [alert[key] for key in ("kind", "step", "layer", "rank", "micro_batch", "row")]
    assert place == ["nonfinite", 3, "transformer.h.1", None, 1, row]
    saved = [json.loads(path.read_text())["input_ids"] for path in tmp_path.glob("row-*.json")]
    assert saved == ([] if row is None else [tokens(4, seed=10)[row].tolist()])


def test_rows_are_private_by_default(tmp_path):
    model = Nano()
    poison(model, [1], lambda: True)
    with Monitor(model, sinks=[JsonlSink(tmp_path)]) as monitor, monitor.step():
        model(tokens())
    assert monitor.latest()["alerts"][0]["row"] == 1
    assert [path.suffix for path in tmp_path.iterdir()] == [".jsonl"]
    with pytest.raises(ValueError, match="JsonlSink"):
        Monitor(model, save_rows=True)


def test_a_nan_loss():
    model = Nano()
    with Monitor(model, interval=3) as monitor:
        for step in range(1, 4):
            with monitor.step():
                model(tokens()).sum().backward()
                monitor.log("loss", math.nan if step == 2 else 1.0)
    (alert,) = monitor.latest()["alerts"]
    assert (alert["kind"], alert["step"], "loss" in alert["message"]) == ("nonfinite", 2, True)


@pytest.mark.parametrize("raises", [True, False])
def test_a_nan_after_the_last_sample_is_told_on_closing(raises):
    model, sink, called = Nano(), ListSink(), []

    def train():
        with Monitor(model, sinks=[sink], on_alert=called.append) as monitor:
            for step in range(1, 4):
                model.transformer.h[1].norm.weight.data[0] = math.nan if step == 3 else 1
                with monitor.step():
                    model(tokens()).sum().backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=raises)

    with pytest.raises(RuntimeError, match="non-finite") if raises else contextlib.nullcontext():
        train()
    assert [(alert["step"], alert["layer"]) for alert in called] == [(3, "transformer.h.1")]
    assert sink.records[-1]["alerts"] == called


@pytest.mark.parametrize("seen_at", [6, 7], ids=["sampled", "pending"])
def test_going_back_to_a_checkpoint_forgets_a_later_nan(seen_at):
    model = Nano()

    def train(steps, value=1.0):
        model.transformer.h[1].norm.weight.data[0] = value
        for _ in range(steps):
            model.zero_grad()
            with monitor.step():
                model(tokens()).sum().backward()

    with Monitor(model, interval=seen_at, on_alert="stop") as monitor:
        train(5)
        state = monitor.state_dict()
        train(1, math.nan)
        assert monitor.should_stop == (seen_at == 6)
        monitor.load_state_dict(state)
        train(9)
        assert not monitor.should_stop


def test_only_the_steps_around_an_incident_are_written_and_each_once():
    recorder, written = StepDetails(), []
    incidents = {50: [{"step": 43}], 60: [{"step": 55, "since": 53}], 400: [{"step": 399, "since": 200}]}
    for last in range(10, 501, 10):
        steps = [Step(number, act_rms={"a": 1.0}) for number in range(last - 9, last + 1)]
        written += [step.number for step in recorder.add(steps, incidents.get(last, []))]
    assert written == [*range(35, 64), *range(192, 232), *range(391, 408)]
    assert [step.number for step in recorder.last()] == list(range(485, 501))
    recorder.add([], [{"step": 498}])
    assert [step.number for step in recorder.last()] == list(range(485, 490))


@pytest.mark.parametrize("raises", [False, True])
def test_a_calm_run_writes_only_its_last_window(tmp_path, raises):
    model = Nano(layers=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    monitor = Monitor(model, optimizer=optimizer, sinks=[JsonlSink(tmp_path)], mute=["stalled_weights"])
    with contextlib.suppress(KeyError), monitor:
        for step in range(1, 34):
            with monitor.step():
                model(tokens()).square().mean().backward()
                if raises and step == 33:
                    raise KeyError
            optimizer.zero_grad()
    (window,) = [
        line["window"] for line in map(json.loads, find_run(tmp_path).read_text().splitlines()) if "window" in line
    ]
    assert (window["reason"], window["step"]) == ("error" if raises else "end", list(range(18, 34)))
    assert window["history"]["lr"][0] == 0
    assert window["act_rms"]["transformer.h.0"][-1] == window["act_rms"]["transformer.h.0"][0] > 0
