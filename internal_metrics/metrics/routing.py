"""`router_logits` and `load_balance`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..hooks.events import RouterEvent
from ..hooks.moe.capacity import has_capacity, limiting_experts
from ..signals.signal import Reduce, Signal
from ..signals.statistics import upload
from .activations import row_extremes
from .base import BaseMetric, Context, Totals, Values
from .expert_load import ExpertLoads
from .token_buffer import TokenBuffer

_UNDECLARED_EXPERTS = 1024
_EXPERT_COUNT = re.compile(r"(n|num|moe_num)_\w*(experts|classes)|out_features")


def most_experts(context: Context, layer: str) -> int:
    """An upper bound on a router's number of experts, known before it runs."""
    router = context.layers.routers[layer]
    stating = (router.owner, *router.module.modules(), *router.experts.values())
    counts = [
        n for part in stating for key, n in vars(part).items() if isinstance(n, int) and _EXPERT_COUNT.fullmatch(key)
    ]
    counts += [len(part) for part in router.experts.values() if isinstance(part, nn.ModuleList | nn.ModuleDict)]
    counts += [
        min(member.shard.shape) for member in context.parameters.of(router.module) if len(member.shard.shape) == 2
    ]
    return max(counts, default=_UNDECLARED_EXPERTS)


class Routing(BaseMetric):
    """Statistics of each router's logits, and the load on its experts, over real tokens."""

    flags = ("router_logits", "load_balance")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._buffer = TokenBuffer(self._reduce_logits)
        self._experts: dict[str, int] = {}
        self._loads = ExpertLoads(context.topology.expert.size)

    def signals(self) -> Iterator[Signal]:
        for layer in self.watched(self.layers.routers):
            if self.config.router_logits:
                yield from (Signal("moments", size=4, layer=layer), Signal("largest", Reduce.MAX, size=2, layer=layer))
            if self.config.load_balance:
                yield Signal("load", size=most_experts(self.context, layer), layer=layer)
                yield from (Signal("dropped", layer=layer), Signal("top_k", Reduce.MAX, layer=layer))

    def tags(self) -> Iterator[tuple[str, str]]:
        for tag, layer in super().tags():
            if not self._loads.applies(tag):
                continue
            if not tag.startswith("capacity_dropped/") or self._can_drop(layer):
                yield tag, layer
        if self.watched(self.layers.routers) and self.config.load_balance:
            yield from (("maxvio/total", ""), ("drop_ratio/total", ""))

    def why_absent(self, tag: str, layer: str) -> str | None:
        reason = super().why_absent(tag, layer)
        if tag.startswith("expert_rank_imbalance"):
            return f"{reason}, or its experts do not divide evenly among the ranks"
        if tag.startswith("capacity_dropped"):
            return f"{reason}, or it does not say what it dropped"
        return f"{reason}, or it gave probabilities in place of logits" if tag.startswith("router_") else reason

    def on_router(self, event: RouterEvent) -> None:
        """Reduce one call to a few numbers per token and a count per expert."""
        layer, logits = event.layer, event.routing["logits"]
        if self.config.router_logits:
            self._experts[layer] = logits.shape[1]
            self._buffer.add(layer, _per_token(logits), event.batch.padding_rows(logits.shape[:1]))
        if self.config.load_balance:
            share, device = self.context.token_share(event.batch, len(logits)), self.context.stats.device
            self.keep_largest(layer, "top_k", event.routing["indices"].shape[1])
            self.add(layer, "load", event.load if share == 1 else event.load.to(device).double() * share)
            if event.dropped is not None:
                self.add(layer, "dropped", event.dropped.sum().to(device).double() * share)

    def end_step(self) -> None:
        self._buffer.flush()

    def release(self) -> None:
        self._buffer.clear()

    def _can_drop(self, layer: str) -> bool:
        router = self.layers.routers[layer]
        return has_capacity(router.module) or limiting_experts(router.experts.values()) is not None

    def state_dict(self) -> dict[str, Any]:
        return self._loads.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loads.load_state_dict(state)

    def _reduce_logits(self, layers: list[str], columns: list[Tensor], padding: Tensor | None) -> None:
        total, least, largest, top_probability, entropy, own_entropy = columns
        # A router may give probabilities. They still have an entropy, but the level of the logits is lost.
        probabilities = (least.amin(1) >= 0) & ((total - 1).abs().amax(1) < 1e-2)
        entropy = torch.where(probabilities[:, None], own_entropy, entropy)
        rows = torch.stack([torch.ones_like(total), entropy, total, (largest - top_probability.log()).square()], 1)
        if padding is not None:
            rows, largest = rows.masked_fill_(padding, 0), largest.masked_fill_(padding, -torch.inf)
        moments = rows.to(self.context.stats.device).sum(2, dtype=torch.float64)
        moments[:, 2] /= upload([self._experts[layer] for layer in layers], moments.device)
        maxima = torch.stack([largest.amax(1), probabilities.float()], 1)
        for layer, sums, largests in zip(layers, moments.unbind(), maxima.unbind(), strict=True):
            self.add(layer, "moments", sums)
            self.keep_largest(layer, "largest", largests)

    def compute(self, totals: Totals) -> Values:
        balance: dict[str, list[float]] = {"maxvio": [], "drop_ratio": []}
        for layer, stats in totals.layers.items():
            tokens, entropy, mean, z = stats.get("moments", [0.0] * 4)
            largest, probabilities = stats.get("largest", (0.0, 0.0))
            if tokens:
                yield f"router_entropy/{layer}", entropy / tokens
            if tokens and not probabilities:
                yield f"router_logits_max/{layer}", largest
                yield f"router_logits_mean/{layer}", mean / tokens
                yield f"router_z/{layer}", z / tokens
            load = [float(round(count)) for count in stats.get("load", ())]
            if assigned := sum(load):
                even = assigned / len(load)
                balance["maxvio"].append((max(load) - even) / even)
                capacity = self.config.capacity_factor * even
                balance["drop_ratio"].append(sum(max(count - capacity, 0) for count in load) / assigned)
                yield from ((f"{family}/{layer}", values[-1]) for family, values in balance.items())
                yield f"dead_experts/{layer}", float(load.count(0))
                yield f"expert_load/{layer}", load
                yield from self._loads.add(layer, load)
                if "dropped" in stats:
                    yield f"capacity_dropped/{layer}", round(stats["dropped"][0]) / assigned
                totals.facts.setdefault("top_k", {})[layer] = int(stats["top_k"][0])
        if not totals.incomplete:
            yield from ((f"{family}/total", sum(values) / len(values)) for family, values in balance.items() if values)


def _per_token(logits: Tensor) -> tuple[Tensor, ...]:
    """What `Routing._reduce_logits` unpacks. The last is the entropy if these are already probabilities."""
    # Logits and weights in one tensor share each launch, and a CPU reduces faster with the tokens innermost.
    both = logits.new_empty(2, *logits.T.shape, dtype=torch.float32)
    torch.softmax(both[0].copy_(logits.T), 0, out=both[1])
    (least, _), (largest, top_probability) = row_extremes(both.mT)
    own_entropy, entropy = _entropy(both.mT)
    return both[0].sum(0), least, largest, top_probability, entropy, own_entropy


def _entropy(rows: Tensor) -> Tensor:
    if rows.is_cpu:  # where `entr` is not vectorised
        return -rows.clamp(min=1e-30).log_().mul_(rows).sum(-1)
    return torch.special.entr(rows).sum(-1)
