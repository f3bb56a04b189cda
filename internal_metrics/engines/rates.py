"""The learning rates that optimizers apply. Some work out their own, and then a group's `lr` is not it."""

from typing import Any

from torch import Tensor

Rates = list[Tensor | float | None]
"""One for each parameter group. None where it is not known."""
_MOST_COLUMNS = 64


def first_rate(optimizers: list[Any]) -> Tensor | float | None:
    """Before a step: the first group's, if that is the rate which it will apply."""
    for optimizer in optimizers:
        for group in getattr(optimizer, "param_groups", ()):
            return None if _sets_its_own(optimizer, group) else _copied(group.get("lr"))
    return None


def applied_rates(optimizer: Any) -> Rates:
    """Just after the optimizer's step. Adafactor's is relative to each weight's RMS, if it scales by that."""
    return [_applied(optimizer, group) for group in optimizer.param_groups]


class RateColumns:
    """Names the rates for the history: "lr", and "lr/group_<n>" for a group from when it differs from all before it."""

    def __init__(self) -> None:
        self._shown = {0}

    def __call__(self, rates: Rates) -> dict[str, Tensor | float]:
        seen: set[object] = set()
        for number, rate in enumerate(rates if len(rates) > 1 else ()):
            key = id(rate) if isinstance(rate, Tensor) else rate  # comparing tensors would wait for the device
            if key not in seen and len(self._shown) < _MOST_COLUMNS:
                self._shown.add(number)
            seen.add(key)
        known = ((number, rates[number]) for number in sorted(self._shown) if number < len(rates))
        return {f"lr/group_{number}" if number else "lr": rate for number, rate in known if rate is not None}


def _sets_its_own(optimizer: Any, group: dict[str, Any]) -> bool:
    is_relative = group.get("relative_step", type(optimizer).__name__ == "Adafactor")
    return bool(is_relative) or "scheduled_lr" in group or "d0" in group or "weight_lr_power" in group


def _applied(optimizer: Any, group: dict[str, Any]) -> Tensor | float | None:
    rate = _copied(group.get("lr"))
    if not _sets_its_own(optimizer, group):
        return rate
    if "d0" in group:  # Prodigy multiplies by an estimate, which this step has already replaced
        return None
    if "weight_lr_power" in group or "scheduled_lr" in group:  # schedule-free, with a warm-up of its own
        return _copied(group.get("scheduled_lr"))
    steps = _copied(next((optimizer.state[p].get("step") for p in group["params"] if p in optimizer.state), None))
    if not isinstance(steps, float) or not steps:
        return None
    if "relative_step" in group:  # as in transformers and fairseq
        return min(1e-6 * steps if group.get("warmup_init") else 1e-2, steps**-0.5)
    is_torchs = type(optimizer).__module__.startswith("torch.optim")
    return min(rate, steps**-0.5) if is_torchs and isinstance(rate, float) else None if is_torchs else rate


def _copied(rate: Any) -> Tensor | float | None:
    if isinstance(rate, Tensor) and not rate.is_cpu:
        return rate.detach().clone()
    return None if rate is None else float(rate)
