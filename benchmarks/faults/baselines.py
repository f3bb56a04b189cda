"""Two rules in common use, on a history of step -> value. Each gives the steps on which it fires."""

import math
import statistics

WARMUP = 25
"""ZClip's. The 6σ rule gets the same, so that it is ready when the faults begin."""


def six_sigma(losses: dict[int, float]) -> list[int]:
    """The loss is not finite, or 6 standard deviations above the mean of the last 128."""
    fired, seen = [], []
    for step, loss in losses.items():
        if not math.isfinite(loss):
            fired.append(step)
            continue
        if len(seen) >= WARMUP and loss > statistics.fmean(seen[-128:]) + 6 * statistics.stdev(seen[-128:]):
            fired.append(step)
        seen.append(loss)
    return fired


def zclip(norms: dict[int, float], limit: float = 2.5, keep: float = 0.97) -> list[int]:
    """The gradient norm is not finite, or its z-score is above 2.5 by moving averages, which get the clipped norm."""
    fired, first = [], []
    mean = variance = 0.0
    for step, norm in norms.items():
        if not math.isfinite(norm):
            fired.append(step)
        elif len(first) < WARMUP:
            first.append(norm)
            mean, variance = statistics.fmean(first), statistics.pvariance(first)
        else:
            score = (norm - mean) / (math.sqrt(variance) + 1e-6)
            if score > limit:
                fired.append(step)
                norm = mean + limit**2 / score * math.sqrt(variance)
            mean = keep * mean + (1 - keep) * norm
            variance = keep * variance + (1 - keep) * (norm - mean) ** 2
    return fired
