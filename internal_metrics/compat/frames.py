"""Stand between Dynamo and each frame that it compiles, so that hooks cost the user neither a run nor a recompilation.

A frame with hooks has two graphs, for sampled steps and for the others. A compilation is *extra* if the run without a
monitor would not have made it. Those are kept out of Dynamo's limits, errors and counts. And if a frame fails to
compile with hooks in it, it is compiled again without them.
"""

import contextlib
import dataclasses
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Protocol

import torch

from ..hooks.faults import reraise_if_users
from .patching import intercept

_MOST_EXTRA = 256  # for one frame. Beyond that they count, so that no fault of ours can compile for ever


class Client(Protocol):
    """A set of hooks that may be traced."""

    def is_watching(self) -> bool:
        """Whether this thread is inside a function mode of theirs, as no frame of a bare run is."""

    def as_other_kind_of_step(self) -> contextlib.AbstractContextManager[None]:
        """For a while, look to Dynamo's guards like a sampled step if this is none, and the other way round."""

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


_ATTEMPT = _Attempt()
_CLIENTS: list[Client] = []
_PATCHES = contextlib.ExitStack()
_EXTRA: dict[int, set[int]] = {}  # by Dynamo's number for a frame, the numbers of its extra compilations
_HOOKED: dict[int, "weakref.ref[CodeType]"] = {}  # code that has a graph with hooks
_DROPPED: dict[int, int] = {}  # by the id of some code, how many of its graphs we have dropped


@torch.compiler.assume_constant_result
def may_trace(role: str, watches: bool, sampled: bool) -> bool:
    """Dynamo calls this as it comes to a hook. The answer becomes part of the graph, without a guard."""
    _ATTEMPT.met_hooks = True
    if watches and not sampled:
        return False
    _ATTEMPT.roles[role] = watches
    return watches in _ATTEMPT.allowed


@torch.compiler.assume_constant_result
def abandon_trace() -> None:
    """A hook has raised while it was traced. Its handling must not become part of the graph."""
    raise RuntimeError("a hook of internal-metrics raised while it was traced")


def extra_compilations(frame_id: Any) -> int:
    """How many of a frame's compilations were extra."""
    return len(_EXTRA.get(frame_id, ()))


@contextlib.contextmanager
def frames_guarded(client: Client) -> Iterator[None]:
    """Open for as long as a client has hooks on a model. It changes no setting."""
    from torch._dynamo import cache_size, convert_frame, eval_frame

    try:
        _CLIENTS.append(client)
        if len(_CLIENTS) == 1:
            _PATCHES.close()
            signature = inspect.signature(convert_frame._compile)
            for function, around in (
                (convert_frame._compile, lambda run, *args, **kwargs: _compile(run, signature.bind(*args, **kwargs))),
                (convert_frame.get_compile_id, _forget_before_first),
                (cache_size.exceeds_recompile_limit, _exceeds_limit),
                (eval_frame._callback_from_stance, _under_stance),
                (eval_frame._is_skip_guard_eval_unsafe_stance, lambda _: False),  # a miss there cannot be caught
            ):
                _PATCHES.enter_context(intercept(function, around))
            proxy = getattr(torch._dynamo.variables.dicts, "SideEffectsProxyDict", None)
            if proxy and not hasattr(proxy, "side_effects"):  # torch 2.16 has a property that does the same
                proxy.side_effects = _CurrentSideEffects()
                _PATCHES.callback(delattr, proxy, "side_effects")
        if convert_frame.FRAME_COMPILE_COUNTER:  # graphs from before would never call the hooks
            for code in filter(None, (reference() for reference in convert_frame.input_codes.seen)):
                _drop_graphs(code)
        yield
    finally:
        _CLIENTS[:] = [other for other in _CLIENTS if other is not client]
        if not _CLIENTS:
            _PATCHES.close()
            if _HOOKED and eval_frame._stance.stance == "fail_on_recompile":  # the dropped graphs must be made again
                _PATCHES.enter_context(intercept(eval_frame._callback_from_stance, _under_stance))
            for code in filter(None, (reference() for reference in _HOOKED.values())):  # they would fill its cache
                _drop_graphs(code)
            _HOOKED.clear()
            _EXTRA.clear()  # a torch.compiler.reset() would go unseen from now on


def _graphs_of(code: CodeType) -> list[Any]:
    return torch._dynamo.eval_frame._debug_get_cache_entry_list(code)


def _drop_graphs(code: CodeType) -> None:
    if graphs := [graph for graph in _graphs_of(code) if not _is_extra_graph(graph)]:
        if id(code) not in _DROPPED:
            weakref.finalize(code, _DROPPED.pop, id(code), None)
        _DROPPED[id(code)] = len(graphs)
    torch._dynamo.eval_frame.reset_code(code)


