"""`throughput`: time, tokens per second, model FLOPs and recompilations."""

import math
from collections.abc import Iterator, Sequence

import torch

from ..compat.dynamo import recompilations
from ..flops.modules import ModelMatrices
from ..flops.peaks import UnknownPeak, device_peak_tflops
from ..hooks.events import AttentionEvent, BlockEvent, CallsEvent, FrozenAttentionEvent, RouterEvent
from ..hooks.types import Unreadable
from ..signals.signal import Reduce, Signal
from .base import BaseMetric, Context, Totals, Values
from .flop_count import FlopCount


class Throughput(BaseMetric):
    """The mean speed since the last sample. TFLOPS are per device, and MFU is over the sum of their peaks."""

    flags = ("throughput",)
    every_step = True  # to count recompilations
    all_layers = True
    needs_softmax = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._matrices: ModelMatrices | None = None
        self._flops: FlopCount | None = None
        self._why_no_flops: str | None = None
        self._kinds_run: set[bool] = set()
        self._recompiles = self._recompiles_before = 0
        self._devices: set[torch.device] = set()  # a process may use several, under device_map or DataParallel
        self._why_no_peak: str | None = None

    def signals(self) -> Iterator[Signal]:
        yield from (
            Signal("flops"),
            Signal("devices"),
            Signal("peak"),
            Signal("recompiles", Reduce.MAX),
        )

    def why_absent(self, tag: str, layer: str) -> str:
        if tag.endswith(("tflops", "mfu")) and self._why_no_flops:
            return self._why_no_flops
        if tag.endswith("mfu") and self._why_no_peak:
            return f"{self._why_no_peak}; set peak_tflops"
        return "no training forward of this step took tokens, or a layer's work could not be counted"

    def begin_step(self) -> None:
        self._recompiles_before = recompilations()

    def on_calls(self, event: CallsEvent) -> None:
        """A sampled step begins: follow the modules that have matrices."""
        if self._matrices is None or self._matrices.shards is not self.context.parameters.shards:
            self._matrices = ModelMatrices(self.layers, self.context.parameters)
        self._flops = FlopCount(self.context, self._matrices, event.follow(self._matrices.followed))

    def on_block(self, event: BlockEvent) -> None:
        """Note where the model runs."""
        if event.layer not in self.layers.embeddings:
            self._devices.add(event.output.device)

    def on_router(self, event: RouterEvent) -> None:
        """Count the experts that really ran."""
        if self._flops is not None:
            self._flops.router(event)

    def on_attention(self, event: AttentionEvent) -> None:
        """Count its query-key pairs."""
        if self._flops is not None:
            self._flops.attention(event.layer, event.batch, event.shape, event.result["output"].requires_grad)

    def on_frozen_attention(self, event: FrozenAttentionEvent) -> None:
        """Likewise, in a part of the model that runs without gradients."""
        if self._flops is not None:
            self._flops.attention(event.layer, event.batch, event.shape, requires_grad=False)

    def gradients_final(self) -> None:
        if self._flops is not None:
            self._flops.gradients_final()

    def end_step(self) -> None:
        sampled = self.context.sampled
        if sampled in self._kinds_run:  # the first step of each kind compiles the graphs that it needs
            self._recompiles += max(0, recompilations() - self._recompiles_before)
        self._kinds_run.add(sampled)
        if not sampled:
            return
        self.keep_largest("", "recompiles", self._recompiles)
        self._recompiles = 0
        self._count_devices()
        try:
            for part in () if self._flops is None else self._flops.total():
                self.add("", "flops", part)
            self._why_no_flops = None
        except Unreadable as reason:
            self._why_no_flops = str(reason)
            self.add("", "flops", math.nan)

    def release(self) -> None:
        self._flops, self._devices = None, set()

    def compute(self, totals: Totals) -> Values:
        stats = totals.layers.get("", {})
        if "recompiles" in stats:
            yield "throughput/recompiles", float(stats["recompiles"][0])
        steps = [step for step in totals.steps if "seconds" in step.history]
        if not (seconds := sum(step.history["seconds"] for step in steps)):
            return
        yield "throughput/step_seconds", seconds / len(steps)
        tokens, samples = _sum_of([s.history.get("tokens") for s in steps]), _sum_of([s.samples for s in steps])
        if tokens:
            yield "throughput/tokens_per_second", tokens / seconds
        if samples:
            yield "throughput/samples_per_second", samples / seconds
        # FLOPs are counted on this step alone. The others are taken to have as many for each token, or each sample.
        work, own_work = (tokens, steps[-1].history["tokens"]) if tokens else (samples, steps[-1].samples)
        if math.isnan(stats.get("flops", [0])[0]):
            self._why_no_flops = self._why_no_flops or "another rank could not count its FLOPs; see its coverage()"
        elif "flops" in stats and not totals.incomplete and ((work and own_work) or len(steps) == 1):
            flops = stats["flops"][0] * (work / own_work if work and own_work else 1)
            tflops, peak = flops / seconds / 1e12, stats["peak"][0]
            yield "throughput/tflops", tflops / stats["devices"][0]
            if not math.isnan(peak):
                yield "throughput/mfu", tflops / peak
            elif self._why_no_peak is None:
                self._why_no_peak = "the peak of another rank's device is not known"

    def _count_devices(self) -> None:
        """Those on which a block ran. Beside accelerators, the CPU does not count."""
        devices = {device for device in self._devices if device.type != "cpu"} or {self.context.stats.device}
        self.add("", "devices", len(devices))
        try:
            self.add("", "peak", sum(self.config.peak_tflops or device_peak_tflops(device) for device in devices))
        except UnknownPeak as reason:
            self._why_no_peak = str(reason)
            self.add("", "peak", math.nan)


def _sum_of(counts: Sequence[float | None]) -> float | None:
    """None unless every step has one."""
    return None if None in counts else sum(filter(None, counts))
