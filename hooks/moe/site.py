"""Follow a mixture-of-experts module's forward, from its router to its experts' outputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...compat.dispatch import remove_modes
from ...compat.libraries import expert_capacity
from ..batch import Batch
from ..channel import Channel
from ..discovery.layers import router_reader
from ..events import ExpertsEvent, RouterEvent
from ..site import Site, Watch
from ..types import RouterOutput, Unreadable
from .capacity import beyond_capacity, has_capacity, limiting_experts
from .decision import PRODUCTS, Decision, flat
from .first_expert import FirstExpert
from .gate_weights import GateWeights
from .load import real_choices, sum_per_expert

_UNKNOWN = "its choice of experts could not be read; teach it with register_router()"


class Routed(NamedTuple):
    """The fields of a `RouterOutput`."""

    token_shape: list[int] | None
    """The first two sizes of the MoE module's input: [rows, length], or [length, rows]."""
    logits: Tensor
    indices: Tensor
    weights: Tensor | None
    dropped: Tensor | None
    chosen: Tensor | None
    """bool [tokens, experts], if the router gave its choice as a map. A token may then have any number of experts."""


class ExpertRows(NamedTuple):
    """Some experts' output rows, as their gate weights are about to multiply them."""

    token_shape: list[int] | None
    rows: Tensor
    weights: Tensor
    numbers: Tensor
    """Each row's token × k + slot."""
    experts: int
    indices: Tensor
    dropped: Tensor | None


class NotRouted(NamedTuple):
    """The router ran, and no choice was seen."""

    reason: str


class OwnerSite(Site):
    """The hooks of the module that calls a router. A bare linear gate leaves the choice to it."""

    events = (RouterEvent, ExpertsEvent)

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The forward pre-hook."""
        if self.channel.state.sampled:
            _RoutingWatch(self, args).open()

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if self.channel.state.sampled:
            watch = self.channel.thread.watch
            if isinstance(watch, _RoutingWatch) and watch.site is self:
                watch.close()
                if output is not None:
                    watch.report_decision(last_chance=True)


class RouterSite(Site):
    """The hooks of a router."""

    events = (RouterEvent, ExpertsEvent)

    def __init__(
        self,
        channel: Channel,
        name: str,
        module: nn.Module,
        owner: OwnerSite,
        experts: bool,
        beside: Sequence[nn.Module] = (),
    ) -> None:
        """`experts` says whether their outputs are wanted, and `beside` are the modules that hold them."""
        super().__init__(channel, name)
        self.owner, self.experts = owner, experts
        self.reader = router_reader(module)
        self.has_capacity, self.limiter = has_capacity(module), limiting_experts(beside)
        stated = (getattr(module, key, None) for key in ("top_k", "topk", "k"))
        self.top_k = next((count for count in stated if isinstance(count, int)), None)
        self.first_expert = FirstExpert(beside)

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The forward pre-hook."""
        if not self.channel.state.sampled:
            return
        watch = self.channel.thread.watch
        if not isinstance(watch, _RoutingWatch) or watch.site is not self.owner:
            watch = _RoutingWatch(self, args)
            watch.open()
        watch.begin(self)

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not self.channel.state.sampled:
            return
        watch = self.channel.thread.watch
        if not isinstance(watch, _RoutingWatch) or watch.router is not self:
            return
        watch.close()  # what follows is not the model's doing
        try:
            if output is not None:
                watch.returned(module, args, output)
                watch.report_decision(last_chance=watch.site is self)
        finally:
            if watch.site is not self:
                watch.open()
                watch.rest_when_decided()

    def receive(self, sent: Routed | ExpertRows | NotRouted, batch: Batch) -> None:
        if isinstance(sent, NotRouted):
            raise Unreadable(sent.reason)
        shape = tuple(sent.token_shape or ())
        if batch.real is not None and shape != batch.shape and shape[::-1] == batch.shape:  # time comes first
            batch = dataclasses.replace(batch, real=batch.real.T, shape=(shape[0], shape[1]))
        if isinstance(sent, ExpertRows):
            served = real_choices(batch, sent.indices)
            served = served if sent.dropped is None else served.masked_fill(sent.dropped.reshape(served.shape), -1)
            of_row = served.flatten()[sent.numbers.flatten()]
            # A token for a zero-compute expert may pass through a real one, whose output a weight of 0 then discards.
            of_row = of_row.masked_fill(sent.weights.flatten().to(of_row.device) == 0, -1)
            self.channel.observer.observe(ExpertsEvent(self.name, batch, sent.rows, of_row, sent.experts))
            return
        logits, indices = sent.logits, sent.indices
        if indices.is_floating_point() or indices.numel() % max(1, logits.shape[:-1].numel()):
            raise ValueError(
                f"a RouterOutput needs logits [tokens, experts] and integer indices [tokens, k], "
                f"not {list(logits.shape)} and {indices.dtype} {list(indices.shape)}"
            )
        if logits.numel():
            if self.limiter is not None and sent.dropped is None:
                capacity = expert_capacity(self.limiter, logits.shape[:-1].numel())
                sent = sent._replace(dropped=beyond_capacity(indices, logits.shape[-1], capacity))
            self.channel.observer.observe(_router_event(self.name, batch, sent))


