"""`gradients`: the step's gradient, unscaled and before clipping."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..engines.topology import UNSTATED_SPLIT
from ..parameters.members import Member
from ..parameters.norms import WeightedSums
from ..signals.signal import Reduce, Signal, When
from ..signals.statistics import upload
from ..steps import Step
from ..steps.given import GradientsDiffer
from .base import BaseMetric, Context, Totals, Values

_TOTAL = "total"
_PARTIAL = "partial "
_REPLICATED = "(replicated)"
_UNREDUCED = (
    "the ranks' gradients of the same parameters differed as backward ended. If the loop reduces them itself, call "
    "monitor.read_gradients() after that; if it does so inside optimizer.step(), or never, set gradients=False"
)
_CHANGED = "the loop changed them after backward, before they were read. From now on they are read earlier"


class _Plan(NamedTuple):
    """How the parameters add up to layers. It serves until they change, or the ranks that hold their gradients."""

    members: list[Member]
    copies: list[float]
    positions: dict[str, list[int]]
    sums: WeightedSums[str]
    by_block: WeightedSums[str]
    elements: dict[str, float]
    stage_signs: Tensor
    """Turns this rank's sum over replicated parameters into [+, −] at its pipeline stage's place, and 0 elsewhere."""
    stage_floor: Tensor


class Gradients(BaseMetric):
    """Norm and RMS of each layer's gradient, and the norm of the whole. The blocks' norms are kept for every step."""

    flags = ("gradients",)
    every_step = True
    reads_gradients = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._plan: _Plan | None = None
        self._blocks = context.topology.from_all_stages(list(self.layers.blocks))
        self._others = context.topology.from_all_stages(list(context.parameters.others()))
        self._idle: set[str] = set()
        self._saw_a_change = False  # of the gradients, while their reading was put off
        self._doubt: str | None = None  # about the last step that was read back

    def signals(self) -> Iterator[Signal]:
        members = self.context.parameters.everything()
        for layer, positions in self._positions(members).items():
            yield from (Signal("squares", layer=layer), Signal("elements", layer=layer))
            for position in positions if self.topology.tensor.size > 1 else ():
                shard = members[position].shard
                if len(shard.shape) == 1 and shard.whole and shard.may_have_partial_gradient:
                    yield Signal(f"{_PARTIAL}{position} of {self._stage}", size=shard.shape[0], layer=layer)
        yield from (
            Signal(name, when=When.EVERY_STEP)
            for name in (_TOTAL, "ranks with a gradient", "ranks with partial sums", "changed")
        )
        yield Signal("blocks", when=When.RECENT_STEPS, size=len(self._blocks))
        if self.topology.stage_ranks > 1:
            yield Signal(_REPLICATED, Reduce.MAX, When.EVERY_STEP, size=2 * self.topology.pipeline.size)

    def tags(self) -> Iterator[tuple[str, str]]:
        yield f"grad_norm/{_TOTAL}", _TOTAL
        yield from ((f"{name}/{layer}", layer) for layer in self._members() for name in ("grad_norm", "grad_rms"))

    def why_absent(self, tag: str, layer: str) -> str:
        parameters = self.context.parameters
        members = (
            parameters.of(parameters.groups[layer])
            if layer in parameters.groups
            else parameters.others().get(layer, parameters.everything())
        )
        if not any(member.shard.trainable for member in members):
            return "its parameters are frozen"
        if layer in self._idle and not self._doubt:
            return "its optimizer did not step in this step, while another did"
        unreached = (
            "no backward pass reached it in this step; if the model's forward is bypassed, call read_gradients()"
        )
        return self._doubt or unreached

    def begin_step(self) -> None:
        self.context.gradients.may_wait &= not self._saw_a_change

    def end_step(self) -> None:
        gradients = self.context.gradients
        if not gradients.was_read:
            return
        plan, found, squares = self._current_plan(), gradients.found(), gradients.squares()
        idle = gradients.not_applied()
        if idle:
            found = [has_one and position not in idle for position, has_one in enumerate(found)]
            squares = squares.index_fill(0, upload(sorted(idle), squares.device, torch.int64), 0)
        if self.context.sampled:
            self._idle = {layer for layer, places in plan.positions.items() if idle and not idle.isdisjoint(places)}
        self.keep("ranks with partial sums", bool(gradients.partials))
        if gradients.changed is not None:
            self.keep("changed", gradients.changed)
        if any(found):
            sums = plan.by_block.vector(squares)
            self.keep("blocks", sums[:-2])
            self.keep(_TOTAL, sums[-2:-1])
            self.keep("ranks with a gradient", 1)
            if self.topology.stage_ranks > 1:
                self.keep(_REPLICATED, torch.addcmul(plan.stage_floor, plan.stage_signs, sums[-1:]))
        if not self.context.sampled:
            return
        for layer, elements in plan.elements.items():  # also from a rank that holds no part of the gradient
            self.add(layer, "elements", elements)
        for layer, total in plan.sums(squares).items() if any(found) else ():
            if any(found[position] for position in plan.positions[layer]):
                self.add(layer, "squares", total)
        for layer, positions in plan.positions.items() if gradients.partials else ():
            for position in filter(gradients.partials.__contains__, positions):
                self.add(layer, f"{_PARTIAL}{position} of {self._stage}", gradients.partials[position])

    def read_step(self, signals: Mapping[str, list[float]], step: Step) -> None:
        extremes, self._doubt = signals.get(_REPLICATED, []), None
        if signals["changed"][0]:
            self._doubt, self._saw_a_change = _CHANGED, True
        elif any(most > -least * 1.001 for most, least in zip(extremes[::2], extremes[1::2], strict=True)):
            self._doubt = UNSTATED_SPLIT if self.topology.may_be_split else _UNREDUCED
            step.add_fact(GradientsDiffer())
            self.advise(f"gradient norms are absent, since {self._doubt}", "flag gradients")
        # Partial gradients must be summed over ranks before they are squared, which only a sampled step can afford.
        elif signals["ranks with a gradient"][0] and not signals["ranks with partial sums"][0]:
            step.history["grad_norm"] = math.sqrt(signals[_TOTAL][0])
            squares = zip(self._blocks, signals.get("blocks", ()), strict=False)
            step.grad_norms = {block: math.sqrt(square) for block, square in squares if square}

    def compute(self, totals: Totals) -> Values:
        totals.facts["outside_blocks"] = self._others
        for layer, stats in totals.layers.items() if self._doubt is None else ():
            parts = stats.get("squares", []) + [
                x * x for name, v in stats.items() if name.startswith(_PARTIAL) for x in v
            ]
            if parts and stats["elements"][0]:
                yield f"grad_norm/{layer}", math.sqrt(sum(parts))
                if layer == _TOTAL and totals.steps:
                    totals.steps[-1].history.setdefault("grad_norm", math.sqrt(sum(parts)))
                if layer != _TOTAL:
                    yield f"grad_rms/{layer}", math.sqrt(sum(parts) / stats["elements"][0])

    @property
    def _stage(self) -> int:
        return self.topology.pipeline.rank

    def _members(self) -> dict[str, list[Member]]:
        parameters = self.context.parameters
        return {layer: parameters.of(module) for layer, module in parameters.groups.items()} | parameters.others()

    def _positions(self, members: list[Member]) -> dict[str, list[int]]:
        """Where each layer's parameters stand among all."""
        position = {member.shard: n for n, member in enumerate(members)}
        layers = {layer: [position[member.shard] for member in own] for layer, own in self._members().items()}
        return layers | {_TOTAL: list(range(len(members)))}

    def _current_plan(self) -> _Plan:
        members, copies = self.context.gradients.members, self.context.gradients.copies
        if self._plan is None or self._plan.members is not members or self._plan.copies != copies:
            topology, device, positions = self.topology, self.context.stats.device, self._positions(members)
            terms = {layer: [(place, 1 / copies[place]) for place in places] for layer, places in positions.items()}
            own = [m.shard.values.numel() / m.shard.copies if m.shard.trainable else 0 for m in members]
            elements = {layer: sum(own[place] for place in places) for layer, places in positions.items()}
            blocks = {block: terms.get(block, []) for block in (*self._blocks, _TOTAL)}
            blocks[_REPLICATED] = [(place, 1.0) for place, count in enumerate(copies) if count == topology.stage_ranks]
            stages = [stage == self._stage for stage in range(topology.pipeline.size)]
            signs = upload([sign * is_own for is_own in stages for sign in (1, -1)], device)
            floor = upload([0 if is_own else -math.inf for is_own in stages for _ in range(2)], device)
            sums, by_block = WeightedSums(terms, device), WeightedSums(blocks, device)
            self._plan = _Plan(members, list(copies), positions, sums, by_block, elements, signs, floor)
        return self._plan
