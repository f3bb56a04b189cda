"""Keep the compilations that hooks cause out of Dynamo's limits, errors and counts.

A frame with hooks has two graphs, for sampled steps and for the others. A compilation is *extra* if the run without a
monitor would not have made it.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, Protocol

import torch

from ..guard import Guard

_MOST_EXTRA = 256  # for one frame. Beyond that they count, so that no fault of ours can compile for ever
_EXTRA: dict[int, set[int]] = {}  # by Dynamo's number for a frame, the numbers of its extra compilations
_HOOKED: dict[int, "weakref.ref[CodeType]"] = {}  # code that has a graph with hooks
_DROPPED: dict[int, int] = {}  # by the id of some code, how many of its graphs we have dropped


class Stepping(Protocol):
    """A set of hooks that look different to Dynamo on sampled steps."""

    def is_watching(self) -> bool:
        """Whether this thread is inside a function mode of theirs, as no frame of a bare run is."""

    def as_other_kind_of_step(self) -> contextlib.AbstractContextManager[None]:
        """For a while, look to Dynamo's guards like a sampled step if this is none, and the other way round."""


def extra_compilations(frame_id: Any) -> int:
    """How many of a frame's compilations were extra."""
    return len(_EXTRA.get(frame_id, ()))


def note_hooks_in(code: CodeType) -> None:
    """A graph of this code has met hooks."""
    _HOOKED[id(code)] = weakref.ref(code)


def has_graphs_with_hooks() -> bool:
    return bool(_HOOKED)


def drop_graphs_with_hooks() -> None:
    """They would fill their code's cache. The counts go too: a `torch.compiler.reset()` would go unseen from now on."""
    for code in filter(None, (reference() for reference in _HOOKED.values())):
        drop_graphs(code)
    _HOOKED.clear()
    _EXTRA.clear()


def _graphs_of(code: CodeType) -> list[Any]:
    return torch._dynamo.eval_frame._debug_get_cache_entry_list(code)


def drop_graphs(code: CodeType) -> None:
    """Making them again will be no recompilation."""
    if graphs := [graph for graph in _graphs_of(code) if not _is_extra_graph(graph)]:
        if id(code) not in _DROPPED:
            weakref.finalize(code, _DROPPED.pop, id(code), None)
        _DROPPED[id(code)] = len(graphs)
    torch._dynamo.eval_frame.reset_code(code)


def _is_extra_graph(graph: Any) -> bool:
    return graph.compile_id.frame_compile_id in _EXTRA.get(graph.compile_id.frame_id, ())


def _is_extra(frame: Any, clients: Sequence[Stepping]) -> bool:
    """Whether a graph that exists would serve this call on the other kind of step."""
    graphs = _graphs_of(frame.f_code)
    if sum(map(_is_extra_graph, graphs)) >= _MOST_EXTRA:
        return False
    if any(client.is_watching() for client in clients):
        return True
    if not graphs or id(frame.f_code) not in _HOOKED:
        return False
    for some in [(client,) for client in clients] + [clients] * (len(clients) > 1):
        with contextlib.ExitStack() as stack:
            for client in some:
                stack.enter_context(client.as_other_kind_of_step())
            if any(graph.guard_manager.check(frame.f_locals) for graph in graphs):
                return True
    return False


def forget_before_first(number: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    compile_id = number(*args, **kwargs)
    if compile_id.frame_compile_id == 0:  # numbers start again after torch.compiler.reset()
        _EXTRA.pop(compile_id.frame_id, None)
    return compile_id


def exceeds_limit(exceeds: Callable[..., Any], size: Any, compile_id: Any, *args: Any, **kwargs: Any) -> Any:
    extra = _EXTRA.get(compile_id.frame_id, ())
    if compile_id.frame_compile_id in extra:
        return False, ""
    discounted = dataclasses.replace(compile_id, frame_compile_id=compile_id.frame_compile_id - len(extra))
    return exceeds(size, discounted, *args, **kwargs)


def under_stance(attached: Callable[[], Sequence[Stepping]], choose: Callable[..., Any], callback: Any) -> Any:
    """Under "fail_on_recompile", compile what is extra, and what we have dropped."""
    refuse = choose(callback)
    if torch._dynamo.eval_frame._stance.stance != "fail_on_recompile" or not callable(refuse):
        return refuse

    def compile_if_ours(frame: Any, *args: Any, **kwargs: Any) -> Any:
        ours = True
        with Guard():
            own = sum(not _is_extra_graph(graph) for graph in _graphs_of(frame.f_code))
            ours = own < _DROPPED.get(id(frame.f_code), 0) or _is_extra(frame, attached())
        return (callback if ours else refuse)(frame, *args, **kwargs)

    vars(compile_if_ours).update(vars(refuse))  # by which Dynamo knows the backend
    return compile_if_ours


def discount(given: dict[str, Any], clients: Sequence[Stepping]) -> None:
    """Show Dynamo the size that the frame's cache would have without a monitor."""
    from torch._dynamo.cache_size import _has_same_id_matched_objs

    frame, size, compile_id = given["frame"], given["cache_size"], given["compile_id"]
    if _is_extra(frame, clients):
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
