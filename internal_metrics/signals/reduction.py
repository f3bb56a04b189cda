"""Pack a step's statistics into one buffer, copy it to the host once, and there reduce it over all ranks.

The statistics are laid out as [sums | maxima | each statistic's length | local values]. That is fixed at set-up, so
every rank issues the same two collectives, whatever ran on it. The window's sums go before them, its maxima after the
lengths, and its logged numbers last.
"""

import functools
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..engines.topology import Topology
from .exchange import SET_UP, TOTAL, Exchange, Label, Mismatch, OutOfStep, digest
from .statistics import Key, Merge, Stats, upload
from .table import Packed, Row

_LARGEST = sys.float_info.max


class Layout:
    """Where each statistic stands in the buffer."""

    def __init__(self, sizes: Mapping[Key, int]) -> None:
        self.sizes = dict(sizes)
        self.starts: dict[Key, int] = {}
        self.sums_end = self._place(Merge.SUM, 0)
        lengths_start = self._place(Merge.MAX, self.sums_end)
        self.lengths = {key: lengths_start + index for index, key in enumerate(self.sizes)}
        self.maxima_end = lengths_start + len(self.lengths)
        self.end = self._place(Merge.LOCAL, self.maxima_end)

    @functools.cached_property
    def digest(self) -> int:
        """The same on ranks that have the same layout."""
        return digest(self.sizes)

    def _place(self, merge: Merge, start: int) -> int:
        for key, size in self.sizes.items():
            if key.merge is merge:
                self.starts[key], start = start, start + size
        return start


class Reduced:
    """A step's statistics on their way to the host."""

    def __init__(self, layout: Layout, buffer: Tensor, window: Packed, exchange: Exchange, label: Label | None) -> None:
        self._layout, self._unpack, self._exchange, self._label = layout, window.unpack, exchange, label
        self.is_late = False
        """After `read()`: whether some rank's step raised, so that it cannot act on this record."""
        sizes = len(window.sums), layout.maxima_end, len(window.maxima), layout.end - layout.maxima_end
        self._ends = [0, *itertools.accumulate(sizes), len(buffer)]
        self._maxima_start = len(window.sums) + layout.sums_end
        self._arrived, self._has_no_values = None, buffer.is_meta
        if buffer.is_cuda:
            self._host = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu", pin_memory=True)
            self._host.copy_(buffer, non_blocking=True)
            self._arrived = torch.cuda.current_stream(buffer.device).record_event()
        else:  # the `meta` device has no values, which reads as no statistics
            self._host = torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer.cpu()

    def read(self) -> tuple[dict[Key, list[float]], list[Row]]:
        """Wait for the device and the other ranks. Gives every statistic that some rank had, and the window's steps."""
        if self._arrived is not None:
            self._arrived.synchronize()
        if self._label is not None:
            sums, maxima = self._host[: self._maxima_start], self._host[self._maxima_start : self._ends[3]]
            label = self._label._replace(layout=digest((self._layout.digest, self._ends[:4])))
            self.is_late = self._exchange.reduce(label, sums, maxima)
        whole, layout = self._host.tolist(), self._layout
        step_sums, shared, step_maxima, own, logged = (whole[a:b] for a, b in itertools.pairwise(self._ends))
        values = shared + own
        found = {}
        for key, start in layout.starts.items():
            if (length := values[layout.lengths[key]]) > 0:
                vector = values[start : start + int(length)]
                found[key] = [_decode(value) for value in vector] if key.merge is Merge.MAX else vector
        return found, [] if self._has_no_values else self._unpack(step_sums, step_maxima, logged)


