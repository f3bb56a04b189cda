"""Read what a mixture of experts' routers choose, and replay one model's routing in another."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...compat.dispatch import unobserved
from ...hooks.batch import Batch
from ...hooks.channel import Channel
from ...hooks.discovery.layers import Router, find_layers
from ...hooks.events import Event, RouterEvent
from ...hooks.moe.site import OwnerSite, RouterSite
from ...hooks.site import Hook
from ...state import Phase, StepState


class Choices(NamedTuple):
    """One router's decisions on the real tokens. Each is [tokens, experts]."""

    logits: Tensor
    chosen: Tensor
    gates: Tensor
    """Each chosen expert's weight, or 1 if the router does not give it; 0 for the others."""

    def agreement(self, other: "Choices") -> float:
        """The fraction of the choices that both made. If their k differs, it is a fraction of the larger."""
        return float((self.chosen & other.chosen).sum() / max(self.chosen.sum(), other.chosen.sum()))

    def snr(self, other: "Choices") -> float:
        """The SNR of the other's logits. If those are exact, that of its gates, which a changed bias or k moves."""
        for signal, got in ((self.logits, other.logits), (self.gates, other.gates)):
            if (noise := (got - signal).masked_fill(got == signal, 0).square().sum()) != 0:
                return float(10 * (signal.nan_to_num(neginf=0).square().sum() / noise).log10())
        return math.inf


class _EvaluationChannel(Channel):
    """Passes on the messages of an evaluation, which the monitor's own channel drops."""

    def deliver(self, site: Any, message: Any, *_: Any, **__: Any) -> None:
        with unobserved():
            site.receive(message, Batch(is_training=True))


class RouterReadings:
    """The choices of a model's routers in one forward pass, read as the monitor reads them.

    `real_rows(name, tensor)` drops the padding.
    """

    def __init__(self, real_rows: Callable[[str, Tensor], Tensor]) -> None:
        self.real_rows = real_rows
        self.unreadable: dict[str, str] = {}
        self._calls: dict[str, list[Choices]] = defaultdict(list)

    def choices(self, name: str) -> Choices | None:
        """All calls of one router together."""
        calls = self._calls.get(name)
        return Choices(*map(torch.cat, zip(*calls, strict=True))) if calls else None

    @contextmanager
    def reading(self, model: nn.Module) -> Iterator[None]:
        """Hook the model's routers."""
        layers = find_layers(model)
        channel = _EvaluationChannel(layers.root, StepState(), self, lambda *_, **__: None, False)
        channel.state.begin(sampled=True)
        channel.state.enter(Phase.PASSES)
        owners: dict[nn.Module, OwnerSite] = {}
        with ExitStack() as stack:
            for name, router in layers.routers.items():
                if router.owner not in owners:
                    owners[router.owner] = OwnerSite(channel, name)
                    _hook(router.owner, owners[router.owner], stack)
                _hook(router.module, RouterSite(channel, name, router.module, owners[router.owner], False), stack)
            yield

    def observe(self, event: Event) -> None:
        if isinstance(event, RouterEvent):
            logits, indices = event.routing["logits"].cpu().double(), event.routing["indices"].cpu().long()
            ones = torch.ones(indices.shape, dtype=torch.float64)
            weights = event.routing.get("weights", ones).to(ones)
            # An index outside the experts means "none", and lands in a column that is cut off.
            experts = logits.shape[-1]
            indices = indices.masked_fill((indices < 0) | (indices > experts), experts)
            empty = logits.new_zeros(len(logits), experts + 1)
            chosen, gates = (empty.scatter_add(1, indices, values)[:, :experts] for values in (ones, weights))
            self._calls[event.layer].append(
                Choices(*(self.real_rows(event.layer, tensor) for tensor in (logits, chosen > 0, gates)))
            )

    def fail(self, lost: tuple[type, ...], layer: str, error: Exception) -> None:
        self.unreadable[layer] = str(error)


def _hook(module: nn.Module, site: OwnerSite | RouterSite, stack: ExitStack) -> None:
    before, after = (Hook(site, method) for method in (site.before, site.after))
    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    stack.enter_context(module.register_forward_hook(after, with_kwargs=True, always_call=True))


class RoutingReplay:
    """Gives the candidate's experts the original's routing, so that a router's error is not counted as theirs.

    It replays what each router returned, and what its experts got besides their input: some MoE modules choose the
    experts themselves, from the router's logits.
    """

    def __init__(self, routers: dict[str, Router]) -> None:
        self.routers = list(routers)
        self.experts = {name for router in routers.values() for name in router.experts}
        self._saved: dict[tuple[str, int], Any] = {}

    @contextmanager
    def hooked(self, modules: dict[str, nn.Module], *, replay: bool) -> Iterator[None]:
        """Save the routing of one forward pass, or replay it."""
        calls: Counter[str] = Counter()

        def visit(name: str, value: Any) -> Any:
            calls[name] += 1
            if replay:
                return _replaced(value, self._saved.get((name, calls[name])))
            self._saved[name, calls[name]] = _replaced(value, value)
            return value

        def after_router(name: str, module: nn.Module, args: Any, output: Any) -> Any:
            return visit(name, output)

        def before_experts(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            rest, named = visit(name, (args[1:], {key: kwargs[key] for key in kwargs if key != "hidden_states"}))
            return (*args[:1], *rest), {**kwargs, **named}

        with ExitStack() as stack:
            for name in modules.keys() & self.routers:
                stack.enter_context(modules[name].register_forward_hook(partial(after_router, name)))
            for name in modules.keys() & self.experts:
                hook = partial(before_experts, name)
                stack.enter_context(modules[name].register_forward_pre_hook(hook, with_kwargs=True))
            yield


def _replaced(value: Any, saved: Any) -> Any:
    """`value`, with a copy of the saved tensor in place of each of its own that has the same shape."""
    if isinstance(value, Tensor):
        return saved.to(value, copy=True) if isinstance(saved, Tensor) and saved.shape == value.shape else value
    if type(value) is dict and isinstance(saved, dict):
        return {key: _replaced(part, saved.get(key)) for key, part in value.items()}
    if isinstance(value, tuple | list) and isinstance(saved, tuple | list) and len(value) == len(saved):
        return getattr(value, "_make", type(value))(list(map(_replaced, value, saved)))
    return value
