"""The history, notes and windows, on their way through the sinks and back."""

import json
import math
import random
import threading

import numpy as np
import pytest

from internal_metrics import load_history, load_run
from internal_metrics.catalog import Catalog
from internal_metrics.runfile.load import load_windows
from internal_metrics.sinks import JsonlSink, TensorBoardSink, WandbSink, worker
from internal_metrics.sinks.group import SinkGroup
from internal_metrics.steps import NonFinite, Outlier, Step
from tests.readback import tensorboard_points, wandb_alerts, wandb_points
from tests.support import ListSink

from .records import log, record, untimed_run
from .test_jsonl import strict_lines


def columns(first, last, sign=1):
    return {"step": list(range(first, last + 1)), "loss": [sign * float(step) for step in range(first, last + 1)]}


def sampled(first, last, sign=1, **options):
    return record(last, **options) | {"history": columns(first, last, sign)}


def interrupted_run(make_sink, prefix=""):
    """Saved at step 15, stopped at 23, resumed from 15 with negative losses, and ended at 22."""
    catalog = Catalog(prefix=prefix)
    group = SinkGroup([make_sink()], strict=True, catalog=catalog)
    first = sampled(1, 10, prefix=prefix) | {"notes": record(4, alert="a hard batch")["alerts"]}
    first["history"]["reward"] = [math.nan] * 9 + [0.5]
    group.write(first)
    catalog.trainer_names.add("eval_loss")
    group.write_history({"step": [10], "eval_loss": [7.0]})
    group.write_history(columns(11, 15))
    state = group.state_dict()
    group.write(sampled(11, 20, prefix=prefix))
    group.write_history(columns(21, 23))
    group.close()
    group.raise_pending()
    group = SinkGroup([make_sink()], strict=True, catalog=Catalog(prefix=prefix))
    group.resume(15, state)
    group.write(sampled(16, 20, -1, prefix=prefix))
    group.write_history(columns(21, 22, -1))
    group.close()
    group.raise_pending()


RESUMED = [(step, step if step <= 15 else -step) for step in range(1, 23)]


def test_the_run_file_gives_each_step_once(tmp_path):
    interrupted_run(lambda: JsonlSink(tmp_path))
    history = load_history(tmp_path)
    assert list(zip(history["step"], history["loss"], strict=True)) == RESUMED
    assert history["eval_loss"] == pytest.approx([math.nan] * 9 + [7] + [math.nan] * 12, nan_ok=True)
    first, second = load_run(tmp_path)
    assert (first["history"]["loss"], second["history"]["loss"]) == (history["loss"][:10], history["loss"][10:20])
    assert (first["notes"], second["notes"]) == (record(4, alert="a hard batch")["alerts"], [])


def test_a_resume_keeps_the_steps_that_only_a_superseded_record_carried(tmp_path):
    state = log(JsonlSink(tmp_path), [sampled(1, 10), sampled(11, 20)])
    log(JsonlSink(tmp_path), [], resume=(15, state))
    assert load_history(tmp_path) == columns(1, 15)


def test_a_record_that_goes_back_supersedes_the_history_too(tmp_path):
    log(JsonlSink(tmp_path), [sampled(1, 4), sampled(5, 8), sampled(5, 6, -1)])
    assert load_history(tmp_path)["loss"] == [1, 2, 3, 4, -5, -6]


def test_late_steps_find_their_place_and_nan_replaces_nothing(tmp_path):
    sink = JsonlSink(tmp_path)
    sink.write_history({"step": [1, 4], "loss": [1.0, math.inf]})
    sink.write_history({"step": [1, 3], "loss": [math.nan, 3.0], "kl": [0.5, math.nan]})
    sink.close()
    assert repr(load_history(tmp_path)) == "{'step': [1, 3, 4], 'loss': [1.0, 3.0, inf], 'kl': [0.5, nan, nan]}"
    assert len(strict_lines(next(tmp_path.iterdir()))) == 3


def test_alerts_at_the_end_join_the_record_of_their_step(tmp_path):
    log(JsonlSink(tmp_path), [record(5), record(5, alert="look") | {"scalars": {}, "vectors": {}}])
    assert untimed_run(tmp_path) == [record(5) | {"alerts": record(5, alert="look")["alerts"]}]


def test_a_step_takes_under_300_bytes_and_keeps_float32(tmp_path):
    draw, names = random.Random(0).random, ("loss", "lr", "grad_norm", "seconds", "wait_seconds")
    written = {name: [float(np.float32(1e-4 * draw())) for _ in range(100)] for name in names}
    written["tokens"] = [12_345_678_901.0] * 100
    sink = JsonlSink(tmp_path / "run.jsonl")
    for row in range(100):  # a line for each step, which costs most
        sink.write_history({"step": [10**6 + row]} | {name: [values[row]] for name, values in written.items()})
    sink.close()
    assert (tmp_path / "run.jsonl").stat().st_size < 300 * 100
    history = load_history(tmp_path)
    assert (history["loss"], history["tokens"]) == (written["loss"], written["tokens"])
    assert np.float32(history["lr"]).tolist() == written["lr"]


