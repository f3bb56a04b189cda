"""Real processes end in each way, and `summary` gives the state, the rank and the place."""

import json
import sys

import pytest

from tests.autoattach.support import run

from . import jobs

pytestmark = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((train, world), id=f"{train}-{world}", marks=pytest.mark.xdist_group(f"endings-{train}-{world}"))
        for train in ("loop", "trainer")
        for world in (1, 2)
    ],
)
def ended(request, tmp_path_factory):
    (train, world), folder = request.param, tmp_path_factory.mktemp("endings")
    done = run(folder, "--", sys.executable, "-m", jobs.__name__, train, world)
    assert done.returncode == 0, done.stderr[-4000:]

    def read(fault):
        if fault in jobs.OF_TWO and world == 1:
            pytest.skip("it takes two ranks")
        return json.loads((folder / f"{train}-{fault}-{world}" / "summary.json").read_text())

    read.rank, read.folder = 1 if world > 1 else None, lambda fault: folder / f"{train}-{fault}-{world}"
    return read


def place(summary):
    return (summary["state"], *(summary["ending"].get(key) for key in ("rank", "steps_done", "phase", "module")))


@pytest.mark.parametrize("fault", ["none", "pause"])
def test_a_healthy_run_finishes_and_leaves_only_its_file(ended, fault):
    found = ended(fault)
    assert (found["state"], found["status"], found["exit"], found["alerts"]) == ("finished", "healthy", 0, [])
    assert (found["verdict"], found["ending"], found["unchecked"]) == ("No alerts up to step 30.", None, [])
    assert [path.suffix for path in (ended.folder(fault) / "internal_metrics").iterdir()] == [".jsonl"]


def test_an_exception_in_the_forward_pass(ended):
    found = ended("forward")
    assert (*place(found), found["exit"]) == ("crashed", ended.rank, 24, "forward", "embed", 1)
    assert found["verdict"].startswith("Crashed in step 25")
    assert "IndexError: index out of range in self. The batch had the usual shape [4, 6]." in found["verdict"]


def test_an_exception_in_the_loader(ended):
    found = ended("loader")
    assert place(found) == ("crashed", ended.rank, 24, "data loading", None)
    assert "OSError: shard 7 is corrupt" in found["verdict"]


@pytest.mark.parametrize("fault", ["sigterm", "sigkill"])
def test_a_signal_that_kills(ended, fault):
    found = ended(fault)
    assert (*place(found)[:3], found["status"], found["exit"]) == ("killed", ended.rank, 24, "trouble", 1)
    assert found["verdict"].startswith("Killed after step 24")


def test_ctrl_c_is_no_trouble(ended):
    found = ended("ctrl_c")
    assert (*place(found), found["exit"]) == ("interrupted", None, 24, "forward", "layers.1", 0)


def test_a_memory_cap(ended):
    found = ended("memory")
    assert place(found) == ("crashed", ended.rank, 24, "forward", "layers.1")
    weights = 4 * sum(parameter.numel() for parameter in jobs.Model().parameters())
    memory = found["ending"]["exception"]["memory"]
    assert memory["weights"] == weights
    assert 2 * weights <= memory["optimizer"] < 2.1 * weights
    assert "[4, 600], where [4, 6] is usual: it was unusually large, and the largest so far" in found["verdict"]


def test_a_loader_that_blocks(ended):
    found = ended("blocked")
    assert (*place(found), found["exit"]) == ("hung", ended.rank, 24, "data loading", None, 1)
    assert any("in __iter__" in frame for frame in found["ending"]["stacks"]["MainThread"])
    assert found["while alive"] == ("hung" if ended.rank is None else None)


def test_ranks_with_unequal_batch_counts(ended):
    found = ended("uneven")
    assert place(found)[:3] == ("hung", 1, 24)
    assert "rank 1 stopped after step 24" in found["verdict"]
    assert "the others wait in backward" in found["verdict"]


def test_a_mismatched_collective_inside_a_layer(ended):
    found = ended("collective")
    assert (*place(found), found["ending"]["collective"]) == ("hung", 1, 24, "forward", "layers.1", "recv")


def test_ranks_that_go_on_without_rank_0_are_not_called_healthy(ended, request):
    if "trainer" in request.node.name:
        pytest.skip("the Trainer does not join")
    found = ended("joined")
    assert (found["state"], found["status"]) == ("finished", "unchecked")
    assert found["unchecked"][0]["name"] == "monitor"
