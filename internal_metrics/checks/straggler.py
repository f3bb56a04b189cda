"""`straggler`: the time that each rank takes by itself. Synchronous ranks all have the same step time."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..alerts.finding import Diagnosis, Finding, Ongoing
from ..alerts.rule import Harm, check
from ..alerts.sample import BuiltinSample
from ..engines.shards import Shard
from ..hooks.events import AttentionEvent, BlockEvent, MicroBatchEvent, OutputEvent
from ..metrics.base import Context, Totals, Values
from ..metrics.clock import Mark, has_passed, seconds_between
from ..signals.signal import Reduce, Signal
from ..signals.statistics import upload
from .base import Check

RECENT_STEPS = 10
_PARTS = {
    "wait": ("wait",),
    "until wait": ("update", "wait"),
    "lead": ("lead",),
    "until lead": ("update", "wait", "lead"),
    "forward": ("forward",),
    "until forward": ("wait", "lead", "forward"),
}
_NAMES = (*_PARTS, "blocks")
_MOST_UNREAD = 2 * RECENT_STEPS
_WAIT_UNKNOWN = "the model evaluated or generated before each step, or `history` is off, so no wait was timed"
_SLOW_DATA = "Look at that rank's data: its shard, its disk and its loader's workers; and at work that it alone does."
_SLOW_DEVICE = "Look for a throttled, shared or failing device on that rank, or for longer batches there."
_WORDS = {
    "wait": ("between steps", _SLOW_DATA),
    "lead": ("before its forward pass", _SLOW_DATA),
    "forward": ("for its forward passes", _SLOW_DEVICE),
    "blocks": ("for the second halves of its blocks", _SLOW_DEVICE),
}
_LEAST_SHARE_OF_STEP = 0.05
_FEW_RANKS = 4


class Lag(NamedTuple):
    """The slowest rank in one part of the step."""

    rank: int
    seconds: float
    """It took at least this long on most recent steps."""
    others: float
    """What the other ranks usually took, on average."""


class Pace(NamedTuple):
    """By part of the step: "wait", "lead" and "forward", each also as "until <part>", and "blocks".

    "wait" lies between two steps, and "lead" between a step's beginning and its first forward pass. "until" adds the
    time before that part, back to the last point at which the ranks are likely to have been in step. All cover
    `RECENT_STEPS`, except "blocks": the sampled step's time from each attention call to the end of its block.
    """

    lags: dict[str, Lag]
    ranks: int


def _is_cut(shard: Shard) -> bool:
    return not shard.whole and not shard.packed


@dataclass
class _Timed:
    """One step's stretches of time by part. A GPU may not have reached them yet."""

    stretches: list[tuple[str, Mark, Mark]] = field(default_factory=list)

    def seconds(self) -> dict[str, float] | None:
        if not all(has_passed(end) for _, _, end in self.stretches):
            return None
        found = dict.fromkeys(("update", "wait", "lead", "forward", "blocks"), 0.0)
        for part, start, end in self.stretches:
            found[part] += seconds_between(start, end)
        return found


