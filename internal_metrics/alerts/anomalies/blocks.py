"""Which block moved, judged by each block's own history."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...steps import Step

_WEIGHT, _DEVIATIONS = 0.05, 6
_LEAST_ACTIVATION_RISE, _LEAST_GRADIENT_RISE = math.log(1.5), math.log(3)

Levels = dict[str, list[float]]
"""By block: the moving mean of the value's logarithm, and the moving mean of its distance from that."""


class Move(NamedTuple):
    """The block in which a disturbance began."""

    layer: str
    text: str


@dataclass
class Blocks:
    """The usual size of each block's output and gradient."""

    activations: Levels = field(default_factory=dict)
    gradients: Levels = field(default_factory=dict)
    count: int = 0

    def moved(self, step: Step) -> Move | None:
        """Outputs flow forwards, so the first block whose output grew is the source. Gradients flow backwards."""
        if rises := _rises(step.act_rms, self.activations, _LEAST_ACTIVATION_RISE):
            layer = _strong(rises)[0]
            return Move(layer, f"its output grew {math.exp(rises[layer]):.3g} times")
        if rises := _rises(step.grad_norms, self.gradients, _LEAST_GRADIENT_RISE):
            layer = _strong(rises)[-1]
            return Move(layer, f"its gradient grew {math.exp(rises[layer]):.3g} times")
        return None

    def outputs_grew(self, step: Step) -> bool:
        """Whether a block's output is unusually large, as when the weights have changed."""
        return bool(_rises(step.act_rms, self.activations, _LEAST_ACTIVATION_RISE))

    def add(self, step: Step) -> None:
        self.count += 1
        weight = max(_WEIGHT, 1 / self.count)
        for values, levels in ((step.act_rms, self.activations), (step.grad_norms, self.gradients)):
            for layer, value in values.items():
                if 0 < value < math.inf:
                    mean, deviation = levels.get(layer) or (math.log(value), 0.0)
                    distance = math.log(value) - mean
                    levels[layer] = [mean + weight * distance, deviation + weight * (abs(distance) - deviation)]

    def copy(self) -> "Blocks":
        return Blocks(dict(self.activations), dict(self.gradients), self.count)


def _rises(values: Mapping[str, float], levels: Levels, least: float) -> dict[str, float]:
    """Each block's rise on a log scale, in the model's order. Empty unless one is unusual for its block."""
    rises = {
        layer: math.log(value) - levels[layer][0]
        for layer, value in values.items()
        if 0 < value < math.inf and layer in levels
    }
    return rises if any(rise > max(least, _DEVIATIONS * levels[layer][1]) for layer, rise in rises.items()) else {}


def _strong(rises: dict[str, float]) -> list[str]:
    """The blocks that rose at least half as far as any."""
    highest = max(rises.values())
    return [layer for layer, rise in rises.items() if rise >= highest / 2]
