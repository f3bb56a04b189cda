"""What the checks need to know of the batches: whether they have labels, and whether the ranks' differ."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..hooks.batch import OTHER_MODALITY
from ..hooks.events import LabelsEvent, MicroBatchEvent
from ..metrics.base import Context, Totals, Values
from ..signals.signal import Reduce, Signal, When
from ..steps import Step
from ..steps.inputs import BatchDigests, LargestLabel
from .base import Check

_SIGNED = (torch.int64, torch.int32, torch.int16, torch.int8)
_PRIME = 2**31 - 1
_RANKS_COMPARED = 256


class Labels(Check):
    """Each step's largest label, at one operation for each micro-batch."""

    every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._largest: Tensor | None = None
        self._was_checked = False

    def kinds(self) -> list[str]:
        return ["no_labels"]

    def why_unchecked(self, kind: str) -> str | None:
        return None if self._was_checked else "no training forward of this step took labels"

    def signals(self) -> Iterator[Signal]:
        yield Signal("largest", Reduce.MAX, When.EVERY_STEP)

    def on_labels(self, event: LabelsEvent) -> None:
        labels = event.batch.labels
        if labels is None or labels.is_nested or not labels.numel():
            return
        if labels.dtype in _SIGNED:
            largest = labels.max()
            self._largest = largest if self._largest is None else torch.maximum(self._largest, largest)
            self.keep("largest", self._largest)
        else:  # targets of a regression, say, which have no value that means "ignore"
            self.keep("largest", 0)

    def release(self) -> None:
        self._largest = None

    def read_step(self, signals: Mapping[str, list[float]], step: Step) -> None:
        self._was_checked = math.isfinite(signals["largest"][0])
        if self._was_checked:
            step.add_fact(LargestLabel(int(signals["largest"][0])))


class Digests(Check):
    """On sampled steps, a checksum of each rank's batches. One rank speaks for those that share tokens by design."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        topology = context.topology
        self._applies = topology.stage_ranks > topology.tensor.size * topology.context.size
        shares = topology.tensor.rank or topology.context.rank or topology.pipeline.rank
        self._speaks = self._applies and not shares and topology.rank < _RANKS_COMPARED
        self._has_media = any(OTHER_MODALITY.search(name) for name, _ in self.layers.root.named_modules())
        self._was_checked = False

    def kinds(self) -> list[str]:
        return ["repeated_data"] if self._applies else []

    def why_unchecked(self, kind: str) -> str | None:
        return None if self._was_checked else "fewer than two ranks passed token ids to the model in this step"

    def signals(self) -> Iterator[Signal]:
        if self._applies:
            yield Signal("digests", size=min(self.topology.world, _RANKS_COMPARED))
            yield Signal("media", Reduce.MAX)

    def on_micro_batch(self, event: MicroBatchEvent) -> None:
        if not self._speaks or event.token_ids is None or not event.token_ids.numel():
            return
        values, labels = event.token_ids.reshape(-1).long(), event.batch.labels
        if labels is not None and labels.dtype in _SIGNED and not labels.is_nested:
            values = torch.cat([values, labels.reshape(-1).to(values.device)])
        weights = (torch.arange(1, len(values) + 1, device=values.device) * 48271 % _PRIME).square() % _PRIME
        digest = ((values + 101) * weights % _PRIME).sum() % _PRIME + 1  # 0 stands for a rank that gave none
        self.add("", "digests", digest.to(self.context.stats.device).double(), self.topology.rank)
        self.keep_largest("", "media", float(self._has_media))

    def compute(self, totals: Totals) -> Values:
        stats = totals.layers.get("", {})
        by_rank = {rank: int(digest) for rank, digest in enumerate(stats.get("digests", ())) if digest}
        self._was_checked = len(by_rank) > 1
        if self._was_checked and totals.steps:
            totals.steps[-1].add_fact(BatchDigests(by_rank, bool(stats["media"][0])))
        return iter(())
