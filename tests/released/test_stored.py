"""What users stored with each release opens whole, and runs go on from it."""

import json
import math
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch

from internal_metrics import InternalMetricsCallback, MetricsConfig, Monitor, load_run
from internal_metrics.cli import main
from internal_metrics.lightning import InternalMetricsCallback as LightningCallback
from internal_metrics.sinks import JsonlSink, TensorBoardSink
from tests.report.digests import curves, data_of

from . import programs
from .conftest import NEW_DEFAULTS

pytestmark = pytest.mark.usefixtures("stored")


def run_file(folder):
    (path,) = Path(folder).glob("*.jsonl")
    return path


def read_json(path):
    return json.loads(Path(path).read_text())


def unpickle(path):
    return pickle.loads(Path(path).read_bytes())


def alerts(records):
    return [(alert["step"], alert["kind"], alert["layer"]) for record in records for alert in record["alerts"]]


def totals(records):
    return {record["step"]: record["scalars"]["tokens/total"] for record in records}


def spelled(value):
    """As the run file spells it, in which form NaN equals NaN."""
    return json.loads(json.dumps(value), parse_constant=str)


GROWTH = (6, "attn_logit_growth", "layers.0.attn")
NAN = (8, "nonfinite", "lm_head")
LATER_GROWTH = (8, "attn_logit_growth", "layers.1.attn")


@pytest.mark.parametrize(
    ("folder", "steps"),
    [
        ("run", [1, 2, 4, 6, 8]),
        ("resumed", [1, 2, 4, 6, 8, 10]),
        ("trainer/internal_metrics", [1, 2, 4]),
        ("lightning/internal_metrics", [1, 2, 3]),
    ],
)
def test_a_run_file_opens_whole(folder, steps, stored):
    lines = [json.loads(line) for line in run_file(folder).read_text().splitlines()]
    last_written = {line["step"]: line for line in lines if "step" in line}
    for path in (folder, run_file(folder)):
        records = load_run(path)
        assert [record["step"] for record in records] == steps
        for record in records:
            written = last_written[record["step"]]
            for part in ("scalars", "vectors"):
                assert spelled(record[part]) == written[part]
            added = dict.fromkeys(("since", "rank", "micro_batch", "row"))
            assert spelled(record["alerts"]) == [added | alert for alert in written["alerts"]]
            assert spelled(record["notes"]) == written.get("notes", [])
        history = [step for record in records for step in record["history"]["step"]]
        assert history == ([] if stored == "0.1.0" else list(range(1, steps[-1] + 1)))


def test_numbers_that_are_not_finite_come_back_as_floats():
    records = load_run("run")
    assert alerts(records) == [GROWTH, NAN, LATER_GROWTH]
    assert math.isnan(records[-1]["scalars"]["grad_norm/total"])
    assert math.isnan(records[-1]["alerts"][0]["value"])
    assert records[-1]["alerts"][0]["threshold"] == math.inf


def test_a_resume_supersedes_the_records_after_its_checkpoint():
    records = load_run("resumed")
    assert alerts(records) == [GROWTH, LATER_GROWTH]
    assert all(math.isfinite(record["scalars"]["grad_norm/total"]) for record in records)


@pytest.mark.parametrize("named", [False, True], ids=["folder", "file"])
def test_a_loop_resumes(named):
    before = run_file("run").read_bytes()
    sinks = [JsonlSink(run_file("run") if named else "run"), TensorBoardSink("new board")]
    programs.resumed_run(read_json("monitor_state.json"), sinks)
    assert run_file("run").read_bytes().startswith(before)
    records = load_run("run")
    assert totals(records) == {step: programs.tokens_up_to(step) for step in (1, 2, 4, 6, 8, 10)}
    # The first layer's episode is still open. The second's jump shows only against its remembered start.
    assert alerts(records) == [GROWTH, LATER_GROWTH]
    assert "Also in" not in records[-2]["alerts"][0]["message"]
    released = load_run("resumed")[-2]["alerts"][0]
    assert records[-2]["alerts"][0]["threshold"] == pytest.approx(released["threshold"])


@pytest.mark.parametrize(("part", "layers"), [("episodes", {"layers.0.attn", "layers.1.attn"}), ("memory", set())])
def test_that_resume_rests_on_the_stored_alert_state(part, layers):
    state, records = read_json("monitor_state.json"), programs.Records()
    state["alerts"][part] = {}
    programs.resumed_run(state, [records])
    messages = " ".join(alert["message"] for record in records for alert in record["alerts"])
    assert set(re.findall(r"layers\.\d\.attn", messages)) == layers


