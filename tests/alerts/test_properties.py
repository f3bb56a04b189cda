"""What holds of the detector on any series. Each seed draws another run."""

import math
import random

import pytest

from .test_every_step import brief, judge, series

pytestmark = pytest.mark.parametrize("seed", range(12))


def run(draw, count=300):
    """A loss that falls, and a norm, each with noise of a size of its own."""
    fall, noise, spread = draw.uniform(0, 6), draw.uniform(0.005, 0.06), draw.uniform(0.05, 0.4)
    losses = [(2 + fall / (1 + n / 30)) * draw.lognormvariate(0, noise) for n in range(count)]
    return losses, [draw.lognormvariate(0, spread) for _ in range(count)]


def eventful(draw):
    losses, norms = run(draw, 500)
    for values, most in ((losses, 3), (norms, 1000)):
        for _ in range(3):
            first, length, factor = draw.randrange(10, 480), draw.choice([1, 2, 5, 80]), most ** draw.random()
            values[first : first + length] = [value * factor for value in values[first : first + length]]
    losses[-60:] = [4 * value for value in losses[-60:]]
    return losses, norms


def severity(losses, norms, step):
    """2 for an alert at that step or in an incident that has had one, 1 for a note, and else 0."""
    alerts, notes = judge(series(losses, norms))
    return max(
        [2 for one in alerts if step - 20 <= one["step"] <= step + 2] + [one["step"] == step for one in notes] + [0]
    )


@pytest.mark.parametrize(("which", "length", "sizes"), [(0, 3, (1, 1.2, 1.5, 3, 1e3)), (1, 1, (1, 4, 12, 40, 1e6))])
def test_a_larger_spike_is_never_less_severe(seed, which, length, sizes):
    found = []
    for size in sizes:
        values = run(random.Random(seed))
        values[which][199 : 199 + length] = [value * size for value in values[which][199 : 199 + length]]
        found.append(severity(*values, 200))
    assert found == sorted(found)
    assert (found[0], found[-1]) == (0, 2)


def test_a_later_spike_is_never_less_severe(seed):
    draw = random.Random(seed)
    losses, norms = run(draw)
    norms[249] = 60.0
    assert severity(losses, norms, 250) == 2
    for step in draw.sample(range(20, 245), 4):
        norms[step] = draw.uniform(5, 60)
    assert severity(losses, norms, 250) == 2


def test_scaling_the_loss_changes_nothing(seed):
    losses, norms = eventful(random.Random(seed))
    found = [
        [brief(part, "kind", "step", "since") for part in judge(series([scale * loss for loss in losses], norms))]
        for scale in (1, 2**-12, 2**12)
    ]
    assert found[0][0]
    assert found[0] == found[1] == found[2]


def test_the_interval_changes_nothing(seed):
    losses, norms = eventful(random.Random(seed))
    losses[-2] = math.inf if seed % 2 else losses[-2]
    keys = "kind", "step", "since", "threshold"
    found = [
        [sorted(brief(part, *keys)) for part in judge(series(losses, norms), interval)] for interval in (1, 7, 50, 1000)
    ]
    assert found[0][0]
    assert all(other == found[0] for other in found)
