"""One sampled step's model FLOPs on this rank, from what ran and what backward reached."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..engines.shards import Shard
from ..flops.experts import Experts, counts_dropped_tokens
from ..flops.formulas import attention_flops, matmul_flops
from ..flops.matrices import Matrices, positions
from ..flops.modules import ModelMatrices
from ..hooks.batch import Batch
from ..hooks.events import RouterEvent
from ..hooks.module_call import ModuleCall
from ..hooks.types import AttnShape, Unreadable
from ..parameters.norms import as_statistic
from ..signals.statistics import upload
from .attention import heads_are_divided
from .attention_pairs import PairCounter, Pairs
from .base import Context

_NEGLIGIBLE = 0.01  # of the model's weights: learned queries and the like, which may be no matrices at all


class _Attention(NamedTuple):
    module: nn.Module
    batch: Batch
    sizes: tuple[int, int, int]
    """Rows, queries and keys."""
    pairs: Pairs
    flops: float
    """Of one pair, in the forward pass."""
    next_call: int
    requires_grad: bool


class _Routed(NamedTuple):
    experts: Experts
    served: Tensor
    share: float
    next_call: int


class FlopCount:
    """Gathers a step's events, and launches next to nothing until `total`."""

    def __init__(self, context: Context, model: ModelMatrices, calls: list[ModuleCall]) -> None:
        self._context, self._model, self._calls = context, model, calls
        self._pairs = PairCounter()
        self._attention: list[_Attention] = []
        self._routed: list[_Routed] = []
        self._with_gradient: set[Shard] = set()
        self._known = 0.0
        self._per_token: dict[Batch, float] = defaultdict(float)

    def attention(self, layer: str, batch: Batch, shape: AttnShape, requires_grad: bool) -> None:
        """Note one attention call."""
        context = self._context
        share = 1.0 if heads_are_divided(context, layer, shape) else 1 / context.topology.tensor.size
        flops = attention_flops(share, shape.heads, shape.qk_dim, shape.v_dim)
        module, sizes = context.layers.attentions[layer], (shape.rows, shape.queries, shape.keys)
        pairs = self._pairs.note(layer, batch, shape)
        self._attention.append(_Attention(module, batch, sizes, pairs, flops, len(self._calls), requires_grad))

    def router(self, event: RouterEvent) -> None:
        """Note the tokens that each expert served."""
        context, (tokens, choices) = self._context, event.routing["logits"].shape
        router = context.layers.routers[event.layer]
        experts = self._model.experts.of(router, choices, context.topology.expert.size)
        served = event.load if event.dropped is None or counts_dropped_tokens(router) else event.load - event.dropped
        self._routed.append(_Routed(experts, served, context.token_share(event.batch, tokens), len(self._calls)))

    def gradients_final(self) -> None:
        """A weight without a gradient shows that backward did not reach what no hook can follow."""
        shards = (shard for matrices in self._model.own.values() for shard in matrices.shards if _is_plain(shard))
        self._with_gradient.update(shard for shard in shards if shard.parameter.grad is not None)

    def total(self) -> Iterator[Tensor | float]:
        """The parts of the sum: none if nothing ran. Raises `Unreadable` if some work is not known."""
        if not self._calls and not self._attention:
            return
        if self._model.scripted:
            raise Unreadable(f"{self._model.scripted[0]} is a TorchScript module, inside which no hook runs")
        self._count_calls()
        terms: list[tuple[Tensor | int, Sequence[float]]] = [*self._attention_terms(), *self._expert_terms()]
        terms += [(batch.count(batch.shape or ()), [flops]) for batch, flops in self._per_token.items()]
        yield self._known + sum(count * flops[0] for count, flops in terms if not isinstance(count, Tensor))
        device = self._context.stats.device
        if counts := [_on(count, device).reshape(-1) for count, _ in terms if isinstance(count, Tensor)]:
            factors = [each for count, flops in terms if isinstance(count, Tensor) for each in flops]
            yield torch.cat(counts).double() @ upload(factors, device)

    def _count_calls(self) -> None:
        model, called = self._model, {call.module for call in self._calls}
        heads = [head for head in model.heads if called.isdisjoint(head.module.modules())]
        uncalled = {module: self._used_directly(module, called) for module in called & model.children.keys()}
        last: dict[int, ModuleCall] = {}  # in each micro-batch's stack of text layers
        final: dict[int, ModuleCall] = {}  # and the last product of all
        latest = None
        for call in self._calls:
            module = call.module
            if call.unreadable:
                raise Unreadable(call.unreadable)
            if module not in model.in_blocks:
                batches = self._batches_outside_blocks(call.batch, latest)
            else:
                memory = call.batch.memory if module in model.on_memory else None
                batches = (memory or call.batch, call.batch.memory)
                if call.batch.shape is not None:
                    latest = last[call.batch.micro_batch] = call
            if (own := model.own.get(module)) is not None:
                call.reached = 0 if call.compiled and self._got_no_gradient(own) else call.reached
                final[call.batch.micro_batch] = call
                self._count(own, call, batches, call.source_requires_grad)
            for matrices in uncalled.get(module, ()):
                self._count(matrices, call, batches, needs_input_gradient=True)
            if module is self._context.layers.root and call.result and call.result[-1] in model.vocabularies:
                self._count(model.vocabularies[call.result[-1]], call, batches, needs_input_gradient=True)
            elif module is self._context.layers.root and model.tied_by_hand:
                raise Unreadable(f"the model's code takes the weight of {model.tied_by_hand[0]}, for unknown work")
        for head in heads:
            for number, call in last.items():
                if call.module in head.beside:
                    self._count_fused_head(head.matrices, call, final.get(number, call))

    def _count_fused_head(self, head: Matrices, block: ModuleCall, final: ModuleCall) -> None:
        """An uncalled head is taken to be under a fused loss, unless the model ends in a layer of another width."""
        in_blocks = final.module in self._model.in_blocks
        if (in_blocks or head.widths.intersection(final.result[-1:])) and not self._got_no_gradient(head):
            reached = block.reached or bool(head.trainable and self._with_gradient)
            self._add((block.batch,), block.batch.shape or (), _flops(head, reached, bool(block.reached)))

    def _used_directly(self, parent: nn.Module, called: set[nn.Module]) -> list[Matrices]:
        """Children that were not called are skipped, unless their parent takes their weights or calls none at all."""
        model = self._model
        heads = [head.module for head in model.heads]
        idle = [
            child
            for child in model.children[parent]
            if child.module not in called and child.module not in heads and called.isdisjoint(child.module.modules())
        ]
        fused = len(idle) == len(model.children[parent]) and parent in model.in_blocks
        fused = fused and not any(part in called for part in parent.modules() if part is not parent)
        used = [child.matrices for child in idle if (child.is_read or fused)]
        # Its parent's shapes are those of tokens, not of channels.
        used = [m._replace(kind="linear") if m.shards and len(m.shards[0].shape) == 3 else m for m in used]
        return [matrices for matrices in used if not self._got_no_gradient(matrices)]

    def _got_no_gradient(self, matrices: Matrices) -> bool:
        trainable = [shard for shard in matrices.shards if shard.trainable]
        known = bool(trainable and self._with_gradient) and all(map(_is_plain, trainable))
        return known and self._with_gradient.isdisjoint(trainable)

    @staticmethod
    def _batches_outside_blocks(batch: Batch, latest: ModuleCall | None) -> tuple[Batch | None, ...]:
        """What follows the blocks takes their tokens: a decoder's, or those with a soft prompt."""
        if latest is None or latest.batch.micro_batch != batch.micro_batch or batch.media or batch.decoder:
            return batch, batch.memory
        return (latest.batch, batch) if latest.batch.decoder else (batch, latest.batch)

    def _count(
        self, matrices: Matrices, call: ModuleCall, batches: Sequence[Batch | None], needs_input_gradient: bool
    ) -> None:
        model = self._model
        leading = positions(matrices, call.source, call.result, call.module in model.in_blocks)
        if leading is None and not call.source and matrices.kind == "linear" and call.module not in model.own:
            leading = call.batch.shape  # the model itself, which takes ids, has applied a layer's weight
        if leading is not None:
            self._add(batches, leading, _flops(matrices, call.reached, needs_input_gradient))
        elif matrices.weights > _NEGLIGIBLE * model.weights or matrices.kind == "unknown":
            name = model.names[call.module] or "the model"
            raise Unreadable(f"the shapes that {name} took and gave do not show how often it applied its weights")

    def _add(self, batches: Sequence[Batch | None], leading: Sequence[int], flops: float) -> None:
        """Padding is left out where the dimensions are those of a batch's tokens."""
        ranks = self._context.topology.tensor.size
        for batch in batches:
            if batch is not None and batch.shape is not None and (each := _per_token(leading, batch.shape, ranks)):
                self._per_token[batch] += each * flops / ranks
                return
        self._known += math.prod(leading) * flops / ranks

    def _attention_terms(self) -> Iterator[tuple[Tensor | int, Sequence[float]]]:
        """The call that follows attention takes its output, and so tells whether backward came to it."""
        flops: dict[Pairs, float] = defaultdict(float)
        for found in self._attention:
            reached = int(found.requires_grad)
            for call in self._calls[found.next_call : found.next_call + 1]:
                reached = call.reached * (call.source_requires_grad or call.module is found.module)
                if isinstance(found.module, nn.MultiheadAttention) and call.module in self._model.own:
                    self._move_to_keys(found, call)
            flops[found.pairs] += found.flops * (1 + 2 * reached)
        for counts, group in self._pairs.count(flops):
            yield counts, [flops[pairs] for pairs in group]

    def _move_to_keys(self, found: _Attention, call: ModuleCall) -> None:
        """torch's own layer holds the projections of keys and values too, which were counted for the queries."""
        module, (rows, queries, keys) = found.module, found.sizes
        assert isinstance(module, nn.MultiheadAttention)
        own, weights = self._model.own[call.module], module.embed_dim * (module.kdim + module.vdim)
        part = own._replace(weights=weights, trainable=weights if own.trainable else 0)
        flops = _flops(part, call.reached, call.source_requires_grad)
        if queries != keys:
            self._add((found.batch,), (rows, queries), -flops)
            self._add((found.batch.memory,), (rows, keys), flops)

    def _expert_terms(self) -> Iterator[tuple[Tensor, Sequence[float]]]:
        """The call before a routing gives the experts' input, or is the router's. A later one takes their output."""
        groups: dict[tuple[int, float, int, int], list[_Routed]] = defaultdict(list)
        for routed in self._routed:
            near = [call.reached for call in self._calls[max(0, routed.next_call - 1) : routed.next_call + 2]]
            groups[id(routed.experts), routed.share, sum(near[:1]), max(near, default=0)].append(routed)
        device = self._context.stats.device
        for (_, share, inputs, weights), group in groups.items():
            served = torch.stack([_on(routed.served, device) for routed in group]).sum(0)
            sizes = zip(*group[0].experts, strict=True)
            yield served, [2 * share * (size * (1 + inputs) + trainable * weights) for size, trainable in sizes]