def test_a_trainer_resumes():
    checkpoint, before = Path("trainer/checkpoint-3"), run_file("trainer/internal_metrics").read_bytes()
    torch.save(programs.Toy().state_dict(), checkpoint / "pytorch_model.bin")
    trainer = programs.trainer("trainer", InternalMetricsCallback(**programs.TRAINER_SETTINGS), 6)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    assert run_file("trainer/internal_metrics").read_bytes().startswith(before)
    records = load_run("trainer/internal_metrics")
    assert totals(records) == {step: step * programs.TRAINER_TOKENS for step in (1, 2, 4, 6)}


def test_lightning_resumes():
    before = run_file("lightning/internal_metrics").read_bytes()
    programs.fit("lightning", LightningCallback(**programs.TRAINER_SETTINGS), 6, "lightning/last.ckpt")
    assert run_file("lightning/internal_metrics").read_bytes().startswith(before)
    records = load_run("lightning/internal_metrics")
    assert totals(records) == {step: step * programs.TRAINER_TOKENS for step in (1, 2, 3, 4, 6)}


def test_the_report(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["internal-metrics", "report", "run", "resumed", "trainer", "-o", "page.html"])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert not stopped.value.code
    printed = capsys.readouterr().out
    assert re.search(
        r"run: Dead since step 8: nonfinite in lm_head.*Before it: attn_logit_growth since step 6", printed
    )
    assert "resumed: Trouble since step 6: attn_logit_growth in layers.0.attn" in printed
    page, run = Path("page.html").read_text(encoding="utf-8"), data_of(Path("page.html"))[0]
    vectors = {f"{family}/{layer['name']}" for family, maps in run["vectors"] for layer in maps["layers"]}
    drawn, listed = {tag.strip("/") for tag in curves(run)} | vectors, [one["message"] for one in run["findings"]]
    for record in load_run("run"):
        assert all(alert["message"] in page and alert["message"] in listed for alert in record["alerts"])
        assert {*record["scalars"], *record["vectors"]} <= drawn


@pytest.mark.parametrize("name", ["config.yaml", "config.toml", "config.json", "config.pkl"])
def test_a_config(name):
    config = unpickle(name) if name.endswith(".pkl") else MetricsConfig.from_file(name)
    released, now = read_json("config.json"), json.loads(config.model_dump_json())
    assert (released["interval"], released["thresholds"]["attn_logit"]) == (50, 200)
    thresholds = released.pop("thresholds")
    assert {key for key in thresholds if now["thresholds"][key] != thresholds[key]} <= (
        set() if name.endswith(".pkl") else NEW_DEFAULTS
    )
    assert now.items() >= released.items()
    # Fields that came later are there too.
    fresh = MetricsConfig.from_file("config.yaml")
    for old, new in ((config, fresh), (config.thresholds, fresh.thresholds)):
        assert all(hasattr(old, field) for field in type(new).model_fields)


@pytest.mark.parametrize("name", ["config.yaml", "config.toml", "config.pkl"])
def test_a_config_still_tells_its_own_flags_from_its_presets(name):
    source = unpickle(name) if name.endswith(".pkl") else name
    config = InternalMetricsCallback(source, preset="full", thresholds={"growth": 3}).config
    assert (config.updates, config.weights) == (True, False)
    assert (config.thresholds.growth, config.thresholds.attn_logit) == (3, 200)


def test_a_model_that_was_pickled_while_monitored():
    assert b"internal_metrics.hooks.site\nDetached" in Path("model.pt").read_bytes()
    model, tokens = torch.load("model.pt", weights_only=False), programs.batch(1)["input_ids"]
    torch.testing.assert_close(model.state_dict(), programs.stock_model().state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model(tokens), programs.stock_model()(tokens))
    with Monitor(model, programs.SETTINGS) as monitor, monitor.step():
        model(tokens).sum().backward()
    assert monitor.latest()["scalars"]["tokens/step"] == tokens.numel()
    assert "attn_max_lse/1.self_attn" in monitor.latest()["scalars"]


@pytest.mark.parametrize("kind", ["trainer", "lightning"])
def test_a_pickled_callback_trains_with_its_settings_and_its_sink(kind):
    callback = unpickle(f"{kind}_callback.pkl")
    assert isinstance(callback, InternalMetricsCallback if kind == "trainer" else LightningCallback)
    assert callback.monitor is None
    if kind == "trainer":
        programs.trainer("new", callback, 4).train()
    else:
        programs.fit("new", callback, 4)
    for folder in ("new/internal_metrics", "extra"):
        assert totals(load_run(folder)) == {step: step * programs.TRAINER_TOKENS for step in (1, 2, 4)}
    assert "grad_norm/total" not in callback.monitor.latest()["scalars"]
