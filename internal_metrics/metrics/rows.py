"""Which row of each step stands out, by the gradients that flow through its tokens."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..hooks.events import ProbesEvent
from ..signals.signal import Reduce, Signal, When
from ..signals.statistics import upload
from ..steps import Outlier, Step
from .base import BaseMetric, Context

# One float64 holds, from the highest digits down: the logarithm of the score, then micro-batch and row.
_MICRO_BATCHES, _ROWS = 2**9, 2**12
_PLACES, _STEPS_PER_NAT = _MICRO_BATCHES * _ROWS, 1024
_LARGEST_LOG = 60


class _Gradient(NamedTuple):
    order: int
    norms: Tensor
    """[rows, tokens]"""


class Rows(BaseMetric):
    """Takes two scores of each row, as `Step` describes them, and keeps the highest and their logarithms' moments.

    A token's gradient carries the factor by which the loss was averaged. Trainers divide by the tokens of the whole
    step, and plain loops by those of each micro-batch. Both readings are kept, and the one under which the other rows
    are more alike is used.
    """

    flags = ("gradients",)
    every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.families = []
        self._uploaded_places = functools.lru_cache(maxsize=16)(upload)
        self.release()

    def signals(self) -> Iterator[Signal]:
        yield from (
            Signal("highest", Reduce.ARGMAX, When.EVERY_STEP, size=4),
            Signal("moments", when=When.EVERY_STEP, size=12),
        )

    def on_probes(self, event: ProbesEvent) -> None:
        """Backward begins at the loss, so a micro-batch's first gradient is the last hidden state's."""
        slopes = [index for index, probe in enumerate(event.probes) if probe.kind == "slope"]
        if slopes and event.by_row:
            self._slopes.setdefault(event.batch.micro_batch, event.norms[slopes[0]])
        found = [(probe.order, index) for index, probe in enumerate(event.probes) if probe.kind == "gradient"]
        if found and event.by_row:
            first, last = (_Gradient(order, event.norms[index]) for order, index in (min(found), max(found)))
            if held := self._ends.get(event.batch.micro_batch):
                first, last = min(first, held[0], key=_order), max(last, held[1], key=_order)
            self._ends[event.batch.micro_batch] = first, last
        for micro_batch in [number for number in self._ends if number < event.batch.micro_batch - 1]:
            self._score(micro_batch)  # so that long accumulation does not keep every token's norms

    def end_step(self) -> None:
        for micro_batch in list(self._ends):
            self._score(micro_batch)
        topology, device = self.topology, self.context.stats.device
        # Tensor-parallel ranks have the same rows, and only a pipeline's last stage sees the loss.
        if not self._scores or topology.tensor.rank or topology.pipeline.rank != topology.pipeline.size - 1:
            return
        scores = self._scores[0] if len(self._scores) == 1 else torch.cat(self._scores, 1)
        # A row without a label, or with an overflow, has no score.
        logs = scores.to(device).double().log().nan_to_num(math.nan, math.nan, math.nan)
        ones = logs.clamp(1, 1)  # NaN stays NaN
        self.keep("moments", torch.stack([ones, logs, logs.square()], 1).nansum(2))
        places = self._uploaded_places(tuple(self._places), device)
        codes = places.add((logs * _STEPS_PER_NAT).round(), alpha=_PLACES)
        self.keep("highest", codes.nan_to_num(-math.inf).amax(1))

    def release(self) -> None:
        self._ends: dict[int, tuple[_Gradient, _Gradient]] = {}
        self._slopes: dict[int, Tensor] = {}
        self._scores: list[Tensor] = []
        self._places: list[int] = []

    def read_step(self, signals: Mapping[str, list[float]], step: Step) -> None:
        highest = enumerate(zip(signals["highest"], signals["highest rank"], strict=True))
        found = [_outlier(code, int(rank), *signals["moments"][3 * n : 3 * n + 3]) for n, (code, rank) in highest]
        step.is_single_process = self.topology.world == 1
        step.worst_predicted, step.largest_gradient = (
            min(filter(None, found[score::2]), key=lambda outlier: round(outlier.spread, 6), default=None)
            for score in (0, 1)
        )

    def _score(self, micro_batch: int) -> None:
        """Add [4, rows]: both scores, and both again without the micro-batch's own averaging."""
        (_, near_loss), (_, earliest) = self._ends.pop(micro_batch)
        rows, slopes = len(near_loss), self._slopes.pop(micro_batch, None)
        if micro_batch >= _MICRO_BATCHES or rows > _ROWS or len(earliest) != rows:
            return
        labelled, earliest = near_loss.count_nonzero(), earliest.to(near_loss.device)
        rms = torch.linalg.vector_norm(earliest, dim=1) / earliest.count_nonzero(1).sqrt()
        if slopes is not None and slopes.shape == near_loss.shape:
            # Under cross-entropy a token's slope is its loss less the prediction's entropy: about 0 on text that the
            # model expects, however hard. Dividing by the norms cancels the averaging and a loss scale.
            error = unaveraged = (slopes.sum(1) / near_loss.sum(1)).clamp(-_LARGEST_LOG, _LARGEST_LOG).exp()
        else:
            error = near_loss.sum(1) / near_loss.count_nonzero(1)
            unaveraged = error * labelled
        self._scores.append(torch.stack([error, rms, unaveraged, rms * labelled]))
        self._places += range(micro_batch * _ROWS, micro_batch * _ROWS + rows)


def _order(gradient: _Gradient) -> int:
    return gradient.order


def _outlier(code: float, rank: int, rows: float, total: float, squares: float) -> Outlier | None:
    if rows < 2:
        return None
    level, place = divmod(int(code), _PLACES)
    highest, others = level / _STEPS_PER_NAT, round(rows) - 1
    mean = (total - highest) / others
    # `highest` is rounded, so the others' squares are found from the deviations, where that does little harm.
    deviations = squares - total**2 / rows - (highest - total / rows) ** 2 * rows / others
    spread = math.sqrt(max(0.0, deviations) / (others - 1)) if others > 1 else 0.0
    return Outlier(rank, *divmod(place, _ROWS), round(rows), math.exp(highest - mean), spread)
