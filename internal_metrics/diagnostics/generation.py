"""Time `generate()` calls, and count the tokens that they return."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..compat.patching import intercept
from .models import first_tensor


@dataclass
class Generation:
    """One call of `generate()`."""

    start: float
    prompt_length: int
    seconds: float = 0.0
    new_tokens: int | None = None
    """Summed over the batch, each row up to its EOS token. None if the call raised, or returned no token tensor."""
    time_to_first_token: float | None = None


class GenerateTimer:
    """Records the outermost calls of one `generate` function."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.calls: list[Generation] = []
        self.running: Generation | None = None

    @contextmanager
    def watching(self, generate: Any) -> Iterator[None]:
        """Time the calls of `generate`: a bound method only on its own object, a plain function on any object."""
        function, owner = getattr(generate, "__func__", generate), getattr(generate, "__self__", None)
        if not inspect.isfunction(function):
            yield
            return

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self.running or (owner is not None and args[0] is not owner):
                return original(*args, **kwargs)
            model = args[0] if args and not isinstance(args[0], Tensor) else None
            call = self.running = Generation(self.clock(), _prompt_length(model, args, kwargs))
            self.calls.append(call)
            try:
                output = original(*args, **kwargs)
            finally:
                call.seconds, self.running = self.clock() - call.start, None
            call.new_tokens = _new_tokens(output, call.prompt_length, _eos_token_ids(model, kwargs))
            return output

        with intercept(function, around):
            yield


def _prompt_length(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The number of tokens at the start of the output that are the prompt."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        given = kwargs.get("decoder_input_ids")
        return 1 if given is None else given.shape[-1]
    prompt = first_tensor([*args, kwargs.get("input_ids"), kwargs.get("inputs")])
    return 0 if prompt is None else prompt.shape[-1]


def _eos_token_ids(model: Any, kwargs: dict[str, Any]) -> set[int]:
    configs = (kwargs.get("generation_config"), getattr(model, "generation_config", None))
    configured = (getattr(config, "eos_token_id", None) for config in configs)
    eos = kwargs.get("eos_token_id", next((eos for eos in configured if eos is not None), None))
    eos = eos.tolist() if isinstance(eos, Tensor) else eos
    return {eos} if isinstance(eos, int) else set(eos or ())


def _new_tokens(output: Any, prompt_length: int, eos: set[int]) -> int | None:
    tokens = getattr(output, "sequences", output)
    if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.ndim not in (1, 2):
        return None
    rows = [row[prompt_length:] for row in (tokens.tolist() if tokens.ndim == 2 else [tokens.tolist()])]
    return sum(next((index + 1 for index, token in enumerate(row) if token in eos), len(row)) for row in rows)
