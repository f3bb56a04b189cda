"""Find Adam's moments for a shard, also where the optimizer keeps many parameters in one flat tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engines.shards import Shard
from ..signals.statistics import upload
from .gather import Piece
from .optimized import holders

_SMALLEST = 1e-300
Betas = dict[int, tuple[Any, ...]]
"""By the id of a parameter group."""


class AdamState(NamedTuple):
    """One shard's moments, and its optimizer's settings."""

    first: Piece
    second: Piece
    betas: tuple[float, float]
    eps: float
    steps: Tensor | float


class AdamStates:
    """The optimizers as they are now. `betas`, from an earlier call of `betas()`, stand in for the present ones."""

    def __init__(self, optimizers: list[Any], betas: Betas | None = None) -> None:
        self._betas = betas or {}
        self._owners = [
            (optimizer, group)
            for optimizer in holders(optimizers)
            for group in optimizer.param_groups
            if len(group.get("betas", ())) >= 2 and isinstance(group.get("eps"), float)
        ]
        self._held = [(held, owner) for owner in self._owners for held in owner[1]["params"]]
        for optimizer, group in self._owners:  # an engine may list its tensors only for the length of a step
            groups = optimizer.param_groups
            settings = {(other.get("betas") and tuple(other["betas"]), other.get("eps")) for other in groups}
            if group is groups[0] and len(settings) == 1 and not any(other["params"] for other in groups):
                self._held += [(held, (optimizer, group)) for held in optimizer.state]
        self._by_id = {id(held): owner for held, owner in self._held}
        self._by_storage: dict[int, list[Tensor]] | None = None

    def betas(self) -> Betas:
        """Those that are on the host."""
        return {
            id(group): tuple(map(float, group["betas"][:2]))
            for _, group in self._owners
            if not any(isinstance(beta, Tensor) and not beta.is_cpu for beta in group["betas"])
        }

    def of(self, shard: Shard) -> AdamState | None:
        """None unless it has `exp_avg` and `exp_avg_sq` in its own shape."""
        if not shard.trainable or not self._owners:
            return None
        values, held = shard.values, shard.parameter
        is_flat = id(held) not in self._by_id
        if is_flat and (held := self._holder(values)) is None:
            return None
        optimizer, group = self._by_id[id(held)]
        state, pieces = optimizer.state.get(held, {}), []
        for moment in (state.get("exp_avg"), state.get("exp_avg_sq")):
            moment = moment.to_local() if hasattr(moment, "to_local") else moment
            if type(moment) is not Tensor or moment.element_size() < 2 or not moment.is_floating_point():
                return None
            if is_flat and moment.shape == held.shape:
                start = values.storage_offset() - held.storage_offset()
                moment = moment.view(-1)[start : start + values.numel()].view(values.shape)
            if moment.shape != values.shape:
                return None
            pieces.append((moment, shard.corner))
        steps, betas = state.get("step", group.get("step")), self._betas.get(id(group), group["betas"][:2])
        if steps is None or any(isinstance(beta, Tensor) and not beta.is_cpu for beta in betas):
            return None
        return AdamState(pieces[0], pieces[1], (float(betas[0]), float(betas[1])), group["eps"], steps)

    def settings(self, states: Sequence[AdamState | None], device: torch.device) -> Tensor:
        """float64 [3, states]: β₁, the second moment's correction 1 − β₂ᵗ, and ε²."""
        counts = [state.steps if state else 1.0 for state in states]
        remote = {n: steps for n, steps in enumerate(counts) if isinstance(steps, Tensor) and not steps.is_cpu}
        rows = [
            [*state.betas, max(state.eps**2, _SMALLEST), 0.0 if n in remote else float(state.steps)]
            if state
            else [0.0, 0.0, 1.0, 1.0]
            for n, state in enumerate(states)
        ]
        beta1, beta2, floor, steps = upload([value for row in rows for value in row], device).view(-1, 4).T
        if remote:  # a fused or capturable optimizer counts on the device
            found = torch.stack([count.reshape(()) for count in remote.values()]).to(steps)
            steps = steps.index_add(0, upload(list(remote), device, torch.int64), found)
        return torch.stack([beta1, 1 - beta2**steps, floor])

    def _holder(self, values: Tensor) -> Tensor | None:
        """The optimizer's own tensor of which `values` is a span."""
        if type(values) not in (Tensor, torch.nn.Parameter) or not values.numel() or not values.is_contiguous():
            return None
        if self._by_storage is None:
            self._by_storage = {}
            for held, _ in self._held:
                if type(held) in (Tensor, torch.nn.Parameter) and held.is_contiguous():
                    self._by_storage.setdefault(held.untyped_storage().data_ptr(), []).append(held)
        for held in self._by_storage.get(values.untyped_storage().data_ptr(), ()):
            if (
                held.dtype == values.dtype
                and 0 <= values.storage_offset() - held.storage_offset() <= held.numel() - values.numel()
            ):
                return held
        return None
