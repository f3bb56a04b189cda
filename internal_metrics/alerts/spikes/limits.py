"""The limits that a step's loss and gradient norm are held against."""

from typing import NamedTuple

from ...config.thresholds import Thresholds
from .series import Usual

NEGLIGIBLE_NORM = 1e-6
"""A total gradient norm below this is rounding error, such as that of a KL term between equal models."""
_ORDINARY_NORM = 0.5
_STEPS_TO_KNOW_THE_PEAK = 128


class Limits(NamedTuple):
    """For one number, at one moment of the run."""

    level: float
    raised: float
    """Above this, the step belongs to an incident."""
    high: float
    """Above this, one step is a note, and several in a row are an alert."""
    extreme: float
    """The most that the run has lately shrugged off."""


def gradient_limits(usual: Usual, peak: float, start: float | None, thresholds: Thresholds) -> Limits:
    """`peak` is the largest healthy norm, and `start` is the loss's first level."""
    # Until rewards first differ, only a KL term has a gradient, and the run's extremes are far too low.
    least = _ORDINARY_NORM if hovers(start, thresholds) else 0.0
    level, extreme = usual.level, max(peak, usual.level, least) * usual.caution**0.5
    high = max(thresholds.grad_spike * level, min(2, thresholds.grad_spike) * extreme)
    return Limits(level, min(high, max(3 * level, level + 5 * usual.noise)), high, extreme)


def lone_norm_limit(limits: Limits, steps: int, thresholds: Thresholds) -> float:
    """Above this, one step's norm is an alert. A young run has not yet met its hard batches, so its peak is too low."""
    factor = thresholds.grad_spike
    likely_peak = min(limits.extreme * _STEPS_TO_KNOW_THE_PEAK / max(steps, 1), factor * limits.level)
    return factor * max(limits.extreme, likely_peak)


def loss_limits(usual: Usual, peak: float, start: float, thresholds: Thresholds) -> Limits:
    """`peak` is the largest healthy rise above the level."""
    level, size = usual.level, abs(usual.level)
    steady = max(thresholds.loss_spike * size, 6 * usual.noise, _least_rise(start, thresholds))
    # Hard batches that exceed the level itself mean heavy tails, or a loss that hovers around 0.
    rise = max(steady, peak / 2, 2 * (peak - size), _solved_margin(level, start)) * usual.caution
    raised = max(steady / 2, 4 * usual.noise) * usual.caution
    return Limits(level, level + raised, level + rise, level + peak)


def lasting_rise(usual: Usual, start: float, thresholds: Thresholds) -> float:
    """How far above this level the loss must stay to have diverged."""
    relative = thresholds.divergence * abs(usual.level)
    least = max(_least_rise(start, thresholds), _solved_margin(usual.level, start) / 2)
    return max(relative, 4 * usual.noise * usual.caution, least)


def hovers(start: float | None, thresholds: Thresholds) -> bool:
    """A loss that starts near 0 is a policy gradient's, whose size says little of the model."""
    return start is not None and abs(start) < thresholds.loss_rise


def _least_rise(start: float, thresholds: Thresholds) -> float:
    return thresholds.loss_rise * (5 if hovers(start, thresholds) else 1)


def _solved_margin(level: float, start: float) -> float:
    """A loss near 0 multiplies at the slightest cause, so it must undo a good part of its fall to count.

    This is half the start at a level of 0, and nothing from a twentieth of the start upwards.
    """
    return start / 2 - 10 * abs(level)
