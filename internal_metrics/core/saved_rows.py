"""With `save_rows=True`: keep the latest steps' token ids, until a rule has had its chance to name a row."""

import threading
from collections import OrderedDict
from typing import Any

from torch import Tensor

from ..hooks.events import MicroBatchEvent

_MOST_TOKENS = 2**22
_MOST_MICRO_BATCHES = 4096


class RecentRows:
    """Copies stay where the batch was, so that keeping them never waits for the device."""

    def __init__(self) -> None:
        self._held: OrderedDict[tuple[int, int], dict[str, Tensor]] = OrderedDict()
        self._tokens = 0
        self._lock = threading.Lock()

    def keep(self, step: int, event: MicroBatchEvent) -> None:
        """Copy a micro-batch, since a loader may use its buffers again."""
        ids, batch = event.token_ids, event.batch
        if ids is None or ids.shape != batch.shape:
            return
        given = {"input_ids": ids, "attention_mask": batch.real, "labels": batch.labels}
        tensors = {name: t.clone() for name, t in given.items() if t is not None and t.ndim and len(t) == len(ids)}
        with self._lock:
            if replaced := self._held.pop((step, batch.micro_batch), None):
                self._tokens -= replaced["input_ids"].numel()
            self._held[step, batch.micro_batch] = tensors
            self._tokens += ids.numel()
            while len(self._held) > 1 and (self._tokens > _MOST_TOKENS or len(self._held) > _MOST_MICRO_BATCHES):
                self._tokens -= self._held.popitem(last=False)[1]["input_ids"].numel()

    def row(self, step: int, micro_batch: int, row: int) -> dict[str, Any] | None:
        """One row as JSON values, if it is still held. This waits for the device."""
        with self._lock:
            tensors = self._held.get((step, micro_batch))
        if tensors is None or row >= len(tensors["input_ids"]):
            return None
        integers = {name: tensor for name, tensor in tensors.items() if not tensor.is_floating_point()}
        return {name: tensor[row].long().tolist() for name, tensor in integers.items()}
