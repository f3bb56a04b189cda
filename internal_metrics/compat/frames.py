"""Stand between Dynamo and each frame that it compiles, so that hooks cost the user neither a run nor a recompilation.

If a frame fails to compile with hooks in it, it is compiled again without them. `recompilations.py` keeps the counts.

None of this touches Dynamo, or imports it, until the process has called `torch.compile`.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..guard import Guard, contain
from ..memory import without_collections
from . import recompilations
from .dispatch import is_exporting
from .patches import Patch
from .patching import Function, Patches, lock
from .private import Needs, Unsupported, lookup, why_off

BEFORE_2_10 = torch.torch_version.TorchVersion(torch.__version__) < "2.10"
_SETTINGS = {
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # hooks enter a mode inside checkpoints
    "skip_nnmodule_hook_guards": False,  # else a graph of a model without hooks serves ours too
}
_USED = (
    "torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER",
    "torch._dynamo.convert_frame:input_codes.seen",
    "torch._dynamo.eval_frame:_stance.stance",
    "torch._dynamo.eval_frame:_debug_get_cache_entry_list",
    "torch._dynamo.eval_frame:reset_code",
    "torch._dynamo.cache_size:_has_same_id_matched_objs",
    "torch._dynamo.exc:Unsupported",
)


class Client(recompilations.Stepping, Protocol):
    """A set of hooks that may be traced."""

    adjusts_settings: bool

    def say(self, message: str, topic: object = None) -> None:
        """Tell the user."""

    def wake(self) -> None:
        """Something compiles, so all hooks must be on the modules from now on."""

    def is_on_this_thread(self) -> bool:
        """Whether this is the thread that takes their steps."""

    def left_out(self, roles: set[str], error: Exception) -> None:
        """Because of this error, a graph has been compiled without the hooks in these roles."""


class _Attempt(threading.local):
    def __init__(self) -> None:
        self.allowed: tuple[bool, ...] = (False, True)  # the values of `watches` for which hooks are traced
        self.roles: dict[str, bool] = {}  # those that were met, each with its `watches`
        self.met_hooks = False  # also those with nothing to do


class _CurrentSideEffects:
    """Dynamo replaces its table of side effects at FlexAttention or an autograd function, while each object's
    `__dict__` holds on to the old one. What a hook stored from then on would be lost, so this finds the current table.
    """

    def __get__(self, proxy: Any, owner: Any = None) -> Any:
        if proxy is None:
            return self
        held = vars(proxy)["side_effects"]
        return getattr(held.output_graph_weakref(), "side_effects", held)

    def __set__(self, proxy: Any, table: Any) -> None:
        vars(proxy)["side_effects"] = table


class _Dynamo:
    """What all monitors of the process share."""

    def __init__(self) -> None:
        self.clients: tuple[Client, ...] = ()
        self.patches, self.tripwire = Patches(self.say), Patches(self.say)
        self.is_prepared = False
        self.refusal: Exception | None = None  # why no hook may be traced

    def say(self, message: str, topic: object = None) -> None:
        for client in self.clients:
            client.say(message, topic)


_ATTEMPT, _DYNAMO = _Attempt(), _Dynamo()
_CONSTANT: list[Callable[..., Any]] = []
_KEPT: list[Any] = []
_under_stance = functools.partial(recompilations.under_stance, lambda: _DYNAMO.clients)


def constant_in_graphs(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which imports Dynamo, and so is called only once something compiles."""
    vars(function)["_dynamo_marked_constant"] = True
    _CONSTANT.append(function)
    return function


def keep_in_graphs(operator: Any) -> None:
    """Keep calls of an operator whose result is unused."""
    torch.fx.node.has_side_effect(operator)
    _KEPT.append(operator)