class RankPace(Check):
    """Each rank times itself on every step. A sample reduces a few quantiles, whatever the number of ranks."""

    needs_softmax = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        topology = context.topology
        self._applies = topology.world > 1 and topology.pipeline.size == 1
        self.every_step = self._applies  # type: ignore[misc]
        cut = [member.shard for member in context.parameters.everything() if _is_cut(member.shard)]
        divided = topology.tensor.size * topology.context.size * topology.expert.size > 1
        # A mesh's shards are gathered for a block at a time. Other shards may be gathered anywhere inside it.
        by_block = not divided and all(hasattr(shard.parameter, "device_mesh") for shard in cut)
        self._times_forward = self._applies and not cut and not divided
        self._times_blocks = self._applies and bool(cut) and by_block and self.config.attn_lse
        if self._times_blocks:  # a handler would by itself put hooks on the layers
            self.on_attention, self.on_block = self._attention_ended, self._block_ended
        self._unread: deque[_Timed] = deque(maxlen=_MOST_UNREAD)
        self._recent: deque[dict[str, float]] = deque(maxlen=RECENT_STEPS)
        self._update: tuple[Mark, Mark] | None = None
        self._was_compared = self._knows_wait = False
        self._timed = _Timed()
        self._step_began: Mark | None = None
        self._forward_began: Mark | None = None
        self._backward_ended: Mark | None = None
        self._attended: tuple[str, Mark] | None = None

    def kinds(self) -> list[str]:
        return ["data_stall", *(["straggler"] if self.topology.world > 1 else [])]

    def why_unchecked(self, kind: str) -> str | None:
        if kind == "data_stall":
            return None if self._knows_wait else _WAIT_UNKNOWN
        if not self._applies:
            return "pipeline stages do different work, so their times cannot be compared"
        if not (self._times_forward or self._times_blocks):
            return "the ranks wait for each other inside each block, so only a rank with slow data can be found"
        return None if self._was_compared else f"it needs {RECENT_STEPS} steps"

    def signals(self) -> Iterator[Signal]:
        if self._applies:
            yield from (Signal("slowest", Reduce.ARGMAX, size=len(_NAMES)), Signal("usual", size=2 * len(_NAMES)))

    def begin_step(self) -> None:
        if not self._applies:
            return
        clock = self.context.clock
        self._step_began = clock.began
        if self._update is not None:
            self._timed.stretches.append(("update", *self._update))
        if clock.idle_since is not None:
            self._timed.stretches.append(("wait", clock.idle_since, clock.began))

    def on_micro_batch(self, event: MicroBatchEvent) -> None:
        if self._step_began is not None or self._times_forward:
            self._forward_began = self.context.clock.now()
            if self._step_began is not None:
                self._timed.stretches.append(("lead", self._step_began, self._forward_began))
            self._step_began = None

    def on_output(self, event: OutputEvent) -> None:
        """The model's forward pass has ended."""
        if self._times_forward and self._forward_began is not None:
            self._timed.stretches.append(("forward", self._forward_began, self.context.clock.now()))
        self._forward_began = None

    def gradients_final(self) -> None:
        if self._applies:
            self._backward_ended = self.context.clock.now()

    def end_step(self) -> None:
        if not self._applies:
            return
        self._update = None if self._backward_ended is None else (self._backward_ended, self.context.clock.now())
        self._unread.append(self._timed)
        if self.context.sampled:
            self._summarize()

    def release(self) -> None:
        self._timed = _Timed()
        self._step_began = self._forward_began = self._backward_ended = self._attended = None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._unread.clear()
        self._recent.clear()
        self._update = None

    def compute(self, totals: Totals) -> Values:
        # No wait comes before a run's first step.
        known = "wait_seconds" if len(totals.steps) > 1 else "seconds"
        self._knows_wait = any(known in step.history for step in totals.steps)
        stats, lags = totals.layers.get("", {}), {}
        for place, seconds in enumerate(stats.get("slowest", ())):
            total, ranks = stats["usual"][2 * place : 2 * place + 2]
            if ranks > 1:
                # The slowest rank's own median is not known, so its spread counts towards the others' time.
                lags[_NAMES[place]] = Lag(int(stats["slowest rank"][place]), seconds, (total - seconds) / (ranks - 1))
        self._was_compared = "wait" in lags
        if lags and totals.steps:
            totals.steps[-1].add_fact(Pace(lags, self.topology.world))
        return iter(())

    def _attention_ended(self, event: AttentionEvent) -> None:
        self._attended = event.layer, self.context.clock.now()

    def _block_ended(self, event: BlockEvent) -> None:
        if self._attended is not None and self._attended[0].startswith(f"{event.layer}."):
            self._timed.stretches.append(("blocks", self._attended[1], self.context.clock.now()))
        self._attended = None

    def _summarize(self) -> None:
        """Send the lower quartile and the median of each part, over the steps that the device has finished."""
        blocks: list[float] = []
        while self._unread and (seconds := self._unread[0].seconds()) is not None:
            self._unread.popleft()
            self._recent.append(seconds)
            blocks = [seconds["blocks"]] if seconds["blocks"] else blocks
        steps = self._recent if len(self._recent) >= RECENT_STEPS - 2 else ()
        times = [sorted(sum(step[part] for part in parts) for step in steps) for parts in _PARTS.values()]
        slowest: list[float] = []
        usual: list[float] = []
        for values in (*times, blocks):
            slowest.append(values[len(values) // 4] if values else -math.inf)
            usual += [values[len(values) // 2], 1] if values else [0, 0]
        self.keep_argmax("slowest", upload(slowest, self.context.stats.device))
        self.add("", "usual", upload(usual, self.context.stats.device))


@check(harm=Harm.SPEED, per_layer=False, explains=("slowdown", "data_stall"))
def straggler(sample: BuiltinSample) -> Iterator[Finding]:
    """Look at that rank's device and data.

    Fires when one rank takes far longer than the others over work that includes no waiting for them.
    """
    pace, memory = sample.fact(Pace), sample.memory
    if sample.age == 0:  # after a resume, the ranks may be on other hardware
        memory.clear()
    part = next((part for part in _WORDS if pace and _lags_in(sample, pace, part)), None)
    if pace is None or part is None:
        memory.clear()
        return
    lag = pace.lags[part]
    if memory.get("rank") != lag.rank and (not memory or pace.ranks <= _FEW_RANKS):  # of many, several may be slow
        since = sample.step if part == "blocks" else max(1, sample.step - RECENT_STEPS + 1)
        memory |= {"rank": lag.rank, "since": since}
    since, limit, (when, advice) = memory["since"], sample.thresholds.straggler * lag.others, _WORDS[part]
    needs = 3 if part == "blocks" else 2  # one sample times the blocks of one step, and all else over several
    if sample.step - since + 1 < 2 * RECENT_STEPS - 1:
        yield Ongoing(None, lag.seconds, limit, "", since=since)
        return
    text = f"it takes {lag.seconds:.3g} s {when} where the other ranks take {lag.others:.3g} s, and they wait for it"
    yield Diagnosis(None, lag.seconds, limit, text, since=since, rank=lag.rank, cause="", advice=advice, needs=needs)


def _lags_in(sample: BuiltinSample, pace: Pace, part: str) -> bool:
    lag, limits = pace.lags.get(part), sample.thresholds
    if lag is None or lag.seconds < limits.straggler * lag.others:
        return False
    seconds = [step.history["seconds"] for step in sample.facts.steps if "seconds" in step.history]
    if _excess(lag) < max(limits.slowdown_seconds, _LEAST_SHARE_OF_STEP * statistics.median(seconds or [0.0])):
        return False
    # A rank that came early and then waited in a collective also takes long, but is no later in all.
    until = pace.lags.get(f"until {part}", lag)
    return until.rank == lag.rank and _excess(until) >= _excess(lag) / 2


def _excess(lag: Lag) -> float:
    return lag.seconds - lag.others
