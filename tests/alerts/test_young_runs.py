"""Spikes early in a run."""

import math

import pytest

from .test_every_step import brief, judge, noisy, series


@pytest.mark.parametrize(("step", "norm"), [(30, 25.0), (30, 200.0), (200, 25.0)])
def test_a_lone_spike_counts_in_a_young_run_too(step, norm):
    norms = noisy(1, 240)
    norms[step - 1] = norm
    assert [brief(found) for found in judge(series(noisy(2, 240), norms))] == [[("grad_spike", step)], []]


def test_a_harmless_spike_does_not_hide_a_harmful_one():
    losses, norms = noisy(2, 100), noisy(1, 100)
    norms[49], losses[59:64] = 500.0, [6.0] * 5
    assert brief(judge(series(losses, norms))[0], "kind", "since") == [("grad_spike", 50), ("loss_spike", 60)]


def test_a_spike_that_ends_in_a_nan_is_not_harmless():
    losses, norms = noisy(2, 100), noisy(1, 100)
    norms[49:51], losses[59:64] = [500.0, math.nan], [6.0] * 5
    assert brief(judge(series(losses, norms))[0]) == [("grad_spike", 50), ("nonfinite", 51)]


def test_a_gentle_first_fall_does_not_pass_for_noise():
    losses = [(3 + 2 * 0.92**n) * factor for n, factor in enumerate(noisy(1, 80, 0.03))]
    assert judge(series(losses)) == ([], [])
    losses[44:48] = [5.0] * 4
    assert brief(judge(series(losses))[0]) == [("loss_spike", 45)]
