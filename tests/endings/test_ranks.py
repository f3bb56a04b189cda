"""Joining the statuses of many ranks, and telling a hang from long work."""

import math
import os
import time

import pytest

from internal_metrics.core.stalls import Stall
from internal_metrics.core.status_file import StatusFile
from internal_metrics.runfile.attempts import Attempt
from internal_metrics.runfile.ending import ending_of
from internal_metrics.runfile.status import Failure, Place, Process, Status

ELSEWHERE = Process(machine="another", pid=1, started=0)
BACKWARD, LOADING = Place(in_step=True, phase="backward"), Place(in_step=False, phase="data loading")


def waits(place, is_overdue=True, **fields):
    return Status(step=24, place=place, waited=700, usual=2, is_overdue=is_overdue, **fields)


def raised(peer=None, at=0.0):
    return Status(state="crashed", step=24, time=at, place=BACKWARD, failure=Failure(type=f"Error{at}", peer=peer))


@pytest.fixture
def joined(tmp_path):
    def join(statuses, age=0, ranks=None):
        now = time.time() - age
        for rank, status in enumerate(statuses):
            update = {"rank": rank, "process": ELSEWHERE, "time": now + status.time}
            StatusFile(tmp_path, "a", rank).write(status.model_copy(update=update))
        return ending_of(Attempt(0, "a", ELSEWHERE), tmp_path, ranks or len(statuses), now)

    return join


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (waits(LOADING), "rank 1731 stopped after step 24, in data loading"),
        (waits(Place(in_step=False, phase="between steps", collective="barrier")), "rank 1731 stopped after step 24"),
        (Status(step=1), "rank 1731 gave no sign"),
        (Status(state="finished", step=24), "rank 1731 stopped after step 24, having left"),
    ],
)
def test_the_rank_that_differs_among_thousands(joined, odd, words):
    ending = joined([odd if rank == 1731 else waits(BACKWARD) for rank in range(2048)])
    assert (ending.state, ending.rank) == ("hung", 1731)
    assert words in ending.text
    assert ending.text.endswith("and the others wait in backward, in step 25.")


def test_ranks_that_wait_for_a_long_evaluation_do_not_hang(joined):
    evaluates = waits(Place(in_step=False, phase="evaluation"), is_overdue=False)
    assert joined([evaluates, waits(BACKWARD)]).state == "running"
    ending = joined([evaluates, raised("timeout")])
    assert (ending.state, ending.rank) == ("hung", 0)


def test_the_first_rank_with_an_exception_of_its_own(joined):
    ending = joined([raised("lost", at=-9), raised(at=-2), raised(at=-5), Status()])
    assert (ending.state, ending.rank, ending.status.failure.type) == ("crashed", 2, "Error-5")


def test_a_job_on_another_machine_is_killed_once_it_falls_silent(joined):
    assert joined([Status(step=7), Status()], age=60).state == "running"
    ending = joined([Status(step=7), Status()], age=200)
    assert (ending.state, ending.rank, ending.text[:19]) == ("killed", None, "Killed after step 7")


def test_a_kill_near_the_memory_limit_says_so(joined):
    assert "Host memory was nearly full" in joined([Status(host_memory=2**34, host_room=2**26)], age=200).text
    assert "memory" not in joined([Status(host_memory=2**34, host_room=2**34)], age=200).text


def test_ranks_without_a_shared_folder_are_counted(joined):
    assert "Only 2 of 16 ranks have a status here" in joined([waits(BACKWARD)] * 2, ranks=16).text


def test_a_flight_recorders_dump_is_named_unless_it_is_an_earlier_jobs(joined, tmp_path):
    dump = tmp_path / "trace_rank_0"
    statuses = [waits(BACKWARD, flight_recorder=str(dump))] * 2
    assert joined(statuses).flight_recorder is None
    dump.touch()
    assert f"flight recorder has a dump: {dump}" in joined(statuses).text
    os.utime(dump, (-5, -5))
    assert joined(statuses).flight_recorder is None


def after_steps(seconds, timeout=math.inf):
    stall, now = Stall(0.0, 0, timeout), 0.0
    for done, length in enumerate(seconds, 1):
        stall.note_steps(now := now + length, done)
    return stall, now


@pytest.mark.parametrize(
    ("steps", "timeout", "phase", "patience"),
    [
        ([600, 0.1, 0.1], math.inf, "backward", 10),
        ([1, 3, 1], math.inf, "backward", 30),
        ([1, 3, 1], 20, "backward", 10),
        ([1, 400, 400], 600, "backward", 600),
        ([1, 1, 1], math.inf, "compilation", 300),
        ([1, 1, 1], 400, "saving", 200),
        ([], math.inf, "forward", 300),
    ],
)
def test_how_long_a_rank_may_be_still(steps, timeout, phase, patience):
    stall, now = after_steps(steps, timeout)
    assert not stall.is_overdue(now + 0.99 * patience, phase)
    assert stall.is_overdue(now + 1.01 * patience, phase)
    assert stall.is_late(now + 0.51 * patience)


@pytest.mark.parametrize(
    ("places", "phase", "hangs"), [(3, "data loading", True), (50, None, False), (50, "forward", True)]
)
def test_a_stack_that_keeps_changing_is_work(places, phase, hangs):
    stall, now = after_steps([0.1] * 5)
    for look in range(600):
        stall.note_stack(now := now + 0.1, look % places, phase)
    assert stall.is_overdue(now, phase) == hangs


def test_a_short_status_replaces_a_longer_one_of_an_earlier_writer(joined):
    joined([waits(BACKWARD)])
    assert joined([raised()]).state == "crashed"
    assert joined([Status(state="finished")]).state == "finished"