@constant_in_graphs
def hooks_belong_in_graph(role: str) -> bool:
    """Not in one that is exported, nor where this torch lacks something that traced hooks need.

    Nor in another thread's evaluation: a step that began or ended meanwhile would fail the new graph's guards.
    """
    if not (torch.is_grad_enabled() or any(client.is_on_this_thread() for client in _DYNAMO.clients)):
        return False
    for client in _DYNAMO.clients if _DYNAMO.refusal else ():
        client.left_out({role}, _DYNAMO.refusal)  # type: ignore[arg-type]
    return _DYNAMO.refusal is None and not is_exporting()


@constant_in_graphs
def may_trace(role: str, watches: bool, sampled: bool) -> bool:
    """Dynamo calls this as it comes to a hook. The answer becomes part of the graph, without a guard."""
    _ATTEMPT.met_hooks = True
    if watches and not sampled:
        return False
    _ATTEMPT.roles[role] = watches
    return watches in _ATTEMPT.allowed


@constant_in_graphs
def abandon_trace() -> None:
    """A hook has raised while it was traced. Its handling must not become part of the graph."""
    raise RuntimeError("a hook of internal-metrics raised while it was traced")


def has_compiled() -> bool:
    """Whether the process has called `torch.compile`. Importing Dynamo proves nothing: torch's optimizers do."""
    if "torch._dynamo.eval_frame" not in sys.modules:
        return False
    try:
        return lookup("torch._dynamo.eval_frame:TorchPatcher.patch.cache_info")().currsize > 0
    except Unsupported:
        return True


def attach(client: Client) -> None:
    """A client has put hooks on a model."""
    with lock:
        _DYNAMO.clients += (client,)
        if _DYNAMO.is_prepared:
            _drop_all_graphs()
        elif not has_compiled() and not _DYNAMO.tripwire:
            _DYNAMO.tripwire.intercept(Patch.COMPILE, _prepare_and_compile)
    prepare_if_compiling()


def prepare_if_compiling() -> None:
    """Patch Dynamo, if something compiles. Each step begins with this, since `torch.compile` is not the only way."""
    if _DYNAMO.is_prepared or not _DYNAMO.clients or not has_compiled():
        return
    with Guard(_refuse):
        for client in _DYNAMO.clients:
            client.wake()
        _prepare()
    _DYNAMO.tripwire.close()


def detach(client: Client) -> None:
    """A client has taken its hooks off. After the last, Dynamo is as it was."""
    with lock:
        _DYNAMO.clients = tuple(other for other in _DYNAMO.clients if other is not client)
        if _DYNAMO.clients:
            return
        _DYNAMO.tripwire.close()
        if _DYNAMO.is_prepared:
            _DYNAMO.is_prepared, _DYNAMO.refusal = False, None
            _DYNAMO.patches.close()
        if recompilations.has_graphs_with_hooks() and torch._dynamo.eval_frame._stance.stance == "fail_on_recompile":
            _DYNAMO.patches.intercept(Patch.STANCE, _under_stance)  # the dropped graphs must be made again
        recompilations.drop_graphs_with_hooks()


