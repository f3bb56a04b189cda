"""`torch.compile`: what Dynamo traces, its settings and its counters."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .frames import BEFORE_2_10, has_compiled
from .patching import intercept
from .private import lookup
from .recompilations import extra_compilations


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that changes Python state, even inside a traced checkpoint. A setting allows it since 2.10."""
    if BEFORE_2_10 and torch.compiler.is_dynamo_compiling():
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)
    return function(*args)


def recompilations() -> int:
    """How often Dynamo has compiled a function again, leaving out what it would not have without a monitor."""
    if not has_compiled():
        return 0
    counts = list(lookup("torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER").items())
    return sum(max(0, count - 1 - extra_compilations(frame)) for frame, count in counts)


@contextlib.contextmanager
def on_compilation(callback: Callable[[str, str, list[str], float, str | None], None]) -> Iterator[None]:
    """Call `callback(function, location, failed guards, seconds, failure)` after each compilation."""
    from torch._dynamo import guards, utils

    failed: list[str] = []

    def keep_guards(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        failed[:] = [re.sub(r"^[\d/_!]+: ", "", reason).split("\nUser stack trace")[0] for reason in reasons]
        return reasons

    def report(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        metrics = utils.get_compilation_metrics()[-1]
        seconds = ((metrics.end_time_us or 0) - (metrics.start_time_us or 0)) / 1e6
        function = metrics.co_name or ("(backward)" if metrics.is_forward is False else "(kernels)")
        location = f"{metrics.co_filename}:{metrics.co_firstlineno}" if metrics.co_filename else ""
        callback(function, location, failed.copy() if metrics.recompile_reason else [], seconds, metrics.fail_reason)

    # Dynamo's own callbacks carry neither function nor guard, and torch.compiler.reset() drops them.
    with (
        intercept(guards.get_and_maybe_log_recompilation_reasons, keep_guards),
        intercept(utils.record_compilation_metrics, report),
    ):
        yield


def flex_modifiers(score_mod: Callable[..., Tensor], mask_mod: Callable[..., Tensor], scores: Tensor) -> Tensor:
    """Apply FlexAttention's two functions to [batch, heads, queries, keys] scores. Only runs under Dynamo."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    indices = [torch.arange(size, device=scores.device) for size in scores.shape]
    with TransformGetItemToIndex():
        scores = _vmap_for_bhqkv(score_mod, prefix=(0,))(scores, *indices)
        visible = _vmap_for_bhqkv(mask_mod, prefix=())(*indices)
    return scores.masked_fill(~visible, -torch.inf)
