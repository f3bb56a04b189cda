"""`nonfinite`: each step's first NaN or Inf, with its block, rank, micro-batch and row."""

import functools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..engines.shards import Shard
from ..hooks.events import Probe, ProbesEvent
from ..hooks.probes import widen_norms
from ..parameters.norms import WeightedSums, sums_of_squares
from ..parameters.sample import is_readable
from ..signals.signal import Reduce, Signal, When
from ..signals.statistics import upload
from ..steps import NonFinite, Step
from .base import BaseMetric, Context, Totals, Values

# One float64 holds, from the highest digits down: micro-batch, place in the pass, and row.
_MICRO_BATCHES, _PLACES, _ROWS = 2**11, 2**13, 2**13
_NO_ROW = _ROWS - 1


class NonFiniteWatch(BaseMetric):
    """Each row of each probe has a number that orders it in time, and the least that is not finite is kept.

    The n blocks have the places 0 to n − 1 in the forward pass, and n to 2n − 1 in the backward pass. The least is
    taken with rows counted up, with rows counted down, and without rows. The first two agree only if one row alone has
    the NaN, and the ties of the third tell whether one rank alone has it.

    A float32 norm is infinite for huge values too. An Inf there counts only in a step that also has a NaN in some
    probe, or a loss that is not finite. A true Inf leads to either.

    Parameters outside the blocks have no probe. They are few, so their weights are read on every step.
    """

    flags = ("nonfinite",)
    every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._blocks = context.topology.from_all_stages(list(self.layers.blocks))
        self._order = {name: place for place, name in enumerate(self._blocks)}
        self._numbers = functools.lru_cache(maxsize=16)(self._upload_numbers)
        self._others = context.topology.from_all_stages(list(context.parameters.others()))
        self._embeddings = context.topology.from_all_stages(list(self.layers.embeddings))
        self._plan: tuple[object, list[Shard], WeightedSums[int]] | None = None
        self._scales_loss = False
        self._first: Tensor | None = None
        self._total: Tensor | None = None  # of the float32 norms, to tell whether any is NaN
        self._narrow: torch.device | None = None  # where those were taken

    def signals(self) -> Iterator[Signal]:
        yield Signal("first", Reduce.ARGMAX, When.EVERY_STEP, size=3)
        yield Signal("loss scaled", Reduce.MAX, When.EVERY_STEP)
        yield Signal("total", when=When.EVERY_STEP)
        if self._others:
            yield Signal("others", when=When.RECENT_STEPS, size=len(self._others))

    def begin_step(self) -> None:
        self._scales_loss = self.context.training.scales_loss
        self.keep("loss scaled", self._scales_loss)
        if self._others and (plan := self._plan_for_others())[1]:
            squares = sums_of_squares([shard.values for shard in plan[1]], self.context.stats.device)
            self.keep("others", plan[2].vector(squares))

    def on_probes(self, event: ProbesEvent) -> None:
        places = tuple(self._place(probe) for probe in event.probes)
        device = self.context.stats.device
        sums = event.norms.sum(2).to(device)
        if sums.dtype == torch.float32:
            total = sums.sum(dtype=torch.float64)
            self._total = total if self._total is None else self._total + total
            self._narrow = event.norms.device
            self.keep("total", self._total)
        numbers = self._numbers(places, sums.shape[1], event.by_row, device)
        first = numbers.masked_fill(sums < math.inf, -math.inf).amax((1, 2))
        if event.batch.micro_batch:
            first = first - min(event.batch.micro_batch, _MICRO_BATCHES - 1) * _PLACES * _ROWS
        self._first = first if self._first is None else torch.maximum(self._first, first)
        self.keep("first", self._first)  # at once, since the step may raise

    def release(self) -> None:
        self._first = self._total = None

    def read_step(self, signals: Mapping[str, list[float]], step: Step) -> None:
        found = None if math.isinf(signals["first"][0]) else self._decode(step.number, signals)
        if math.isinf(signals.get("total", [0])[0]) and math.isfinite(step.history.get("loss", 0)):
            if found is not None and self._narrow is not None:
                widen_norms(self._narrow)
            found = None
        if not math.isfinite(step.history.get("loss", 0)) and (found is None or found.where == "backward"):
            found = (found or NonFinite(step.number, None, "loss"))._replace(layer=None, where="loss")
        if found is None and signals["loss scaled"][0] <= 0:
            bad = [block for block, norm in step.grad_norms.items() if not math.isfinite(norm)]
            found = NonFinite(step.number, bad[-1], "backward") if bad else None
        totals = zip(self._others, signals.get("others", ()), strict=False)
        broken = [name for name, total in totals if not math.isfinite(total)]
        if broken and found is not None and found.layer not in self._embeddings:
            found = NonFinite(step.number, broken[0], "weights")
        step.nonfinite = found

    def compute(self, totals: Totals) -> Values:
        """Weights are read only on sampled steps, and may hold a NaN that no block's output shows."""
        if totals.steps and (latest := totals.steps[-1]).nonfinite is None:
            for block in (*self._blocks, *self._others):
                sizes = (totals.scalars.get(f"{name}/{block}", 0) for name in ("weight_rms", "adapter_rms"))
                if not all(map(math.isfinite, sizes)):
                    latest.nonfinite = NonFinite(totals.step, block, "weights")
                    break
        return iter(())

    def _plan_for_others(self) -> tuple[object, list[Shard], WeightedSums[int]]:
        parameters, device = self.context.parameters, self.context.stats.device
        if self._plan is None or self._plan[0] is not parameters.shards:
            own, shards, terms = parameters.others(), list[Shard](), dict[int, list[tuple[int, float]]]()
            for place, name in enumerate(self._others):
                found = [member.shard for member in own.get(name, ()) if is_readable(member.shard, device)]
                terms[place] = [(len(shards) + number, 1.0) for number in range(len(found))]
                shards += found
            self._plan = parameters.shards, shards, WeightedSums(terms, device)
        return self._plan

    def _place(self, probe: Probe) -> int | None:
        if not probe.layer:
            return None
        if probe.kind != "gradient":
            return self._order[probe.layer]
        # Under a loss scaler, gradients overflow as a matter of routine.
        return None if self._scales_loss else 2 * len(self._blocks) - 1 - self._order[probe.layer]

    def _upload_numbers(self, places: tuple[int | None, ...], rows: int, by_row: bool, device: torch.device) -> Tensor:
        """[3, probes, rows], negated so that a maximum finds the first."""
        row = (
            torch.arange(rows, device="cpu").clamp(max=_NO_ROW)
            if by_row
            else torch.tensor([_NO_ROW] * rows, device="cpu")
        )
        starts = [math.inf if place is None else place * _ROWS for place in places]
        start = torch.tensor(starts, dtype=torch.float64, device="cpu")[:, None]
        return upload(-torch.stack([start + row, start + (_ROWS - 1 - row), start + 0 * row]), device)

    def _decode(self, step: int, signals: Mapping[str, list[float]]) -> NonFinite:
        counted_up, counted_down, _ = signals["first"]
        (when, row), last_row = divmod(int(-counted_up), _ROWS), ~int(-counted_down) % _ROWS
        rank, is_alone = int(signals["first rank"][2]), signals["first ties"][2] == 1
        micro_batch, place = divmod(when, _PLACES)
        forward = place < len(self._blocks)
        return NonFinite(
            step,
            self._blocks[place if forward else 2 * len(self._blocks) - 1 - place],
            "forward" if forward else "backward",
            rank if is_alone and self.topology.world > 1 else None,
            micro_batch if micro_batch < _MICRO_BATCHES - 1 else None,
            row if is_alone and row == last_row and row != _NO_ROW else None,
        )
