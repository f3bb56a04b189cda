import os

import pytest

from internal_metrics.runfile.locate import locate, locate_all
from tests.sinks.records import record

from .files import NOON, write_file


def write(path, time=NOON):
    return write_file(path, [record(1)], time=time)


def test_the_newest_file_is_chosen_by_its_own_time_and_the_others_are_named(tmp_path):
    newest = write(tmp_path / "a.jsonl", NOON + 60)
    write(tmp_path / "b.jsonl")
    (tmp_path / "data.jsonl").write_text('{"text": "not a run"}\n')
    os.utime(newest, (0, 0))
    found = locate(tmp_path)
    assert (found.name, found.file) == (tmp_path.name, newest)
    assert found.source() == "a.jsonl, last written 2026-01-01 12:01:00 UTC; skipped b.jsonl (2026-01-01 12:00:00 UTC)"


def test_a_folder_of_runs_gives_each_once_and_one_that_has_written_nothing(tmp_path):
    trainer = write(tmp_path / "a" / "internal_metrics" / "run.jsonl")
    lightning = write(tmp_path / "b" / "lightning_logs" / "version_0" / "internal_metrics" / "run.jsonl")
    (tmp_path / "c" / "internal_metrics").mkdir(parents=True)
    (tmp_path / "no run" / "checkpoint-5").mkdir(parents=True)
    write(tmp_path / ".trash" / "run.jsonl")
    found = locate_all([tmp_path, tmp_path / "a", trainer])
    assert [(run.name, run.file) for run in found] == [("a", trainer), ("version_0", lightning), ("c", None)]
    with pytest.raises(ValueError, match=r"holds several runs: a, version_0\. Give one"):
        locate(tmp_path)
    assert locate(tmp_path / "b").file == lightning


def test_a_newer_file_without_a_header_is_named_as_skipped(tmp_path):
    older = write(tmp_path / "run-1.jsonl")
    (tmp_path / "run-2.jsonl").touch()
    assert locate(tmp_path)[1:3] == (older, [tmp_path / "run-2.jsonl"])
    assert not locate(older).skipped


def test_a_folder_of_our_name_without_a_run_file_hides_no_run(tmp_path):
    (tmp_path / "internal_metrics").mkdir()
    file = write(tmp_path / "a" / "run.jsonl")
    assert locate(tmp_path).file == file


def test_runs_go_in_the_order_of_their_numbers(tmp_path):
    for name in ("seed-10", "seed-2"):
        write(tmp_path / name / "run.jsonl")
    assert [run.name for run in locate_all([tmp_path])] == ["seed-2", "seed-10"]


def test_names_are_as_long_as_it_takes_to_tell_runs_apart(tmp_path):
    files = [write(tmp_path / name / "out" / "internal_metrics" / "run.jsonl") for name in "ab"]
    assert [run.name for run in locate_all([file.parent for file in files])] == ["a/out", "b/out"]


def test_a_missing_path_is_an_error_and_an_empty_folder_only_by_itself(tmp_path):
    file = write(tmp_path / "a" / "run.jsonl")
    (tmp_path / "b").mkdir()
    assert [run.file for run in locate_all([file, tmp_path / "b"])] == [file, None]
    with pytest.raises(FileNotFoundError, match="holds no run file"):
        locate(tmp_path / "b")
    with pytest.raises(FileNotFoundError, match="typo does not exist"):
        locate_all([file, tmp_path / "typo"])
