"""Each `yield` lets the command look at the files once. No test waits for a clock."""

import json
import math
import signal
import subprocess
import sys

import pytest

from internal_metrics.runfile import reader as run_reader
from internal_metrics.sinks import JsonlSink
from internal_metrics.terminal import follow as follow_module

from ..sinks.records import log, record
from .files import append, finding, header, history, run, sample


@pytest.fixture
def follow(cli, monkeypatch, capsys):
    """Follows a path. The script is sent what was printed since its last turn, and its end is Ctrl-C."""

    def start(path, script, *options):
        def between_polls(seconds):
            try:
                script.send(" ".join(capsys.readouterr().out.split()))
            except StopIteration:
                raise KeyboardInterrupt from None

        next(script)
        monkeypatch.setattr(follow_module.time, "sleep", between_polls)
        return cli("summary", path, "--follow", *options)

    return start


def test_from_an_empty_folder_through_an_alert_and_a_resume(follow, tmp_path, monkeypatch):
    file, parsed, parse = tmp_path / "internal_metrics" / "a.jsonl", [], run_reader.parse_line
    monkeypatch.setattr(run_reader, "parse_line", lambda text, catalog: parsed.append(text) or parse(text, catalog))
    first, bad = sample(2, {"act_max/h": 1.0}), sample(4, {"act_max/h": math.nan}, [finding("nonfinite", 3, "Gone.")])

    def script():
        assert "Waiting for a run" in (yield)
        run(file, history(1, loss=[3.0, 2.0]), first)
        assert "No alerts up to step 2." in (yield)
        append(file, bad[:30])
        assert (yield) == ""
        append(file, bad[30:], history(3, loss=[math.nan] * 2))
        printed = yield
        assert "Alert: nonfinite at step 3: Gone. step 4 loss NaN act_max NaN Dead since step 3" in printed
        assert (yield) == ""
        append(file, header(2), history(3, loss=[1.5, 1.0]), sample(4, {"act_max/h": 2.0}), b"junk\n")
        printed = yield
        assert printed.startswith("Resumed from step 2. Warning: skipped 1 damaged")
        assert printed.endswith("step 4 loss 1 act_max 2 No alerts up to step 4.")

    done = follow(tmp_path, script())
    assert (done.status, done.error) == (0, "")
    assert "loss █▅▃▁ 3 to 1" in done.text
    assert parsed.count(first) == 1


def test_each_value_is_printed_under_its_own_step(follow, tmp_path):
    def script():
        file = run(tmp_path / "a.jsonl", history(1, loss=[9.0]), sample(1, {"act_max/h": 1.0}))
        yield
        append(file, history(2, loss=[8.0, 7.0]))
        assert (yield) == "step 3 loss 7"
        append(file, sample(3, {"act_max/h": 3.0}), history(4, loss=[6.0]))
        assert (yield) == "step 3 act_max 3 step 4 loss 6"

    follow(tmp_path, script())


@pytest.mark.parametrize("name", ["", "a.jsonl"])
def test_a_fresh_run_takes_the_place_of_the_old_one(follow, tmp_path, name):
    def script():
        log(JsonlSink(tmp_path / name), [record(1)])
        assert "No alerts up to step 1." in (yield)
        log(JsonlSink(tmp_path / name), [record(1, alert="Fresh."), record(2), record(3)])
        printed = yield
        assert printed.startswith("Another run has begun.")
        assert "Fresh." in printed
        assert "damaged" not in printed

    assert follow(tmp_path / name, script()).status == 1


@pytest.mark.parametrize("name", ["", "a.jsonl"])
def test_a_renamed_file_is_followed_on_and_a_deleted_one_is_waited_for(follow, tmp_path, name):
    def script():
        file = run(tmp_path / "a.jsonl", sample(1))
        yield
        file = append(file.rename(tmp_path / "b.jsonl"), sample(2))
        printed = yield
        assert "Now following" in printed
        assert printed.endswith("UTC step 2")
        file.unlink()
        assert (yield) == ""
        run(tmp_path / "a.jsonl", sample(7))
        assert "No alerts up to step 7." in (yield)

    assert follow(tmp_path / name, script()).status == 0


def test_two_runs_that_write_to_one_folder_are_not_read_anew_or_mixed(follow, tmp_path):
    def script():
        a = run(tmp_path / "a.jsonl", sample(1))
        yield
        run(tmp_path / "b.jsonl", sample(50, alerts=[finding("mine", 50)]))
        yield
        append(a, sample(2))
        printed = yield
        assert printed.startswith("Now following")
        assert printed.endswith("step 2 No alerts up to step 2.")

    assert follow(tmp_path, script()).status == 0


def test_json_is_one_object_for_each_change(follow, cli, tmp_path):
    seen = []

    def script():
        file = run(tmp_path / "a.jsonl", sample(1))
        assert json.loads((yield))["last_step"] == 1
        assert (yield) == ""
        append(file, history(2, loss=[1.0]), sample(2, alerts=[finding("mine", 2)]))
        seen.append(json.loads((yield)))

    done = follow(tmp_path, script(), "--json")
    assert (done.status, done.out) == (1, "")
    assert seen == [cli("summary", tmp_path, "--json").json]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_a_real_process_writes_through_a_pipe_at_once_and_ends_on_ctrl_c(tmp_path):
    file = run(tmp_path / "a.jsonl", sample(1))
    program = (
        "import signal, internal_metrics.cli as c; signal.signal(2, signal.default_int_handler); signal.alarm(120)"
    )
    command = [sys.executable, "-c", f"{program}; c.main()", "summary", file, "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "No alerts" in line)
        append(file, sample(2, alerts=[finding("mine", 2)]))
        next(line for line in process.stdout if "Trouble since step 2" in line)
        process.send_signal(signal.SIGINT)
        _, error = process.communicate()
    assert (process.returncode, error) == (1, "")
