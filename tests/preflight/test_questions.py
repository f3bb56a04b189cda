"""Each question's planted faults and healthy look-alikes, in a plain loop, under the Trainer and on a GPU."""

import functools

import pytest

from . import programs
from .forked import check_all, failures

pytestmark = pytest.mark.slow
LOOPS = [
    pytest.param(loop, marks=[pytest.mark.xdist_group(loop), *[pytest.mark.gpu] * (loop == "on_a_gpu")])
    for loop in programs.LOOPS
]


@functools.cache
def checked(loop):
    names = [name for name in programs.PROGRAMS if name.endswith(loop)]
    return check_all(programs.__name__, *names, on_a_gpu=loop == "on_a_gpu")


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", programs.FAULTS)
def test_a_fault_fails_its_check_alone(name, loop):
    _, question, layer, words, also = programs.FAULTS[name]
    words = words.replace("'cpu'", "'cuda'") if loop == "on_a_gpu" else words
    found = failures(checked(loop)[f"{name} {loop}"])
    assert set(found) == {question, *also}, found
    assert (found[question]["layer"], words in found[question]["message"]) == (layer, True), found


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", programs.HEALTHY)
def test_what_is_meant_fails_nothing(name, loop):
    found, (_, statuses) = checked(loop)[f"{name} {loop}"], programs.HEALTHY[name]
    assert not failures(found)
    assert {question: found[question]["status"] for question in statuses} == statuses, found
