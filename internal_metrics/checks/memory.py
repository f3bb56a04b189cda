"""Every step's memory on the host and the device, and how many earlier steps' autograd graphs are still alive."""

import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ..hooks.events import BackwardEvent, MicroBatchEvent, OutputEvent
from ..memory import device_memory, host_memory, host_room
from ..metrics.base import Context
from ..signals.signal import Reduce, Signal, When
from ..steps import Step
from ..steps.memory import Level, MemoryLevels
from .base import Check

_OUTPUTS_MARKED = 4


class _Marker:
    """One step's autograd nodes hold it, so it lives for as long as any of them does."""


class MemoryUse(Check):
    """Each number is the highest of any rank. Reading them neither waits for the device nor resets a peak."""

    flags = ("history", "checks")
    every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.families = []
        self._markers: weakref.WeakSet[_Marker] = weakref.WeakSet()
        self._host_limit: int | None = None  # the private memory at which the host would be full
        self._batch = 0
        self.release()

    def kinds(self) -> list[str]:
        return ["memory_growth"]

    def signals(self) -> Iterator[Signal]:
        yield from (Signal(name, Reduce.ARGMAX, When.EVERY_STEP) for name in ("host", "private", "allocated"))
        for name in ("reserved", "peak", "negated host room", "negated device room", "graphs", "batch"):
            yield Signal(name, Reduce.MAX, When.EVERY_STEP)

    def on_micro_batch(self, event: MicroBatchEvent) -> None:
        self._batch = max(self._batch, math.prod(event.shape or (0,)))

    def on_output(self, event: OutputEvent) -> None:
        """The model's forward pass has ended."""
        for output in event.outputs[:_OUTPUTS_MARKED]:
            self._mark(output.grad_fn)

    def on_backward(self, event: BackwardEvent) -> None:
        self._mark(event.node)

    def end_step(self) -> None:
        resident, private = host_memory()
        if self.context.sampled or self._host_limit is None:
            self._host_limit = private + host_room()
        values = {"host": resident, "private": private, "negated host room": private - self._host_limit}
        if device := device_memory(self.context.stats.device):
            values |= {"allocated": device.allocated, "reserved": device.reserved, "peak": device.peak}
            values["negated device room"] = device.peak - device.capacity
        for name, value in (values | {"graphs": len(self._markers) - bool(self._marker), "batch": self._batch}).items():
            self.keep(name, value)

    def release(self) -> None:
        self._marker: _Marker | None = None
        self._batch = 0

    def take_over(self, old: Any) -> None:
        self._markers = old._markers

    def read_step(self, signals: Mapping[str, list[float]], step: Step) -> None:
        values = {name: column[0] for name, column in signals.items() if column[0] > -math.inf}
        step.history |= {
            f"memory/{name}": values[name] for name in ("host", "allocated", "reserved", "peak") if name in values
        }
        levels, has_ranks = {}, self.topology.world > 1
        for kind, shown, judged in (("host", "host", "private"), ("device", "allocated", "allocated")):
            if shown in values:
                rank = int(values[f"{judged} rank"]) if has_ranks else None
                levels[kind] = Level(values[judged], max(0.0, -values[f"negated {kind} room"]), rank)
                step.history |= {f"memory/{kind}_rank": values[f"{shown} rank"]} if has_ranks else {}
        if levels:
            step.add_fact(MemoryLevels(levels, int(values["graphs"]), values["batch"]))

    def _mark(self, node: Any) -> None:
        if node is not None and self.config.checks:
            if self._marker is None:
                self._markers.add(marker := _Marker())
                self._marker = marker
            node.metadata[id(self)] = self._marker
