"""Which optimizer updates each group of parameters, at which rate and in which precision."""

import re
from typing import Any

import torch
from torch import Tensor

from ..engines.shards import Shard
from ..engines.training import Training
from .members import Members
from .sample import WeightSample

ROUNDED = (torch.bfloat16, torch.float16)
_KEEPS_LOST_BITS = re.compile("kahan|compensat|master|error|remainder|residual", re.IGNORECASE)


def holders(optimizers: list[Any]) -> list[Any]:
    """The optimizers with parameter groups, without the wrappers that only pass on another's."""
    by_groups = {}
    for optimizer in optimizers:  # a wrapper comes before what it wraps
        if groups := getattr(optimizer, "param_groups", None):
            by_groups[id(groups[0])] = optimizer
    return list(by_groups.values())


class Optimized:
    """Looks the parameters up anew only when they, the optimizers or the sizes of their groups have changed."""

    def __init__(self, parameters: Members, training: Training, sample: WeightSample) -> None:
        self._parameters, self._training, self._sample = parameters, training, sample
        self._shards: object = None
        self._sizes: list[tuple[int, int]] = []
        self._group_of: list[int | None] = []
        self._has_wide_copies = False

    def describe(self) -> tuple[list[int], list[float], list[int]]:
        """By group: 1 if it is optimized, −1 if not, 0 if unknown; its rate, or −1; its place in `ROUNDED`, from 1."""
        owned = [(item, group) for item in holders(self._training.optimizers) for group in item.param_groups]
        sample, masters = self._sample, self._sample.masters()
        sizes = [(id(item), len(group["params"])) for item, group in owned]
        if self._shards is not self._parameters.shards or sizes != self._sizes:
            self._shards, self._sizes = self._parameters.shards, sizes
            self._look_up([group for _, group in owned])
        rates = [_rate(group) for _, group in owned]
        highest = max(rates) if rates and min(rates) >= 0 else -1.0
        may_have_copy = self._has_wide_copies and not any(sample.has_master)
        is_plain = [not _keeps_lost_bits(*pair) for pair in owned]
        optimized, own_rates, rounded = [], [], []
        for (master, *_), has_master, number in zip(masters, sample.has_master, self._group_of, strict=True):
            dtype = master.values.dtype
            is_known = number is not None or has_master
            is_hidden = not owned or master.parameter is None or (may_have_copy and dtype in ROUNDED)
            optimized.append(1 if is_known else 0 if is_hidden else -1)
            own_rates.append(highest if number is None else rates[number])
            is_direct = all(is_plain) if number is None else is_plain[number]
            is_direct &= is_known or (bool(owned) and not self._has_wide_copies)
            rounded.append(ROUNDED.index(dtype) + 1 if is_direct and dtype in ROUNDED else 0)
        return optimized, own_rates, rounded

    def owners(self) -> list[Any]:
        """By group, as of the last `describe()`: its optimizer, or None."""
        owned = [item for item in holders(self._training.optimizers) for _ in item.param_groups]
        return [None if number is None else owned[number] for number in self._group_of]

    def _look_up(self, groups: list[dict[str, Any]]) -> None:
        numbers = {key: number for number, group in enumerate(groups) for key in map(id, group["params"])}
        own = {id(member.shard.parameter) for member in self._parameters.everything()}
        self._group_of = [numbers.get(id(_first_trainable(members).parameter)) for members in self._sample.shards]
        self._has_wide_copies = any(
            parameter.dtype == torch.float32 and id(parameter) not in own
            for group in groups
            for parameter in group["params"]
        )


def _first_trainable(members: list[Shard]) -> Shard:
    return next((shard for shard in members if shard.trainable), members[0])


def _rate(group: dict[str, Any]) -> float:
    rate = group.get("lr")
    return -1.0 if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu) else float(rate)


def _keeps_lost_bits(optimizer: Any, group: dict[str, Any]) -> bool:
    """Whether it keeps what rounding takes from an update, to apply it later, as Kahan summation does."""
    state = getattr(optimizer, "state", {}).get(group["params"][0], {}) if group["params"] else {}
    return any(isinstance(value, Tensor) and _KEEPS_LOST_BITS.search(str(key)) for key, value in state.items())