def _prepare_and_compile(compile_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    compiled = compile_(*args, **kwargs)
    with Guard():
        prepare_if_compiling()
    return compiled


def _prepare() -> None:
    for name in _USED:  # outside the lock, since these import
        lookup(name)
    lookup("torch._functorch.partitioners")
    with lock:
        if _DYNAMO.is_prepared:
            return
        _DYNAMO.patches.close()
        for function in _CONSTANT:
            torch.compiler.assume_constant_result(function)
        if reason := why_off(Needs.GRAPHS):
            raise Unsupported(reason.rpartition(", so ")[0])
        if not _patch(_DYNAMO.patches):
            raise Unsupported(f"a function of Dynamo has changed in torch {torch.__version__}")
        _drop_all_graphs()
        _DYNAMO.is_prepared = True


def _refuse(error: Exception) -> None:
    _DYNAMO.is_prepared, _DYNAMO.refusal = True, error.with_traceback(None)
    _DYNAMO.patches.close()
    _DYNAMO.say(f"{error}, so {Needs.GRAPHS.value}", Needs.GRAPHS.value)


def _patch(patches: Patches) -> bool:
    def follow_side_effects(proxy: Any, name: str) -> None:
        patches.on_close(lambda: name in vars(proxy) and delattr(proxy, name))  # type: ignore[func-returns-value]
        setattr(proxy, name, _CurrentSideEffects())

    rows: list[tuple[Patch, Callable[..., Any]]] = [
        (Patch.COMPILE_FRAME, _compile),
        (Patch.COMPILE_ID, recompilations.forget_before_first),
        (Patch.RECOMPILE_LIMIT, recompilations.exceeds_limit),
        (Patch.STANCE, _under_stance),
        (Patch.SKIPPED_GUARDS, lambda *_: False),  # a miss there cannot be caught
        (Patch.PARTITIONER, _never_recompute),
    ]
    if not hasattr(sys.modules.get("torch._library.utils"), "is_impure"):  # an older Inductor ignores `has_side_effect`
        rows.append((Patch.KEPT_OPERATOR, lambda ask, node: node.op_overload in _KEPT or ask(node)))
    proxy = getattr(sys.modules.get("torch._dynamo.variables.dicts"), "SideEffectsProxyDict", None)
    if proxy and not hasattr(proxy, "side_effects"):  # torch 2.16 has a property that does the same
        patches.apply(Patch.SIDE_EFFECTS, follow_side_effects)
    return all(patches.intercept(patch, around) for patch, around in rows)


def _never_recompute(partition: Callable[..., Any], joint: Any, *args: Any, **kwargs: Any) -> Any:
    """Beside a checkpoint, this partitioner takes no other node with an effect."""
    from torch.utils.checkpoint import CheckpointPolicy

    for node in joint.graph.nodes:
        if node.op == "call_function" and node.target in _KEPT:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return partition(joint, *args, **kwargs)


def _drop_all_graphs() -> None:
    """Graphs from before would never call the hooks."""
    frames = torch._dynamo.convert_frame
    if _DYNAMO.refusal is None and frames.FRAME_COMPILE_COUNTER:
        for code in filter(None, (reference() for reference in frames.input_codes.seen)):
            recompilations.drop_graphs(code)


def _compile(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Try with all hooks, then without those that watch, then without any. What fails even then is the user's."""
    call, outer, config = inspect.signature(run).bind(*args, **kwargs), dict(vars(_ATTEMPT)), torch._dynamo.config
    given, adjusts = call.arguments, any(client.adjusts_settings for client in _DYNAMO.clients)
    settings = {name: value for name, value in _SETTINGS.items() if adjusts and hasattr(config, name)}
    with Guard():  # Dynamo then counts this compilation like any other
        recompilations.discount(given, _DYNAMO.clients)
    first: Exception | None = None
    _ATTEMPT.allowed = (False, True)
    # There a collection can empty a fake tensor that is still in use (pytorch#136358), and we would drop our hooks.
    paused = without_collections if BEFORE_2_10 else contextlib.nullcontext
    try:
        while True:
            _ATTEMPT.roles, _ATTEMPT.met_hooks = {}, False
            try:
                with config.patch(settings), paused():
                    result = run(*call.args, **call.kwargs)
                break
            except Exception as error:
                contain(error)
                traced = {watches for watches in _ATTEMPT.roles.values() if watches in _ATTEMPT.allowed}
                if not traced or _runs_eagerly_after(error, given):
                    raise
                first, _ATTEMPT.allowed = first or error, (False,) if True in traced else ()
        if _ATTEMPT.met_hooks:
            recompilations.note_hooks_in(given["code"])
        if first is not None:
            for client in _DYNAMO.clients:
                client.left_out({role for role, kind in _ATTEMPT.roles.items() if kind not in _ATTEMPT.allowed}, first)
        return result
    finally:
        vars(_ATTEMPT).update(outer)


def _runs_eagerly_after(error: Exception, given: dict[str, Any]) -> bool:
    """Whether Dynamo will just skip the frame, and its hooks then run as they are."""
    strict = given["one_graph"] or getattr(given.get("convert_frame_box"), "error_on_graph_break", False)
    return isinstance(error, torch._dynamo.exc.Unsupported) and not strict
