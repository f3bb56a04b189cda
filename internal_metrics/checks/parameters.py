"""What the rules over parameters share."""

import math
import re
from collections.abc import Iterable

from ..steps import Step
from ..steps.parameters import Named
from .learning import Backward

STEPS = 15
"""For so many steps with a learning signal, a parameter must be at fault."""
_NAMED = 3
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_SMALL_LOSS = 1e-3


def has_signal(step: Step) -> bool:
    """Whether a step should have taught something. One that a scaler skips does not, nor one whose rewards all tie."""
    backward = step.fact(Backward)
    if backward is None or not math.isfinite(backward.squares):
        return False
    return backward.squares > 0 or _SMALL_LOSS < abs(step.history.get("loss", 0.0)) < math.inf


def kind_of(named: Named) -> str:
    """Its name with `*` for the number of its layer."""
    return _NUMBER.sub("*", named.name)


def listed(parameters: Iterable[Named]) -> str:
    """A few names. Those that differ only by their layer's number count as one."""
    kinds: dict[str, list[str]] = {}
    for named in parameters:
        kinds.setdefault(kind_of(named), []).append(named.name)
    names = [found[0] if len(found) == 1 else kind for kind, found in kinds.items()]
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
