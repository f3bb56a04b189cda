"""Feed a sequence in several calls, and record what each layer did."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...hooks.discovery.layers import find_layers
from ...hooks.discovery.wrappers import named_modules
from ..kv_cache import cache_in, cache_tensors
from ..models import encoder_name, first_tensor, is_within
from .inputs import zero_padding
from .runtimes import BadInput, ModelRuntime, Runtime

_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn|EncDecAttention", re.IGNORECASE)
_POSITION_EMBEDDING = re.compile(r"(wpe|pos\w*|embed_positions)$")
_WRITE_CALLS = 2
"""Cache writes are checked in this many calls: the prefill and the first decoding call."""


@dataclass
class Trace:
    """What one run recorded. `starts` holds the first position of each call, and tensors are [batch, length, ...]."""

    starts: list[int]
    real: Tensor | None
    """Which tokens are not padding, if some are. Logits and outputs are 0 at the others."""
    logits: Tensor | None = None
    outputs: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    """Layer -> the first position of a call -> its output, with the layers in the order in which they finish."""
    positions: dict[int, Tensor] = field(default_factory=dict)
    """The first position of a call -> the `position_ids` that its position embedding or its layers received."""
    wrote: dict[str, list[bool]] = field(default_factory=dict)
    """Attention layer -> whether each checked call changed the cache."""
    cache: Any = None
    exception: Exception | None = None
    start: int = 0
    """The first position of the latest call."""
    open_layers: list[str] = field(default_factory=list)
    """The layers whose forward has not returned, outermost first. After an exception, the last one raised it."""

    def unwritten(self) -> list[str]:
        """The attention layers that did not write to the cache. Cross-attention writes only once."""
        if cache_tensors(self.cache) and not any(map(any, self.wrote.values())):
            return []  # the layers return their keys, and their caller stores them
        return [
            name for name, wrote in self.wrote.items() if not all(wrote[:1] if _CROSS_ATTENTION.search(name) else wrote)
        ]


class TraceRecorder:
    """Runs sequences through a runtime. With no model there are no layers, and it records only logits."""

    def __init__(self, model: nn.Module | None, real: Tensor | None) -> None:
        self.real = real
        self.modules = dict(named_modules(model)) if model is not None else {}
        self.attentions: dict[str, nn.Module] = {}
        self.layers: dict[str, nn.Module] = {}
        self.position_embeddings: list[nn.Module] = []
        if model is not None:
            found, encoder = find_layers(model), encoder_name(model)
            self.attentions = {n: m for n, m in found.attentions.items() if not is_within(n, encoder)}
            self.layers = {n: m for n, m in {**found.repeated, **self.attentions}.items() if not is_within(n, encoder)}
            self.position_embeddings = [
                module
                for name, module in found.embeddings.items()
                if type(module) is nn.Embedding and _POSITION_EMBEDDING.fullmatch(name.rpartition(".")[2])
            ]

    def full(self, forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Trace:
        """One forward pass without a cache. Exceptions propagate."""
        trace = Trace([0], self.real)
        with self._recording(trace, check_writes=False):
            trace.logits = forward(tokens)
        return trace

    def run(
        self, runtime: Runtime, tokens: Tensor, starts: list[int], *, reuse: bool = False, check_writes: bool = False
    ) -> Trace:
        """Feed `tokens` in chunks that begin at `starts`. An exception ends the run, and is stored in the trace."""
        trace, logits = Trace([start for start in starts if start < tokens.shape[1]], self.real), []
        try:
            runtime.begin(reuse)
            with self._recording(trace, check_writes):
                for start, end in pairwise([*trace.starts, tokens.shape[1]]):
                    trace.start = start
                    logits.append(runtime.feed(tokens[:, start:end], start))
                    if isinstance(runtime, ModelRuntime) and runtime.cache is None:
                        runtime.cache = trace.cache  # the model created a cache but did not return it
            trace.logits = torch.cat(logits, dim=1)
        except BadInput:
            raise
        except Exception as error:
            trace.exception = error
        if runtime.cache is not None:
            trace.cache = runtime.cache
        return trace

    @contextmanager
    def rounding_noise(self, size: float, seed: int) -> Iterator[None]:
        """Simulate a different rounding: add noise to the output of each layer with weights, and to ties in `topk`."""
        generator = torch.Generator().manual_seed(seed)

        def add_noise(module: nn.Module, args: Any, output: Any) -> Tensor | None:
            if not isinstance(output, Tensor) or not output.is_floating_point():
                return None
            noise = torch.randn(output.shape, generator=generator).to(output.device)
            return (output * (1 + size * noise)).to(output.dtype)

        with ExitStack() as stack:
            stack.enter_context(_BreakTies(size, generator))
            for module in self.modules.values():
                has_weights = any(True for _ in (*module.parameters(recurse=False), *module.buffers(recurse=False)))
                if has_weights and not isinstance(module, nn.Embedding):
                    stack.enter_context(module.register_forward_hook(add_noise))
            yield

    @contextmanager
    def _recording(self, trace: Trace, check_writes: bool) -> Iterator[None]:
        def record_positions(module: nn.Module, args: tuple[Any, ...]) -> None:
            if args and args[0].ndim:
                trace.positions.setdefault(trace.start, args[0].cpu())

        with ExitStack() as stack:
            for embedding in self.position_embeddings:
                stack.enter_context(embedding.register_forward_pre_hook(record_positions))
            for name in self.layers:
                self._hook(name, trace, check_writes and name in self.attentions, stack)
            yield

    def _hook(self, name: str, trace: Trace, check_writes: bool, stack: ExitStack) -> None:
        before: list[Any] = []

        def pre_hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            trace.open_layers.append(name)
            given = [cache_in(kwargs), *(value for value in args if hasattr(value, "get_seq_length")), trace.cache]
            trace.cache = next((cache for cache in given if cache is not None), None)
            if isinstance(kwargs.get("position_ids"), Tensor):
                trace.positions.setdefault(trace.start, kwargs["position_ids"].cpu())
            if check_writes and trace.start in trace.starts[:_WRITE_CALLS]:
                before.append(_checksum(trace.cache))

        def post_hook(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            trace.open_layers.pop()
            if (tensor := first_tensor(output)) is not None:
                tensor = zero_padding(tensor.to("cpu", copy=True), trace.start, self.real)
                trace.outputs.setdefault(name, {}).setdefault(trace.start, tensor)
            if before and not getattr(module, "is_kv_shared_layer", False):
                trace.wrote.setdefault(name, []).append(before.pop() != _checksum(trace.cache))

        stack.enter_context(self.layers[name].register_forward_pre_hook(pre_hook, with_kwargs=True, prepend=True))
        stack.enter_context(self.layers[name].register_forward_hook(post_hook))


class _BreakTies(TorchFunctionMode):
    """Breaks ties at 0 in `topk` at random.

    Sparse attention's indexers score many keys 0, and which of those `topk` picks depends on the sequence length.
    """

    def __init__(self, size: float, generator: torch.Generator) -> None:
        super().__init__()
        self.size, self.generator = size, generator

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk) and args and args[0].is_floating_point():
            scores = args[0]
            noise = torch.randn(scores.shape, generator=self.generator).to(scores)
            args = (scores + noise * (scores == 0) * self.size * 1e-2, *args[1:])
        return func(*args, **(kwargs or {}))


def _checksum(cache: Any) -> list[tuple[torch.Size, float]]:
    return [(tensor.shape, float(tensor.double().nan_to_num().sum())) for tensor in cache_tensors(cache)]


def token_errors(got: Tensor, expected: Tensor, *, center: bool = False) -> Tensor:
    """Each token's relative error, as the maximum over the batch: [length]. NaN counts as infinite.

    `center` first subtracts each token's mean, since a softmax ignores it.
    """
    got, expected = (tensor.float().flatten(2) for tensor in (got, expected))
    masked = (got == expected) & expected.isinf()
    got, expected = got.masked_fill(masked, 0), expected.masked_fill(masked, 0)
    if center:
        got, expected = got - got.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True)
    size = expected.norm(dim=-1).clamp_min(torch.finfo(torch.float32).tiny)
    return ((got - expected).norm(dim=-1) / size).nan_to_num(nan=torch.inf, posinf=torch.inf).amax(0)


def layer_errors(trace: Trace, reference: Trace, position: int) -> dict[str, float]:
    """The relative error of each layer's output at one token."""
    start = max(start for start in trace.starts if start <= position)
    errors = {}
    for name, calls in trace.outputs.items():
        got, expected = calls.get(start), reference.outputs.get(name, {}).get(0)
        if got is None or expected is None or got.ndim < 3:
            continue
        got, expected = got[:, position - start : position - start + 1], expected[:, position : position + 1]
        if got.shape == expected.shape and got.numel():
            errors[name] = float(token_errors(got, expected))
    return errors
