"""Check that decoding with a cache gives what a full forward pass gives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...hooks.discovery.wrappers import unwrap
from ..kv_cache import cached_length, can_reset
from ..models import encoder_name, evaluating, is_within, require_module
from . import causes
from .inputs import prompt_length, real_tokens, token_ids
from .result import EXCEPTION, MASK, NOT_READ, NOT_WRITTEN, POSITIONS, STALE, UNKNOWN, CacheReport, CacheRun
from .runtimes import ModelRuntime, Runtime, Step, StepRuntime, cache_factory, copy_factory
from .traces import Trace, TraceRecorder, layer_errors, token_errors

TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.02, torch.bfloat16: 0.15}
"""The default relative error allowed in a token's logits, by dtype."""


def check_cache(
    model: nn.Module | Step | None = None,
    input_ids: Any = None,
    *,
    attention_mask: Any = None,
    cache: Any = None,
    step: Step | None = None,
    reset: Callable[[], Any] | None = None,
    chunk: int = 5,
    tolerance: float | None = None,
) -> CacheReport:
    """Check that decoding with a KV cache gives the same logits as one full forward pass.

    The tokens are fed in several ways: as one prefill, token by token, `chunk` at a time, and after a cache reset.
    The model runs eagerly, in eval mode and without gradients, and its training mode is restored afterwards.

    Args:
        model: A causal or encoder-decoder language model. A `step` function may be passed here instead.
        input_ids: Token ids, [batch, length] or [length], as a tensor or a list. At least 4 tokens are
            needed, and 16 or more are recommended. An encoder-decoder gets them on both sides.
        attention_mask: 1 for each real token of `input_ids` and 0 for padding, on either side. Each row's positions
            then count its real tokens, as in `generate()`, and only those are compared. An encoder-decoder gets it for
            its encoder. A `step` function gets those positions, and must apply the mask itself.
        cache: The cache to test, or a function that returns a new one. A cache object needs a `reset()` method. It is
            copied, never modified. By default the model creates its own.
        step: Your own decoding function, `step(tokens, positions) -> logits`, from [batch, n] to
            [batch, n, vocabulary]. The reference is `model` if given, and otherwise one call of `step` on all tokens.
        reset: Empties the cache that `step` uses. Without it, position 0 must start a new sequence.
        chunk: The number of tokens per call in the multi-token run, at least 2.
        tolerance: The relative error allowed in a token's logits. The default depends on the dtype, and is widened for
            models that amplify rounding. An explicit value is never widened.

    Returns:
        A `CacheReport` with the first wrong token, its layer and the likely cause. An exception from a cached call is
        reported there, not raised.

    Raises:
        TypeError: `model`, `input_ids`, `attention_mask` or `cache` has the wrong type.
        ValueError: The arguments conflict or are out of range, or the model cannot decode with a cache.

    Example:
        >>> report = check_cache(model, tokenizer(text, return_tensors="pt").input_ids)
        >>> if not report.ok:
        ...     print(report.cause, report.layer, report.position)
    """
    if step is None and callable(model) and not isinstance(model, nn.Module):
        model, step = None, model
    if model is not None or step is None:
        require_module(model, "check_cache()")
    module = model if isinstance(model, nn.Module) else None
    if step is None and reset is not None:
        raise ValueError("`reset` goes with `step`. To test a cache object, pass it as `cache`.")
    if step is not None and cache is not None:
        raise ValueError("`step` keeps its own cache. Leave out `cache`, and pass `reset` to empty it.")
    if chunk < 2 or (tolerance is not None and not tolerance > 0):
        raise ValueError(f"`chunk` must be at least 2 and `tolerance` positive; got {chunk} and {tolerance}.")
    tokens = token_ids(input_ids, module)
    real = real_tokens(attention_mask, tokens)
    with evaluating(*([] if module is None else [module])):
        return _Check(module, tokens, real, cache, step, reset, tolerance).report(chunk)