class Reducer:
    """Reduces statistics over all ranks. Under pipeline parallelism, building it is a collective."""

    def __init__(self, topology: Topology, exchange: Exchange, sizes: Mapping[Key, int]) -> None:
        self.layout = Layout(dict(topology.from_all_stages(list(sizes.items())))) if topology.world > 1 else None
        self._exchange = exchange

    def check_agreement(self, settings: object, window_maxima: int) -> None:
        """Refuse ranks whose layouts or settings differ, and agree on the size of each exchange's first collective."""
        if self.layout is None:
            return
        nothing = torch.zeros(0, dtype=torch.float64, device="cpu")
        try:
            self._exchange.reduce(Label(SET_UP, layout=digest((self.layout.digest, settings))), nothing, nothing)
        except Mismatch:
            raise ValueError(
                "The ranks differ in their layers or their metrics settings. Give every rank the same settings, "
                "metrics and rules; for pipeline parallelism, pass mesh= with a dimension named 'pp'."
            ) from None
        self._exchange.room = self.layout.maxima_end - self.layout.sums_end + window_maxima

    def fits(self, key: Key, size: int) -> bool:
        """Whether the layout has room for a statistic."""
        return self.layout is None or size <= self.layout.sizes.get(key, 0)

    def reduce(self, stats: Stats | None, window: Packed, label: Label | None) -> Reduced:
        """Start the one copy to the host, without waiting for it. With no `label`, the values stay this rank's."""
        sizes = stats.sizes() if stats else {}
        layout = (stats and self.layout) or Layout(sizes)
        packed = self._pack(layout, stats, sizes) if stats else window.sums[:0]
        shared, own = packed[: layout.maxima_end], packed[layout.maxima_end :]
        buffer = torch.cat([window.sums, shared, window.maxima, own, window.logged])
        return Reduced(layout, buffer, window, self._exchange, None if self.layout is None else label)

    def total(self, value: Tensor | float) -> float:
        """One number summed over all ranks, read at once. NaN if they cannot be reached."""
        tensor = torch.as_tensor(value, dtype=torch.float64).to("cpu", copy=True).reshape(1)
        try:
            if self.layout is not None:
                self._exchange.reduce(Label(TOTAL, layout=1), tensor, tensor[:0])
        except OutOfStep:
            return math.nan
        return tensor.item()

    def _pack(self, layout: Layout, stats: Stats, sizes: dict[Key, int]) -> Tensor:
        known = torch.zeros(layout.end, dtype=torch.float64, device="cpu")
        known[layout.sums_end : layout.maxima_end] = -math.inf
        numbers: dict[int, float] = {layout.lengths[key]: size for key, size in sizes.items()}
        numbers |= {layout.starts[key]: number for key, number in stats.numbers.items()}
        known[list(numbers)] = known.new_tensor(list(numbers.values()))
        buffer = upload(known, stats.device)
        alike: dict[tuple[bool, torch.dtype], list[Key]] = defaultdict(list)
        for key, tensor in stats.tensors.items():  # a GPU joins tensors in one launch only if they have one dtype
            alike[key.merge is Merge.MAX, tensor.dtype].append(key)
        if alike:
            spans = _spans([(layout.starts[key], sizes[key]) for keys in alike.values() for key in keys])
            groups = [torch.cat([stats.tensors[key] for key in keys]).double() for keys in alike.values()]
            indices = upload(spans, stats.device, torch.int64).split([len(values) for values in groups])
            for (largest, _), index, values in zip(alike, indices, groups, strict=True):
                if largest:
                    buffer.scatter_reduce_(0, index, values, "amax")
                else:
                    buffer.index_add_(0, index, values)
        # MAX is free to lose a NaN, so NaN travels as inf, and inf as the largest number.
        buffer[layout.sums_end : layout.maxima_end].nan_to_num_(math.inf, posinf=_LARGEST, neginf=-math.inf)
        return buffer


def _spans(spans: list[tuple[int, int]]) -> Tensor:
    """On the host, all places in some (start, size) spans."""
    starts, sizes = torch.tensor(spans, device="cpu").unbind(1)
    count = sum(size for _, size in spans)
    shifts = (starts - sizes.cumsum(0) + sizes).repeat_interleave(sizes, output_size=count)
    return shifts + torch.arange(count, device="cpu")


def _decode(value: float) -> float:
    return math.nan if value == math.inf else math.inf if value == _LARGEST else value
