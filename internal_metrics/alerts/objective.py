"""Whether a run is reinforcement learning, where the loss is no sign of progress. It is decided once, here."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_LOSSES, _FIRST_FEW, _ROUNDING = 8, 6, 1e-6
_TRAINERS = re.compile(r"GRPO|GSPO|PPO|RLOO|Reinforce|OnlineDPO|XPO|NashMD")
_COLUMNS = re.compile(r"(^|/)(reward(_std)?|pg_loss|advantages?|rewards?/mean|score/mean)$")


def is_rl_trainer(class_names: Iterable[str]) -> bool:
    """By the names of a trainer's class and its bases."""
    return any(map(_TRAINERS.search, class_names))


def has_rl_columns(names: Iterable[str]) -> bool:
    """By the names in a log. Preference training logs `rewards/chosen`, and its loss does tell its progress."""
    return any(map(_COLUMNS.search, names))


@dataclass
class Objective:
    """Where nothing states it, the first losses tell: RL's starts at 0, changes sign, or is all noise."""

    is_rl: bool | None = None
    is_guessed: bool = False
    first_losses: list[float] = field(default_factory=list)

    def add(self, loss: float) -> None:
        """Take one of the run's finite losses."""
        losses = self.first_losses = [*self.first_losses, loss if abs(loss) > _ROUNDING else 0.0]
        ordered = sorted(losses)
        hovers = 1 < len(losses) <= _FIRST_FEW and ordered[0] <= 0 <= ordered[-1] and (losses[0] == 0 or ordered[0] < 0)
        rises = [later / earlier for earlier, later in itertools.pairwise(losses) if earlier > 0]
        is_erratic = (
            len(losses) == _LOSSES and sum(not 0.4 < rise < 2.5 for rise in rises) >= 4 and min(rises) < 1 < max(rises)
        )
        if hovers or is_erratic or len(losses) == _LOSSES:
            self.is_rl, self.is_guessed, self.first_losses = hovers or is_erratic, True, []
