"""What a case is, and the list of them all."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from internal_metrics.record import Alert

from .trial import Trial

ONSET = 43
"""The first bad step of a fault that begins in mid-run. It lies between two samples."""
LONG_STEPS, LATE_ONSET = 2000, 1003
SPIKE = ("loss_spike", "grad_spike", "divergence")
"""One incident gives whichever of these passes its limit first."""

Program = Callable[[Trial], None]


@dataclass(frozen=True)
class Place:
    """Where an alert must point. With no field set, the fault has no one place, and any will do."""

    layer: str | None = None
    """The alert's `layer` is this module or lies in it."""
    named: str | None = None
    """The alert's message has this parameter or module in it."""
    rank: int | None = None
    row: int | None = None
    whole_run: bool = False
    """The alert blames no layer."""

    def holds(self, alert: Alert) -> bool:
        return (
            (self.layer is None or f".{self.layer}." in f".{alert['layer']}.")
            and (self.named is None or re.search(rf"{re.escape(self.named)}(?!\d)", alert["message"]) is not None)
            and (self.rank is None or alert.get("rank") == self.rank)
            and (self.row is None or alert.get("row") == self.row)
            and not (self.whole_run and alert["layer"])
        )

    def __str__(self) -> str:
        parts = [f"`{name}`" for name in (self.layer, self.named) if name]
        parts += [f"{word} {number}" for word, number in (("rank", self.rank), ("row", self.row)) if number is not None]
        return "the run" if self.whole_run else ", ".join(parts) or "any"


ANYWHERE, WHOLE_RUN = Place(), Place(whole_run=True)


@dataclass(frozen=True)
class Case:
    """A training run. It is healthy if it has no `kinds`."""

    program: Program
    kinds: tuple[str, ...] = ()
    onset: int = 0
    place: Place = ANYWHERE
    ranks: int = 1
    flags: dict[str, bool] = field(default_factory=dict)
    """For a kind of alert that the default settings leave off."""
    cause: str | None = None
    """What the verdict should name. Without one, the kind of alert is the cause."""
    is_long: bool = False
    """Whether it takes `LONG_STEPS`."""

    @property
    def name(self) -> str:
        return self.program.__name__

    @property
    def description(self) -> str:
        return " ".join(self.program.__doc__.split())


CASES: dict[str, Case] = {}


def planted(
    kinds: str | tuple[str, ...],
    place: Place,
    *,
    onset: int = ONSET,
    ranks: int = 1,
    cause: str | None = None,
    **flags: bool,
) -> Callable[[Program], Program]:
    """Register a fault, with the alert that it should get."""
    return _register(
        (kinds,) if isinstance(kinds, str) else kinds, onset, place, ranks, flags, cause, onset == LATE_ONSET
    )


def healthy(*, ranks: int = 1, is_long: bool = False) -> Callable[[Program], Program]:
    """Register a recipe that should get no alert."""
    return _register((), 0, ANYWHERE, ranks, {}, None, is_long)


def _register(*expected: object) -> Callable[[Program], Program]:
    def register(program: Program) -> Program:
        CASES[program.__name__] = Case(program, *expected)
        return program

    return register