def _is_extra_graph(graph: Any) -> bool:
    return graph.compile_id.frame_compile_id in _EXTRA.get(graph.compile_id.frame_id, ())


def _is_extra(frame: Any) -> bool:
    """Whether a graph that exists would serve this call on the other kind of step."""
    graphs = _graphs_of(frame.f_code)
    if sum(map(_is_extra_graph, graphs)) >= _MOST_EXTRA:
        return False
    if any(client.is_watching() for client in _CLIENTS):
        return True
    if not graphs or id(frame.f_code) not in _HOOKED:
        return False
    for clients in [[client] for client in _CLIENTS] + ([_CLIENTS] if len(_CLIENTS) > 1 else []):
        with contextlib.ExitStack() as stack:
            for client in clients:
                stack.enter_context(client.as_other_kind_of_step())
            if any(graph.guard_manager.check(frame.f_locals) for graph in graphs):
                return True
    return False


def _forget_before_first(number: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    compile_id = number(*args, **kwargs)
    if compile_id.frame_compile_id == 0:  # numbers start again after torch.compiler.reset()
        _EXTRA.pop(compile_id.frame_id, None)
    return compile_id


def _exceeds_limit(exceeds: Callable[..., Any], size: Any, compile_id: Any) -> Any:
    extra = _EXTRA.get(compile_id.frame_id, ())
    if compile_id.frame_compile_id in extra:
        return False, ""
    return exceeds(size, dataclasses.replace(compile_id, frame_compile_id=compile_id.frame_compile_id - len(extra)))


def _under_stance(choose: Callable[..., Any], callback: Any) -> Any:
    """Under "fail_on_recompile", compile what is extra, and what we have dropped."""
    refuse = choose(callback)
    if torch._dynamo.eval_frame._stance.stance != "fail_on_recompile" or not callable(refuse):
        return refuse

    def compile_if_ours(frame: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            own = sum(not _is_extra_graph(graph) for graph in _graphs_of(frame.f_code))
            ours = own < _DROPPED.get(id(frame.f_code), 0) or _is_extra(frame)
        except Exception as error:
            reraise_if_users(error)
            ours = True
        return (callback if ours else refuse)(frame, *args, **kwargs)

    vars(compile_if_ours).update(vars(refuse))  # by which Dynamo knows the backend
    return compile_if_ours


def _discount(given: dict[str, Any]) -> None:
    """Show Dynamo the size that the frame's cache would have without a monitor."""
    from torch._dynamo.cache_size import _has_same_id_matched_objs

    frame, size, compile_id = given["frame"], given["cache_size"], given["compile_id"]
    if _is_extra(frame):
        _EXTRA.setdefault(compile_id.frame_id, set()).add(compile_id.frame_compile_id)
        given["cache_size"] = type(size)()
        return
    everywhere = [graph for graph in _graphs_of(frame.f_code) if _is_extra_graph(graph)]
    here = list(filter(_is_extra_graph, given["cache_entries"])) if "cache_entries" in given else everywhere
    extra = {
        "num_cache_entries": len(here),
        "num_cache_entries_with_same_id_matched_objs": sum(_has_same_id_matched_objs(frame, graph) for graph in here),
        "total_cache_entries_all_regions": len(everywhere),
    }
    given["cache_size"] = type(size)(**{name: count - extra.get(name, 0) for name, count in vars(size).items()})


def _compile(run: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    """Try with all hooks, then without those that watch, then without any. What fails even then is the user's."""
    given, outer = call.arguments, dict(vars(_ATTEMPT))
    try:
        _discount(given)
    except Exception as error:  # Dynamo then counts this compilation like any other
        reraise_if_users(error)
    first: Exception | None = None
    _ATTEMPT.allowed = (False, True)
    try:
        while True:
            _ATTEMPT.roles, _ATTEMPT.met_hooks = {}, False
            try:
                result = run(*call.args, **call.kwargs)
                break
            except Exception as error:
                reraise_if_users(error)
                traced = {watches for watches in _ATTEMPT.roles.values() if watches in _ATTEMPT.allowed}
                if not traced or _runs_eagerly_after(error, given):
                    raise
                first, _ATTEMPT.allowed = first or error, (False,) if True in traced else ()
        if _ATTEMPT.met_hooks:
            _HOOKED[id(given["code"])] = weakref.ref(given["code"])
        if first is not None:
            for client in _CLIENTS:
                client.left_out({role for role, kind in _ATTEMPT.roles.items() if kind not in _ATTEMPT.allowed}, first)
        return result
    finally:
        vars(_ATTEMPT).update(outer)


def _runs_eagerly_after(error: Exception, given: dict[str, Any]) -> bool:
    """Whether Dynamo will just skip the frame, and its hooks then run as they are."""
    strict = given["one_graph"] or getattr(given.get("convert_frame_box"), "error_on_graph_break", False)
    return isinstance(error, torch._dynamo.exc.Unsupported) and not strict
