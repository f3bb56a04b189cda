"""The numbers that the user and the trainer log."""

import numbers
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..compat.dispatch import run_unobserved
from ..hooks.channel import local
from ..metrics.history import mean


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


class Logbook:
    """One step's logged numbers. Several under one name give their mean."""

    def __init__(self, trainer_names: set[str]) -> None:
        self._trainer_names = trainer_names
        self._own_names = {"step", "loss", "lr", "grad_norm", "tokens", "seconds", "wait_seconds"}
        self._values: dict[str, list[Tensor | float]] = defaultdict(list)

    def add(self, name: str, number: Tensor | float) -> None:
        """A number of the user's."""
        self._own_names.add(name)
        self._trainer_names.discard(name)
        self._values[name].append(number)

    def from_trainer(self, values: Mapping[str, Any]) -> dict[str, Tensor | float]:
        """Those of a trainer's numbers that add to ours and the user's."""
        further = {name: as_number(value) for name, value in values.items() if name not in self._own_names}
        numbers = {str(name): number for name, number in further.items() if number is not None}
        self._trainer_names.update(numbers)
        return numbers

    def take(self, device: torch.device) -> dict[str, Tensor | float]:
        """The step's means. The next step starts empty."""
        values, self._values = self._values, defaultdict(list)
        return {name: run_unobserved(mean, numbers, device) for name, numbers in values.items()}

    def clear(self) -> None:
        """Drop the step's numbers."""
        self._values.clear()
