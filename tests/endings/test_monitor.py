"""How a run ends in this process, what its verdict could not judge, and that nothing is lost."""

import contextlib
import json
import math
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

from internal_metrics import Monitor, load_history, load_run
from internal_metrics.core import stalls
from internal_metrics.runfile import reader
from internal_metrics.runfile.load import find_run
from internal_metrics.sinks import JsonlSink, TensorBoardSink
from tests.support import ListSink

from .jobs import Model

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics")


class Loop:
    def __init__(self, folder, *sinks, **fields):
        torch.manual_seed(0)
        self.model = Model()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        fields = {"optimizer": self.optimizer, "mute": []} | fields
        self.monitor = Monitor(self.model, sinks=[JsonlSink(folder), *sinks], **fields)

    def steps(self, count, highest=32):
        for _ in range(count):
            with self.monitor.step():
                ids = torch.randint(highest - 32, highest, (4, 6))
                self.model(ids, ids)["loss"].backward()
                self.optimizer.step()
                self.optimizer.zero_grad()


@pytest.fixture
def summary(cli, tmp_path):
    return lambda path=tmp_path: cli("summary", path, "--json").json


def test_a_crash_in_step_1_has_a_file_and_its_text_reaches_no_tracker(tmp_path, summary):
    loop = Loop(tmp_path, own := ListSink(), TensorBoardSink(tmp_path / "board"))

    def fail(hidden):
        raise ValueError("a secret row")

    loop.model.layers[0].fault = fail
    with pytest.raises(ValueError, match="secret"), loop.monitor:
        loop.steps(1)
    found = summary()
    assert (found["state"], found["status"], found["ending"]["module"]) == ("crashed", "trouble", "layers.0")
    assert found["verdict"].startswith("Crashed in step 1, in the forward pass")
    assert "secret" not in repr(own.records)
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "board").glob("*"))


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "finished"),
        (SystemExit(143), "interrupted"),
        (SystemExit(3), "crashed"),
        (StopIteration(), "finished"),
        (RuntimeError("\udc80" * 10**6), "crashed"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_leaves_the_with_block(tmp_path, summary, error, state):
    loop = Loop(tmp_path)
    with pytest.raises(type(error)), loop.monitor:  # noqa: PT012
        loop.steps(2)
        raise error
    assert (summary()["state"], summary()["last_step"]) == (state, 2)
    assert [path.suffix for path in tmp_path.iterdir()] == [".jsonl"]


def test_an_exception_counts_until_training_goes_on(tmp_path, summary):
    for more, state in ((0, "crashed"), (1, "finished")):
        loop = Loop(tmp_path / state)
        with loop.monitor:
            loop.steps(2)
            with contextlib.suppress(IndexError):
                loop.steps(1, highest=64)
            loop.steps(more)
        assert summary(tmp_path / state)["state"] == state


def test_a_run_inside_an_exception_handler_finishes(tmp_path, summary):
    try:
        raise KeyError("no checkpoint to resume from")
    except KeyError:
        loop = Loop(tmp_path)
        loop.steps(1)
        loop.monitor.close()
    assert summary()["state"] == "finished"


def test_a_launcher_that_catches_the_exception_and_exits(tmp_path, summary):
    loop, original = Loop(tmp_path), sys.exit
    loop.steps(1)
    with contextlib.suppress(SystemExit):
        try:
            raise OSError("no shard")
        except OSError:
            sys.exit(1)
    loop.monitor.close()
    assert "OSError: no shard" in summary()["verdict"]
    assert sys.exit is original


def test_nothing_remains_of_a_hang_if_training_goes_on(tmp_path, summary, monkeypatch):
    monkeypatch.setattr(stalls, "_LONGEST", 0.2)
    loop = Loop(tmp_path)

    def wait_for(state):
        deadline = time.monotonic() + 30
        while (found := summary())["state"] != state and time.monotonic() < deadline:
            time.sleep(0.5)
        return found

    with loop.monitor:
        loop.steps(3)
        assert wait_for("hung")["verdict"].startswith("Hung for")
        loop.steps(3)
    assert (summary()["state"], summary()["verdict"]) == ("finished", "No alerts up to step 6.")
    assert len(list(tmp_path.iterdir())) == 1


def test_a_crash_names_the_last_checkpoint_and_keeps_the_trouble_before_it(tmp_path, summary):
    for is_broken in (False, True):
        loop = Loop(folder := tmp_path / str(is_broken))
        with pytest.raises(IndexError), loop.monitor:  # noqa: PT012
            for path in ("first.pt", "last.pt", "last.pt"):
                loop.steps(4)
                (tmp_path / path).touch()
                loop.monitor.log_checkpoint(tmp_path / path)
                loop.model.head.weight.data[0] = math.nan if is_broken and path == "last.pt" else 0
            loop.steps(1, highest=64)
        assert summary(folder)["checkpoint"]["step"] == (4 if is_broken else 12)
    verdict = summary(folder)["verdict"]
    assert verdict.index("Crashed in step 13") < verdict.index("since step 9: nonfinite in head")
    assert "The last good checkpoint, last.pt of step 8, was overwritten by that of step 12." in verdict


def failing_rule(sample):
    raise KeyError


@pytest.mark.parametrize(
    ("fields", "name", "status"),
    [
        ({"optimizer": None}, "optimizer", "healthy"),
        ({"mute": ["loss_spike"]}, "loss_spike", "healthy"),
        ({"checks": False}, "checks", "healthy"),
        ({"rules": [failing_rule]}, "failing_rule", "healthy"),
        ({}, "monitor", "unchecked"),
        ({}, "loss", "unchecked"),
    ],
)
def test_the_verdict_says_what_was_not_checked(tmp_path, summary, fields, name, status):
    loop = Loop(tmp_path, **fields)
    with loop.monitor:
        if name == "loss":
            with loop.monitor.step():
                loop.model.layers(torch.ones(1, 2, 8)).backward(torch.ones(1, 2, 8))
        else:
            loop.steps(2)
        if name == "monitor":
            loop.monitor._run.exchange.fail("the ranks cannot reach each other")
            loop.steps(5)
    found = summary()
    (gap,) = found["unchecked"]
    assert (gap["name"], found["status"], found["state"]) == (name, status, "finished")
    assert found["verdict"].endswith(f"Not checked: {gap['reason']}.")


@pytest.mark.parametrize("is_made_again", [False, True])
def test_a_folder_that_is_removed_loses_no_step(tmp_path, is_made_again):
    loop = Loop(folder := tmp_path / "out", interval=2)
    with loop.monitor:
        loop.steps(4)
        loop.monitor.latest()
        shutil.rmtree(folder)
        if is_made_again:
            folder.mkdir()
        loop.steps(3)
    assert load_history(folder)["step"] == list(range(1, 8))
    assert [record["step"] for record in load_run(folder)] == [1, 2, 4, 6]


def test_a_superseded_attempt_stays_visible(tmp_path, summary, cli):
    loop = Loop(tmp_path, interval=2)
    with loop.monitor:
        loop.steps(4)
        state, weights = loop.monitor.state_dict(), {k: v.clone() for k, v in loop.model.state_dict().items()}
        loop.model.head.weight.data[0] = math.nan
        loop.steps(2)
        loop.model.load_state_dict(weights), loop.optimizer.state.clear()
        loop.monitor.load_state_dict(state | {"optimizers_with_moments": []})
        loop.steps(4)
    found = summary()
    (attempt,) = found["superseded"]
    assert (found["status"], attempt["last_step"], attempt["resumed_from"]) == ("healthy", 6, 4)
    assert [alert["kind"] for alert in attempt["alerts"]] == ["nonfinite"]
    assert "It had raised nonfinite at step 5" in cli("summary", tmp_path).text


def test_joined_files_are_refused(tmp_path, cli):
    for name in "ab":
        with (loop := Loop(tmp_path / name)).monitor:
            loop.steps(1)
    (joined := tmp_path / "joined.jsonl").write_bytes(b"".join(find_run(tmp_path / name).read_bytes() for name in "ab"))
    done = cli("summary", joined)
    assert done.status == 2
    assert "several runs" in done.error


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_a_line_that_is_too_long_is_skipped(tmp_path, summary, monkeypatch, ending):
    with (loop := Loop(tmp_path)).monitor:
        loop.steps(1)
    monkeypatch.setattr(reader, "MOST_LINE_BYTES", 50_000)
    lines = find_run(tmp_path).read_bytes().splitlines(keepends=True)
    long = json.dumps({"history": {"step": [2], "x" * 200_000: [1]}}).encode() + ending
    find_run(tmp_path).write_bytes(b"".join([*lines[:-1], long, lines[-1]] if ending else [*lines, long]))
    found = summary()
    assert (found["state"], found["last_step"], found["damaged_lines"]) == ("finished", 1, [len(lines)] * len(ending))


def test_an_internal_error_has_exit_status_2(tmp_path, cli, monkeypatch):
    with (loop := Loop(tmp_path)).monitor:
        loop.steps(1)
    monkeypatch.setattr(reader, "parse_line", lambda *_: 1 / 0)
    assert cli("summary", tmp_path).status == 2


def test_older_formats_open_with_the_state_that_they_imply(summary):
    released = Path(__file__).parents[1] / "released"
    first = summary(released / "0.1.0" / "run")
    assert (first["state"], first["unchecked"][-1]["name"]) == (None, "state")
    finished, crashed = (summary(released / "0.2.0" / "endings" / f"{name}.jsonl") for name in ("finished", "crashed"))
    assert (finished["state"], crashed["state"], crashed["status"]) == ("finished", "crashed", "trouble")
    assert "no loss was seen" in finished["verdict"]


@pytest.mark.parametrize(("earlier", "state"), [(0, "crashed"), (1, "finished")])
def test_a_loop_that_skips_bad_batches_may_end_on_one(tmp_path, summary, earlier, state):
    loop = Loop(tmp_path)
    with loop.monitor:
        for _ in range(earlier + 1):
            loop.steps(3)
            with contextlib.suppress(IndexError):
                loop.steps(1, highest=1000)
    assert summary()["state"] == state
