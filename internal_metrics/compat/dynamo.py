"""`torch.compile`: what Dynamo traces, its settings and its counters."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .frames import extra_compilations
from .patching import intercept

_BEFORE_2_10 = torch.torch_version.TorchVersion(torch.__version__) < "2.10"
_KEPT: list[Any] = []
_SETTINGS = {
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # hooks enter a mode inside checkpoints
    "skip_nnmodule_hook_guards": False,  # else a graph of a model without hooks serves ours too
}
_USERS_SETTINGS: dict[str, Any] = {}
_HOLDERS: list[object] = []


@contextlib.contextmanager
def never_traced(function: Callable[..., Any]) -> Iterator[None]:
    """While open, Dynamo breaks its graph at calls of this function, as if it were under `torch.compiler.disable`."""
    before = vars(function).get("_torchdynamo_disable", False)
    vars(function)["_torchdynamo_disable"] = True
    try:
        yield
    finally:
        vars(function)["_torchdynamo_disable"] = before


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that changes Python state, even inside a traced checkpoint. A setting allows it since 2.10."""
    if _BEFORE_2_10 and torch.compiler.is_dynamo_compiling():
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)
    return function(*args)


def keep_in_graphs(operator: Any) -> None:
    """Keep calls of an operator whose result is unused."""
    torch.fx.node.has_side_effect(operator)
    _KEPT.append(operator)


@contextlib.contextmanager
def operator_kept() -> Iterator[None]:
    """While open, the compilers below Dynamo neither drop nor refuse what was given to `keep_in_graphs`."""
    from torch._functorch import partitioners
    from torch.utils.checkpoint import CheckpointPolicy

    def never_recompute(partition: Callable[..., Any], joint: Any, *args: Any, **kwargs: Any) -> Any:
        for node in joint.graph.nodes:  # beside a checkpoint, this partitioner takes no other node with an effect
            if node.op == "call_function" and node.target in _KEPT:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return partition(joint, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(intercept(partitioners.default_partition, never_recompute))
        if not hasattr(torch._library.utils, "is_impure"):  # an older Inductor ignores `has_side_effect`
            from torch._inductor.ir import FallbackKernel

            stack.enter_context(
                intercept(FallbackKernel.has_side_effects, lambda ask, node: node.op_overload in _KEPT or ask(node))
            )
        yield


@contextlib.contextmanager
def compile_settings() -> Iterator[None]:
    """The Dynamo settings that hooks need, held until the last of these contexts ends."""
    from torch._dynamo import config

    holder = object()
    try:
        _HOLDERS.append(holder)
        for name, value in _SETTINGS.items():
            if hasattr(config, name):  # torch 2.9 lacks the first
                _USERS_SETTINGS.setdefault(name, getattr(config, name))
                setattr(config, name, value)
        yield
    finally:
        _HOLDERS[:] = [other for other in _HOLDERS if other is not holder]
        while _USERS_SETTINGS and not _HOLDERS:
            setattr(config, *_USERS_SETTINGS.popitem())


def recompilations() -> int:
    """How often Dynamo has compiled a function again, leaving out what it would not have without a monitor."""
    from torch._dynamo import convert_frame

    counts = list(convert_frame.FRAME_COMPILE_COUNTER.items())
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