@pytest.mark.parametrize("damage", [b"\0\0\n", b'{"history":{"step":[3,4],"loss":[3]}}\n', b'{"history":{"st\n'])
def test_damaged_and_cut_off_history(tmp_path, damage):
    file = tmp_path / "run.jsonl"
    log(JsonlSink(file), [sampled(step, step + 1) for step in (1, 3, 5, 7)])
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join([*lines[:3], damage, *lines[4:7], lines[7][:30]]))
    with pytest.warns(UserWarning, match="skipped 1 damaged line.*line 4"):
        assert load_history(file)["step"] == [1, 2, 5, 6]


def test_load_history_parses_no_record(tmp_path, monkeypatch):
    log(JsonlSink(tmp_path), [sampled(1, 2), sampled(3, 4)])
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda line: parsed.append(line) or loads(line))
    assert load_history(tmp_path) == columns(1, 4)
    assert not [line for line in parsed if b"scalars" in line]


def test_tensorboard_gets_each_point_once(tmp_path):
    interrupted_run(lambda: TensorBoardSink(tmp_path), "in/")
    points = {tag: found for tag, found in tensorboard_points(tmp_path).items() if "step/" in tag}
    assert points == {"in/step/loss": RESUMED, "in/step/reward": [(10, 0.5)]}
    assert not tensorboard_points(tmp_path, "text")


def test_wandb_gets_each_point_once_in_each_attempt(tmp_path):
    import wandb

    with wandb.init(mode="offline", dir=str(tmp_path), settings=wandb.Settings(silent=True, console="off")) as run:
        interrupted_run(lambda: WandbSink(run))
    WandbSink(run).write_history(columns(23, 24))  # after its owner has finished the run
    wandb.teardown()
    assert wandb_points(tmp_path, "step/loss") == [(step, step) for step in range(1, 24)] + RESUMED[15:]
    assert wandb_points(tmp_path, "step/reward") == [(10, 0.5)]
    assert wandb_points(tmp_path, "step/eval_loss") == wandb_alerts(tmp_path) == []


def test_a_users_sink_gets_only_records_and_its_own_copy():
    sink, one = ListSink(), sampled(1, 2) | {"notes": record(2, alert="note")["alerts"]}
    group = SinkGroup([sink], strict=True)
    group.write(one)
    group.write_history(columns(3, 4))
    group.write_window("end", [Step(4)])
    group.close()
    group.raise_pending()
    assert sink.records == [one]
    sink.records[0]["history"]["loss"].clear()
    sink.records[0]["notes"][0].clear()
    assert (one["history"], one["notes"][0]["message"]) == (columns(1, 2), "note")


@pytest.mark.parametrize(("limit", "size", "whole"), [("MAX_RECORDS", 3, True), ("MAX_VALUES", 100, False)])
def test_a_full_queue_drops_records_before_history(tmp_path, monkeypatch, limit, size, whole):
    entered, release = threading.Event(), threading.Event()

    class Stuck(JsonlSink):
        def write(self, record):
            entered.set()
            release.wait()
            super().write(record)

    monkeypatch.setattr(worker, limit, size)
    group = SinkGroup([Stuck(tmp_path)], strict=True)
    group.write(sampled(1, 2))
    entered.wait()
    with pytest.warns(UserWarning, match="not keeping up"):  # noqa: PT031
        for step in range(3, 201, 2):
            group.write(sampled(step, step + 1))
    release.set()
    group.close()
    assert [one["step"] for one in load_run(tmp_path)] == ([2, 196, 198, 200] if whole else [2, 198, 200])
    assert load_history(tmp_path)["step"] == [1, 2, *range(3 if whole else 147, 201)]


def test_windows_come_back_by_step_and_honour_resumes(tmp_path):
    def step(number, norm):
        outlier = Outlier(1, 0, 3, 16, math.inf, 0.25)
        return Step(number, {"loss": 2.0}, grad_norms={"a": norm}, act_rms={"b": 1.5}, worst_predicted=outlier)

    broken = Step(3, grad_norms={"c": math.inf}, nonfinite=NonFinite(3, "c", "backward", rank=1))
    group = SinkGroup([JsonlSink(tmp_path)], strict=True)
    group.write_window("alert", [step(2, 1.23456789), broken])
    group.write_window("error", [step(4, 1.0), step(5, 1.0)])
    group.resume(3, group.state_dict())
    group.write_window("end", [step(4, 7.0)])
    group.close()
    assert load_windows(tmp_path) == {2: step(2, 1.235), 3: broken, 4: step(4, 7.0)}
    lines = strict_lines(next(tmp_path.iterdir()))
    assert [line["window"]["reason"] for line in lines if "window" in line] == ["alert", "error", "end"]
    assert (untimed_run(tmp_path), load_history(tmp_path)) == ([], {"step": []})


def test_files_beside_the_run_file_never_overwrite(tmp_path):
    sink = JsonlSink(tmp_path / "new" / "run.jsonl")
    paths = [sink.write_beside("row", {"ids": (number, math.nan)}) for number in range(3)]
    assert [path.name for path in paths] == ["row.json", "row.1.json", "row.2.json"]
    assert [strict_lines(path) for path in paths] == [[{"ids": [number, "NaN"]}] for number in range(3)]
    with pytest.raises(ValueError, match="not a file name"):
        sink.write_beside("a/row", 1)
    assert set((tmp_path / "new").iterdir()) == set(paths)