def _router_event(layer: str, batch: Batch, routed: Routed) -> RouterEvent:
    tokens, experts = flat(routed.logits).shape
    given = routed._asdict()
    routing: Any = {key: value.reshape(tokens, -1) for key, value in given.items() if isinstance(value, Tensor)}
    if (mapped := routing.pop("chosen", None)) is not None:
        real = batch.real_rows((tokens,))
        mapped = mapped if real is None else mapped & real[:, None].to(mapped.device)
        return RouterEvent(layer, batch, routing, mapped.sum(0), None)
    chosen = real_choices(batch, routing["indices"])
    dropped = sum_per_expert(chosen, routing["dropped"].long(), experts) if "dropped" in routing else None
    return RouterEvent(layer, batch, routing, sum_per_expert(chosen, None, experts), dropped)


class _RoutingWatch(Watch):
    def __init__(self, site: Site, args: tuple[Any, ...]) -> None:
        super().__init__(site)
        self.token_shape = (
            list(args[0].shape[:2]) if args and isinstance(args[0], Tensor) and args[0].ndim == 3 else None
        )
        self.router: RouterSite | None = None
        self.decision: Decision | None = None  # until it is reported
        self.routing: RouterOutput | None = None
        self.weights = GateWeights()
        self.experts_ran = False
        self.resting = False  # still the thread's innermost watch, but off the stack of modes
        self.awaits: FirstExpert | None = None

    def close(self) -> None:
        self._wake()
        super().close()

    def rest_when_decided(self) -> None:
        """Spare the experts' calls the mode, unless their outputs are wanted. A graph pays nothing for it anyway."""
        if torch.compiler.is_dynamo_compiling() or (self.router is not None and self.router.experts):
            return
        if not self._rest() and self.router is not None:  # a bare gate: the owner has yet to choose
            self.awaits = self.router.first_expert
            self.awaits.until(self._before_expert, self.stop)

    def _before_expert(self) -> bool:
        if self.site.channel.thread.watch is not self or torch.compiler.is_dynamo_compiling():
            return True
        if self.decision is not None:
            self.close()  # what follows is not the model's doing
            try:
                self.report_decision(last_chance=False)
            finally:
                self.open()
        return self._rest()

    def _rest(self) -> bool:
        if self.decision is None and not self.resting:
            remove_modes(lambda mode: mode is self)
            self.resting = True
        return self.resting

    def _wake(self) -> None:
        if self.awaits is not None:
            self.awaits.cancel()
            self.awaits = None
        if self.resting:
            self.resting = False
            self.__enter__()

    def begin(self, router: RouterSite) -> None:
        self._wake()
        self.report_decision(last_chance=True)
        self.router, self.decision, self.routing = router, Decision(router.has_capacity, router.top_k), None
        self.weights, self.experts_ran = GateWeights(), False

    def returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        assert self.router is not None
        assert self.decision is not None
        try:
            output = self.router.reader(module, args, output) if self.router.reader else output
            if self.router.reader or (isinstance(output, dict) and "logits" in output and "indices" in output):
                self._report(output)
                return
        except Exception as error:
            self._give_up(error)
            return
        values = (
            output.values() if isinstance(output, dict) else output if isinstance(output, (tuple, list)) else [output]
        )
        self.decision.returned = [value for value in values if isinstance(value, Tensor)]

    def report_decision(self, *, last_chance: bool) -> None:
        """Report the decision if it can be read by now."""
        if self.router is None or self.decision is None:
            return
        try:
            concluded = self.decision.conclude()
        except Exception as error:
            self._give_up(error)
            return
        if concluded is not None:
            self._report(*concluded)
        elif last_chance:
            self.decision = None
            self.router.emit(NotRouted(_UNKNOWN))

    def before_call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        router = self.router
        if router is None or (self.decision is None and not router.experts):
            return
        if name in PRODUCTS or name.startswith("grouped_mm"):
            if self.decision is not None and self.decision.returned is not None:
                self.report_decision(last_chance=False)  # a later top-k, for an auxiliary loss say, routes nothing
            self.experts_ran = self.routing is not None
        if self.experts_ran and self.routing is not None:
            weighted_rows = self.weights.weighted_rows(name, args)
            if weighted_rows is not None:  # before the call, which may work in place
                routing = self.routing
                count, indices = routing["logits"].shape[-1], routing["indices"]
                router.emit(ExpertRows(self.token_shape, *weighted_rows, count, indices, routing.get("dropped")))
        if self.decision is not None and name in ("add_", "__iadd__"):
            self.decision.before_change(args[0])

    def after_call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any, spy: None) -> None:
        router = self.router
        if router is None or (self.decision is None and not router.experts):
            return
        try:
            self._note(router, func, name, args, kwargs, result)
        except Exception as error:
            self._give_up(error)

    def _note(self, router: RouterSite, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if self.decision is not None:
            self.decision.see(name, args, kwargs, result)
            chosen = self.decision.selections[-1].raw if self.decision.selections else None
            if router.experts and name in ("topk", "max") and isinstance(result, tuple) and result[1] is chosen:
                self.weights.start(result[0])
            elif router.experts and name == "gather" and args and args[-1] is chosen:
                self.weights.start(result)
        if router.experts:
            self.weights.follow(func, name, args, kwargs, result)

    def _report(self, routing: RouterOutput, chosen: Tensor | None = None) -> None:
        assert self.router is not None
        self.decision, self.routing = None, routing
        weights = routing.get("weights")
        if self.router.experts and weights is not None:
            self.weights.start(weights)
        self.router.emit(
            Routed(self.token_shape, routing["logits"], routing["indices"], weights, routing.get("dropped"), chosen)
        )

    def _give_up(self, error: Exception) -> None:
        router, self.router, self.decision = self.router, None, None
        assert router is not None
        router.fail(error)