def _flops(matrices: Matrices, reached: int, needs_input_gradient: bool) -> float:
    """For one vector: forward, and for each backward pass, the gradients of the input and the weights that train."""
    backward = (matrices.weights * needs_input_gradient + matrices.trainable) * reached
    return matmul_flops(1, matrices.weights + backward)


def _per_token(leading: Sequence[int], shape: tuple[int, int], ranks: int) -> float:
    """How many of these vectors belong to each token; 0 if they are not a batch's tokens."""
    if leading == shape:
        return 1
    leading, tokens, vectors = tuple(leading), shape[0] * shape[1], math.prod(leading)
    if ranks > 1 and vectors * ranks == tokens:  # each rank has a part of the sequence, and all of the weights
        return 1
    within = any(leading[start : start + 2] == shape for start in range(len(leading) - 1))
    return vectors / tokens if tokens and (within or leading in (shape[::-1], (tokens,), (1, tokens))) else 0


def _is_plain(shard: Shard) -> bool:
    """Whether no engine keeps its gradient elsewhere."""
    return type(shard) is Shard and type(shard.parameter) is nn.Parameter and not hasattr(shard.parameter, "main_grad")


def _on(count: Tensor, device: torch.device) -> Tensor:
    return count if count.device == device else as_statistic(count, device)
