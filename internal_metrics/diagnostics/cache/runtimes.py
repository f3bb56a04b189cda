"""The two things that `check_cache` can drive: a model with a cache argument, and a user's step function."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...hooks.discovery.wrappers import unwrap
from ..kv_cache import CACHE_NAMES, cache_in, cache_tensors
from ..models import encoder_name, first_tensor, forward_arguments
from .inputs import positions_of, zero_padding

Step = Callable[[Tensor, Tensor], Any]


class BadInput(ValueError):
    """The step function or the cache is unusable. This is raised to the caller; other exceptions go in the report."""


class Runtime(Protocol):
    """Something that decodes with a cache."""

    cache: Any

    def begin(self, reuse: bool) -> None:
        """Start a sequence. With `reuse`, reset the previous cache; otherwise make a new one if possible."""

    def feed(self, tokens: Tensor, start: int) -> Tensor:
        """The logits of [batch, n] tokens whose first position is `start`."""


class ModelRuntime:
    """Calls a model as `generate()` does."""

    def __init__(
        self, model: nn.Module, input_ids: Tensor, real: Tensor | None, new_cache: Callable[[], Any] | None
    ) -> None:
        self.model, self.new_cache = model, new_cache
        self.cache: Any = None
        self.parameters = forward_arguments(model)
        self.cache_name = next((name for name in CACHE_NAMES if name in self.parameters), None)
        unwrapped: Any = unwrap(model)
        if hasattr(unwrapped, "can_generate") and not unwrapped.can_generate():
            raise ValueError(
                f"{type(unwrapped).__name__} cannot generate. Load the model with its language-modeling head."
            )
        self._is_transformers_model = hasattr(unwrapped, "can_generate")
        self._mask = None if real is None else real.to(input_ids)
        if real is not None and "attention_mask" not in self.parameters:
            raise ValueError(f"{type(unwrapped).__name__}.forward takes no attention_mask. Pass rows without padding.")
        self._encoded, self._real = None, real
        if encoder_name(model) is not None:
            self._encoded, self._real = unwrapped.get_encoder()(input_ids=input_ids, attention_mask=self._mask), None

    def full(self, tokens: Tensor) -> Tensor:
        """The logits of one forward pass without a cache."""
        output = self.model(**self._arguments(tokens, 0, use_cache=False))
        return zero_padding(_logits(output, tokens, type(self.model).__name__), 0, self._real)

    def begin(self, reuse: bool) -> None:
        if reuse:
            self.cache.reset()
        else:
            self.cache = self.new_cache() if self.new_cache else None

    def feed(self, tokens: Tensor, start: int) -> Tensor:
        arguments = self._arguments(tokens, start, use_cache=True)
        output = self.model(**arguments, **{str(self.cache_name): self.cache})
        returned = output[1] if isinstance(output, tuple) and len(output) > 1 else cache_in(output)
        self.cache = self.cache if returned is None else returned
        try:
            return zero_padding(_logits(output, tokens, type(self.model).__name__), start, self._real)
        except BadInput as error:  # the shape was right without a cache, so report this as a cache bug
            raise RuntimeError(error) from None

    def _arguments(self, tokens: Tensor, start: int, use_cache: bool) -> dict[str, Any]:
        optional: dict[str, Any] = {"use_cache": use_cache}
        if use_cache:
            optional["cache_position"] = positions_of(tokens, start, None)[0]
        if self._mask is not None:
            optional["attention_mask"] = self._mask if self._real is None else self._mask[:, : start + tokens.shape[1]]
        if self._encoded is None:
            optional["position_ids"] = positions_of(tokens, start, self._real)
            arguments = {"input_ids" if "input_ids" in self.parameters else next(iter(self.parameters)): tokens}
        else:
            arguments = {"encoder_outputs": self._encoded, "decoder_input_ids": tokens}
        always = ("use_cache",) if self._is_transformers_model else ()
        return {**arguments, **{key: value for key, value in optional.items() if key in (*self.parameters, *always)}}


class StepRuntime:
    """Calls a user's `step(tokens, positions)`. Without `reset`, position 0 must start a new sequence."""

    cache = None

    def __init__(self, step: Step, reset: Callable[[], Any] | None, real: Tensor | None) -> None:
        self.step, self.reset, self.real = step, reset, real

    def begin(self, reuse: bool) -> None:
        if self.reset:
            self.reset()

    def feed(self, tokens: Tensor, start: int) -> Tensor:
        output = self.step(tokens.clone(), positions_of(tokens, start, self.real))
        return zero_padding(_logits(output, tokens, "step(tokens, positions)"), start, self.real)


def cache_factory(cache: Any, length: int) -> Callable[[], Any] | None:
    """Turn the `cache` argument of `check_cache` into a function that makes an empty cache for `length` tokens."""
    if cache is None or callable(cache):
        return cache
    if not hasattr(cache, "reset"):
        raise TypeError(f"`cache` needs a reset() method, and {type(cache).__name__} has none. Pass a function.")
    for layer in getattr(cache, "layers", ()):
        if getattr(layer, "max_cache_len", length) < length and not layer.is_sliding:
            raise ValueError(f"The cache holds {layer.max_cache_len} tokens, and input_ids has {length}. Pass fewer.")
    return copy_factory(cache, reset=bool(cache_tensors(cache)))


def copy_factory(cache: Any, reset: bool) -> Callable[[], Any]:
    """A function that returns deep copies of the user's cache, so that the original is never modified."""

    def new_cache() -> Any:
        try:
            duplicate = copy.deepcopy(cache)
        except (RuntimeError, TypeError) as error:
            raise BadInput(f"The cache cannot be copied ({error}). Pass a function that makes a new one.") from error
        if reset:
            duplicate.reset()
        return duplicate

    return new_cache


def _logits(output: Any, tokens: Tensor, source: str) -> Tensor:
    logits = first_tensor(getattr(output, "logits", output))
    if logits is None and hasattr(output, "__array__"):
        logits = torch.as_tensor(output)
    if logits is None or logits.ndim != 3 or logits.shape[:2] != tokens.shape or not logits.is_floating_point():
        got = type(output).__name__ if logits is None else f"{logits.dtype} {list(logits.shape)}"
        raise BadInput(
            f"{source} must return the logits of every token, [batch, tokens, vocabulary]. "
            f"For tokens {list(tokens.shape)} it returned {got}."
        )
    return logits.detach().to("cpu", copy=True)  # a runtime may reuse its buffer
