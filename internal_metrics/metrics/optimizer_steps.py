"""`updates`: how many of a step's updates rounding undoes, and how far Adam's second moment lags behind."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from ..engines.shards import Shard
from ..parameters.adam import AdamStates, Betas
from ..parameters.gather import Piece
from ..parameters.optimized import holders
from ..parameters.sample import Rows, piece_of
from ..signals.signal import Signal
from ..signals.statistics import upload
from .base import BaseMetric, Context, Totals, Values

WIDTH = 4096
"""The most elements of one group of parameters."""


class _OverGroups(BaseMetric):
    """Two sums for each group of trainable parameters, from a sample of its own."""

    family = ""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sample = context.parameters.sample
        self._rows = Rows(self._sample.groups, WIDTH)
        self._stage = str(context.topology.pipeline.rank)
        layers = [group.layers for group in self._sample.groups]
        self._stages: dict[str, list[tuple[str, ...]]] = dict(context.topology.from_all_stages([(self._stage, layers)]))

    def signals(self) -> Iterator[Signal]:
        yield Signal(self._stage, size=2 * len(self._sample.groups))

    def tags(self) -> Iterator[tuple[str, str]]:
        yield from ((f"{self.family}/{layer}", layer) for layer in self.context.parameters.groups)

    def _send(self, numerators: Tensor, denominators: Tensor) -> None:
        pairs = zip(self._rows.weights, self._sample.masters(), strict=True)
        weights = upload([weight / members[0].copies for weight, members in pairs], numerators.device)
        self.add("", self._stage, torch.stack([numerators, denominators]) * weights)

    def _by_layer(self, totals: Totals) -> dict[str, list[tuple[float, float]]]:
        found = defaultdict(list)
        for stage, groups in self._stages.items():
            sums = totals.layers.get("", {}).get(stage, [])
            for layers, numerator, denominator in zip(groups, sums, sums[len(groups) :], strict=False):
                for layer in layers if denominator else ():
                    found[layer].append((numerator, denominator))
        return found


class LostUpdates(_OverGroups):
    """Of the weights with a gradient other than 0 and a rate above 0, the share that the step leaves as they were."""

    flags = ("updates",)
    family = "lost_updates"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._optimized = context.parameters.optimized
        self._weights, self._gradients = self._rows.gather(), self._rows.gather()
        self._before: Tensor | None = None
        self._gradient: Tensor | None = None
        self._rates: list[float] = []

    def why_absent(self, tag: str, layer: str) -> str:
        pairs = zip(self._sample.groups, self._sample.is_readable, strict=False)
        if any(layer in group.layers and not is_readable for group, is_readable in pairs):
            return "its weights are packed, or of a tensor subclass, and cannot be sampled"
        return "no optimizer updated it in this step, with a gradient and a rate other than 0"

    def begin_step(self) -> None:
        self._before, self._rates = self._read_weights(), self._optimized.describe()[1]

    def gradients_final(self) -> None:
        read, pieces = self.context.training.gradient_reader(), []
        for members, masters in zip(self._sample.shards, self._sample.masters(), strict=True):
            for shard, master in zip(members, masters, strict=True):
                is_dense = shard.trainable and not getattr(getattr(shard.parameter, "grad", None), "is_sparse", False)
                gradient = read(shard) if is_dense and not shard.packed else None
                pieces.append(gradient and _aligned(gradient.values, master))
        self._gradient = self._gradients(pieces, self.context.stats.device).view(self._rows.shape)

    def end_step(self) -> None:
        if self._before is None or self._gradient is None or not self.context.training.optimizer_stepped:
            return
        after, (optimized, *_) = self._read_weights(), self._optimized.describe()
        moved = after != self._before
        rate = self.context.training.learning_rate  # a loop may have set it inside the step
        in_use = [
            known >= 0 and (own != 0 or not any(self._rates)) and (isinstance(rate, Tensor) or rate != 0)
            for known, own in zip(optimized, self._rates, strict=True)
        ]
        in_use = [is_used and is_read for is_used, is_read in zip(in_use, self._sample.is_readable, strict=True)]
        is_due = upload(in_use, after.device, torch.bool) | moved.any(1)
        due = (self._gradient != 0) & is_due[:, None] & self._gradient.isfinite().all()  # else a scaler skips the step
        self._send((due & ~moved).sum(1), due.sum(1))

    def release(self) -> None:
        self._before = self._gradient = None

    def compute(self, totals: Totals) -> Values:
        for layer, sums in self._by_layer(totals).items():
            yield f"lost_updates/{layer}", sum(lost for lost, _ in sums) / sum(due for _, due in sums)

    def _read_weights(self) -> Tensor:
        device, masters = self.context.stats.device, self._sample.masters()
        pieces = [
            piece_of(shard, device) if is_readable and shard.trainable else None
            for members, is_readable in zip(masters, self._sample.is_readable, strict=True)
            for shard in members
        ]
        return self._weights(pieces, device).view(self._rows.shape)


class AdamStaleness(_OverGroups):
    """√mean(g²/max(v, ε²)) of each parameter, with v after this step and corrected for its bias.

    g is what Adam itself got, after clipping: it follows from how the first moment moved.
    """

    flags = ("updates",)
    family = "adam_staleness"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._gathers = [self._rows.gather() for _ in range(2)]
        self._before: Tensor | None = None
        self._betas: Betas = {}  # as the step began
        self._rate: float | None = None
        self._knows_betas = True

    def why_absent(self, tag: str, layer: str) -> str:
        if not self._knows_betas:
            return "Adam's betas changed within this step, and it is not known whether before or after the update"
        return "no Adam with plain exp_avg and exp_avg_sq, among the monitor's optimizers, updated it in this step"

    def begin_step(self) -> None:
        states = AdamStates(self.context.training.optimizers)
        self._betas, self._rate = states.betas(), _on_host(self.context.training.learning_rate)
        found = [states.of(shard) for members in self._sample.masters() for shard in members]
        self._before = self._gathers[0]([state and state.first for state in found], self.context.stats.device)

    def end_step(self) -> None:
        if self._before is None or not self.context.training.optimizer_stepped:
            return
        states, device = self._states_as_applied(), self.context.stats.device
        self._knows_betas = states is not None
        if states is None:
            return
        found = [states.of(shard) for members in self._sample.masters() for shard in members]
        if not any(found):
            return
        first = self._gathers[0]([state and state.first for state in found], device)
        second = self._gathers[1]([state and state.second for state in found], device)
        member = self._rows.members(device)  # the settings of each element's parameter; the last stand for none
        beta1, correction, floor = states.settings([*found, None], device).index_select(1, member)
        gradient = (first - beta1 * self._before) / (1 - beta1)
        ratios = gradient.square() / torch.maximum(second / correction, floor)
        # A parameter whose first moment stood still was skipped, as an idle expert or an overflowing step is.
        moved = first.new_zeros(len(found) + 1).index_add_(0, member, (first != self._before).double())
        counted = (moved.index_select(0, member) > 0) & self._gathers[1].is_held(device)
        self._send(*(part.view(self._rows.shape).sum(1) for part in (ratios.where(counted, 0.0), counted.double())))

    def release(self) -> None:
        self._before = None

    def compute(self, totals: Totals) -> Values:
        for layer, sums in self._by_layer(totals).items():
            means = [total / count for total, count in sums]
            yield f"adam_staleness/{layer}", math.nan if any(map(math.isnan, means)) else math.sqrt(max(means))

    def _states_as_applied(self) -> AdamStates | None:
        """A schedule such as OneCycleLR sets β₁ along with the rate, and the rate of the update itself is known."""
        training = self.context.training
        states = AdamStates(training.optimizers)
        if all(self._betas.get(key, betas) == betas for key, betas in states.betas().items()):
            return states
        applied, now = _on_host(training.learning_rate), _on_host(holders(training.optimizers)[0].param_groups[0]["lr"])
        if not training.stepped_optimizers or (applied == self._rate) == (applied == now):
            return None
        return states if applied == now else AdamStates(training.optimizers, self._betas)


def _on_host(rate: Tensor | float | None) -> float | None:
    return None if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu) else float(rate)


def _aligned(gradient: Tensor, master: Shard) -> Piece:
    """A gradient as `Gather` takes it, if it has the same elements as the weights that the optimizer updates."""
    if type(gradient) is not Tensor or gradient.numel() != master.values.numel():
        return None
    return (gradient.real if gradient.is_complex() else gradient).reshape(master.values.shape), master.corner