class _Check:
    """One call of `check_cache`: the reference forward pass, and the cached runs that are compared with it."""

    def __init__(
        self,
        model: nn.Module | None,
        tokens: Tensor,
        real: Tensor | None,
        cache: Any,
        step: Step | None,
        reset: Any,
        tolerance: float | None,
    ) -> None:
        self.real = None if model is not None and encoder_name(model) is not None else real  # of the decoded tokens
        self.tokens, self.length, self.recorder = tokens, tokens.shape[1], TraceRecorder(model, self.real)
        self.user_cache = None if callable(cache) else cache
        self.notes: list[str] = []
        self.reported_unwritten: list[str] = []
        pad_id = getattr(getattr(None if model is None else unwrap(model), "config", None), "pad_token_id", None)
        if real is None and isinstance(pad_id, int) and (tokens[:, :2] == pad_id).all(1).any():
            self.notes.append("A row starts with padding, which was taken for text. Pass `attention_mask` to check it.")
        new_cache = cache_factory(cache, self.length)
        self.model_runtime = None if model is None else ModelRuntime(model, tokens, real, new_cache)
        self.runtime: Runtime = (
            StepRuntime(step, reset, self.real) if step is not None else self._require_cache_argument(model)
        )
        self.reference = self.recorder.full(self._full, tokens)
        assert self.reference.logits is not None
        self.expected = self.reference.logits
        if self.expected.isnan().any():
            raise ValueError("The full forward pass gives NaN, without any cache. Fix that first, or use float32.")
        self.dtype = _lowest_precision(model, self.expected, tokens.device)
        self.base_tolerance = self.tolerance = tolerance or TOLERANCES[self.dtype]
        self.first_layer_limit = max(0.25, 2 * self.base_tolerance)
        self.may_widen = tolerance is None and model is not None

    def report(self, chunk: int) -> CacheReport:
        prompt = prompt_length(self.length, self.real)
        token_starts, chunk_starts = [0, *range(prompt, self.length)], [0, *range(prompt, self.length, chunk)]
        runs = {}
        self.prefill = self._run([0])
        if self.runtime is self.model_runtime:
            self._require_causal(self.model_runtime)
        write_trace = self.recorder.run(self.runtime, self.tokens[:, : prompt + 1], token_starts, check_writes=True)
        self.logits_only = self.runtime is not self.model_runtime and write_trace.cache is None
        self.layers_without_writes = [] if self.logits_only else write_trace.unwritten()
        runs["prefill"] = self._evaluate(self.prefill)
        runs["token by token"] = self._evaluate(self._run(token_starts))
        runs[f"{chunk} tokens a call"] = self._evaluate(self._run(chunk_starts))
        self.recorder.run(self.runtime, causes.different_tokens(self.tokens), chunk_starts[:2])
        user_cache_resets = self.model_runtime and self.model_runtime.new_cache and hasattr(self.runtime.cache, "reset")
        if self.runtime is not self.model_runtime or user_cache_resets or can_reset(self.runtime.cache):
            runs["after a reset"] = self._evaluate(self._run(token_starts, reuse=True), fresh=runs["token by token"])
        else:
            self.notes.append("The cache has no reset() that empties it, so its reuse was not checked.")
        if self.model_runtime and (cached_tokens := cached_length(self.user_cache)):
            runs["cache as given"] = self._continue_user_cache(self.model_runtime, cached_tokens)
        return CacheReport(runs, self.tolerance, self.reported_unwritten, self.notes)

    def _require_cache_argument(self, model: Any) -> ModelRuntime:
        unwrapped = unwrap(model)
        if self.model_runtime is None or self.model_runtime.cache_name is None:
            raise ValueError(
                f"{type(unwrapped).__name__}.forward takes no cache. If it keeps one some other way, pass "
                "`step`: a function (tokens, positions) -> logits."
            )
        return self.model_runtime

    def _require_causal(self, runtime: ModelRuntime) -> None:
        unwrapped = unwrap(runtime.model)
        may_be_bidirectional = (
            self.prefill.cache is None or getattr(getattr(unwrapped, "config", None), "causal", True) is False
        )
        if may_be_bidirectional and causes.sees_future_tokens(self._full, self.tokens, 0, TOLERANCES[torch.float32]):
            raise ValueError(
                f"This {type(unwrapped).__name__} attends in both directions, so it cannot use a cache. "
                "Pass a decoder: a model with is_decoder=True or causal=True in its config."
            )

    def _full(self, tokens: Tensor) -> Tensor:
        if self.model_runtime:
            return self.model_runtime.full(tokens)
        self.runtime.begin(False)
        return self.runtime.feed(tokens, 0)

    def _run(self, starts: list[int], reuse: bool = False) -> Trace:
        return self.recorder.run(self.runtime, self.tokens, starts, reuse=reuse)

    def _continue_user_cache(self, runtime: ModelRuntime, cached_tokens: int) -> CacheRun:
        """Like `generate()`, assume that the user's cache holds the first tokens, and feed only the rest."""
        runtime.new_cache = copy_factory(self.user_cache, reset=False)
        trace = self._run([cached_tokens if cached_tokens < self.length else 0])
        evidence = f"The cache came with {cached_tokens} tokens in it, which are not the start of input_ids."
        run = self._evaluate(trace, fresh=CacheRun(True, 0.0), stale=evidence)
        # A cache that is written by position gives the right logits here, but generate() would skip the whole input.
        return CacheRun(False, run.error, 0, None, STALE, evidence) if run.ok and cached_tokens >= self.length else run

    def _evaluate(self, trace: Trace, fresh: CacheRun | None = None, stale: str | None = None) -> CacheRun:
        """Compare a run with the reference, and find the cause if they differ.

        For a run on a reused cache, `fresh` is the result of the same run on a new cache, and `stale` is the evidence
        to report if only the reused cache fails.
        """
        error, exception, misrotated = None, None, None
        if trace.logits is None:
            position, layer = trace.start, next(reversed(trace.open_layers), None)
            exception = f"{type(trace.exception).__name__}: {trace.exception}"
        else:
            errors = token_errors(trace.logits, self.expected[:, trace.starts[0] :], center=True)
            error = float(errors.max())
            if error > self.tolerance and self.may_widen:
                self._widen_tolerance()
            misrotated = causes.misrotated_key(trace, self.prefill, self.length, self.base_tolerance)
            wrong = [trace.starts[0] + int(index) for index in (errors > self.tolerance).nonzero()]
            wrong += [misrotated[0]] if misrotated else []
            if self.tolerance > self.base_tolerance:
                wrong += [p for p, first in self._first_layer_errors(trace).items() if first > self.first_layer_limit]
            shifted = causes.shifted_position(trace, self.prefill)
            wrong += [shifted[0]] if shifted else []
            for start in trace.starts[1:2] if self.layers_without_writes else ():  # rounding may hide it in the logits
                outputs = layer_errors(trace, self.reference, start)
                wrong += [start for name in self.layers_without_writes if outputs.get(name, 0.0) > self.base_tolerance]
            if not wrong:
                return CacheRun(True, error)
            position = min(wrong)
            layer = self._wrong_layer(trace, position, misrotated[1] if misrotated else None)
        if fresh is None:
            cause, evidence, layer = self._cause(trace, position, layer, misrotated is not None)
        elif fresh.ok:
            cause, evidence = STALE, stale or "The same calls are right on a new cache, and wrong on a used one."
        else:
            cause, evidence = fresh.cause or UNKNOWN, fresh.evidence or ""
        return CacheRun(False, error, position, layer, cause, evidence, exception)

    def _widen_tolerance(self) -> None:
        """Measure how much the model amplifies rounding, as quantized activations and top-k do, and allow for it."""
        self.may_widen, worst = False, 0.0
        size = torch.finfo(self.dtype).eps * (16 if self.dtype is torch.float32 else 0.5)
        for seed in range(3):
            with self.recorder.rounding_noise(size, seed):
                probe = self.recorder.full(self._full, self.tokens)
            assert probe.logits is not None
            worst = max(worst, float(token_errors(probe.logits, self.expected, center=True).max()))
            self.first_layer_limit = max(self.first_layer_limit, 2 * max(self._first_layer_errors(probe).values()))
        if self.tolerance < 2 * worst < torch.inf:
            self.tolerance = 2 * worst
            self.notes.append(
                f"Rounding and ties alone move this model's logits by {worst:.2g}, so the tolerance is twice that. "
                "For a stricter check, use float32 and disable activation quantization."
            )

    def _first_layer_errors(self, trace: Trace) -> dict[int, float]:
        """The first layer's error at each position. It stays small even when later layers amplify rounding."""
        positions = range(trace.starts[0], self.length)
        return {p: next(iter(layer_errors(trace, self.reference, p).values()), 0.0) for p in positions}

    def _wrong_layer(self, trace: Trace, position: int, cache_index: int | None) -> str | None:
        owners = (
            n for n, module in self.recorder.attentions.items() if getattr(module, "layer_idx", -1) == cache_index
        )
        errors = layer_errors(trace, self.reference, position)
        limit = min(self.base_tolerance, max(errors.values(), default=0.0) / 2)
        return next(owners, None) or next((name for name, error in errors.items() if error > limit), None)

    def _cause(self, trace: Trace, position: int, layer: str | None, misrotated: bool) -> tuple[str, str, str | None]:
        def cached(tokens: Tensor) -> Tensor | None:
            return self.recorder.run(self.runtime, tokens, trace.starts).logits

        if self.runtime is not self.model_runtime and self._leaks_state():
            return STALE, "The same calls give different logits after another sequence.", layer
        if not trace.exception and causes.sees_future_tokens(self._full, self.tokens, position, self.tolerance):
            cause = MASK if layer is None or layer in self.recorder.attentions else UNKNOWN
            return cause, f"Token {position} depends on later tokens even in the full forward pass.", layer
        unwritten = self.layers_without_writes
        layer_is_uncertain = trace.exception or layer is None or self.tolerance > self.base_tolerance
        if unwritten and (layer_is_uncertain or any(is_within(name, layer) for name in unwritten)):
            self.reported_unwritten = unwritten
            return NOT_WRITTEN, f"{unwritten[0]} did not write to the cache.", unwritten[0]
        if trace.exception:
            return EXCEPTION, "", layer
        if shifted := causes.shifted_position(trace, self.reference):
            return POSITIONS, shifted[1], layer
        if self.real is not None and causes.sees_padding(cached, self._full, self.tokens, self.real, position):
            return MASK, f"Token {position} sees the padding of its row.", layer
        if misrotated:
            return POSITIONS, "Its cached key differs from that of a single prefill, while its value agrees.", layer
        cause, evidence = causes.cause_from_perturbation(
            cached, self._full, self.tokens, trace.starts, position, self.logits_only
        )
        if cause == UNKNOWN and causes.cached_kv_matches(
            trace, self.prefill, self._cache_index(layer), self.base_tolerance
        ):
            return MASK, "The layer cached the right keys and values, and yet attended differently.", layer
        recurrent = layer is not None and not any(is_within(name, layer) for name in self.recorder.attentions)
        if cause == UNKNOWN and recurrent and any(0 < start <= position for start in trace.starts):
            return NOT_READ, "The layer has no attention, and does not continue from its cached state.", layer
        return cause, evidence, layer

    def _cache_index(self, layer: str | None) -> int | None:
        return getattr(self.recorder.attentions.get(layer or ""), "layer_idx", None)

    def _leaks_state(self) -> bool:
        """Whether a step function's logits depend on the sequence before the last reset."""
        results = []
        for history in (self.tokens, causes.different_tokens(self.tokens)):
            self.recorder.run(self.runtime, history, [0])
            results.append(self._run([0]).logits)
        if results[0] is None or results[1] is None:
            # An exception shows leaked state if the same call worked the first time.
            return self.model_runtime is None or self.prefill.logits is not None
        # Without a model, the reference was the step function's own first call.
        others = [results[1]] if self.model_runtime else [self.expected, results[1]]
        return any(token_errors(results[0], other, center=True).max() > self.base_tolerance for other in others)


def _lowest_precision(model: nn.Module | None, logits: Tensor, device: torch.device) -> torch.dtype:
    dtypes = {logits.dtype, *(parameter.dtype for parameter in (model.parameters() if model is not None else ()))}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32:
        dtypes.add(torch.float16)  # TF32 has float16's mantissa
    if model is None:  # a runtime may compute in half precision and return float32
        dtypes.update(
            half for half in (torch.float16, torch.bfloat16) if torch.equal(logits.to(half).to(logits), logits)
        )
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), torch.float32)
