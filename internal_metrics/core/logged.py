"""The numbers that the user and the trainer log."""

import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..checks.memory_growth import COLUMNS
from ..compat.dispatch import run_unobserved
from ..hooks.channel import local


def as_number(value: Any) -> Tensor | float | None:
    """A float, or a copy of a tensor with one element. None for anything else."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            return None
        return run_unobserved(lambda own: own.reshape(()).clone(), local(value.detach()))
    if getattr(value, "size", None) == 1 and hasattr(value, "item"):  # NumPy's
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None


def check_name(name: Any) -> None:
    """Raise unless this can be a column of the history."""
    if not isinstance(name, str):
        raise TypeError(f"log takes a name first, as in monitor.log('loss', loss); got {type(name).__name__}.")
    if name == "step" or not name.strip() or not name.isprintable():
        raise ValueError(
            f"log cannot take the name {name!r}. Give a printable name other than 'step', such as 'reward'."
        )


def check_number(name: str, value: Any) -> None:
    """Raise unless `as_number` takes it, with an error that says what to do."""
    if isinstance(value, Tensor):
        if value.numel() == 1 and not value.is_complex():
            return
    elif isinstance(value.item() if getattr(value, "size", None) == 1 else value, numbers.Real):
        return
    if hasattr(value, "shape") and not getattr(value, "is_complex", bool)():
        raise ValueError(f"log({name!r}, ...) takes one number, not the shape {list(value.shape)}. Log its .mean().")
    raise TypeError(f"log({name!r}, ...) takes one real number, or a tensor with one element, not {value!r:.60}.")


class LoggedNames:
    """A trainer's number is passed over if the history has one of that name, be it ours or the user's."""

    def __init__(self, trainer_names: set[str]) -> None:
        self._trainer_names = trainer_names
        self._own_names = {"step", "loss", "lr", "grad_norm", "tokens", "seconds", "wait_seconds"}

    def claim(self, name: str) -> None:
        """The user logs under this name."""
        self._own_names.add(name)
        self._trainer_names.discard(name)

    def from_trainer(self, values: Mapping[str, Any]) -> dict[str, Tensor | float]:
        """Those of a trainer's numbers that add to ours and the user's."""
        further = {name: as_number(value) for name, value in values.items() if not self._is_own(name)}
        numbers = {str(name): number for name, number in further.items() if number is not None}
        self._trainer_names.update(numbers)
        return numbers

    def _is_own(self, name: str) -> bool:
        return name in self._own_names or name in COLUMNS
