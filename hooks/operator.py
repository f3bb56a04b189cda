"""The one opaque operator through which a hook's message leaves a compiled graph.

A message is a named tuple of tensors, numbers, strings, None, lists and dicts. An operator takes only
tensors, numbers and strings. So traced code flattens the message, and the operator puts it together again when the
graph runs. The layout has a line for each value, with containers before their contents.
"""

import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..compat.frames import keep_in_graphs
from ..compat.private import Needs, turn_off
from ..guard import Guard
from .channel import cpu_number, local

_PACKAGE = __name__.rpartition(".")[0]
# Not a WeakValueDictionary, whose callbacks would swallow the exception of a signal handler that interrupts them.
_SITES: "dict[int, weakref.ref[Any]]" = {}
_SERIALS = itertools.count(1)
_CONSTANTS = {"None": None, "True": True, "False": False}


def register_site(site: Any) -> Tensor:
    """A key for a site. It is an input of the graph, so separately compiled blocks can share one graph."""
    serial = next(_SERIALS)
    if not serial % 1024:
        for gone in [number for number, reference in list(_SITES.items()) if reference() is None]:
            _SITES.pop(gone, None)
    _SITES[serial] = weakref.ref(site)
    return cpu_number(serial)


def emit_from_graph(key: Tensor, handle: Tensor, sent: tuple[Any, ...]) -> Tensor:
    """Under Dynamo: make the graph deliver a message to a site each time that it runs."""
    layout: list[str] = []
    tensors: list[Tensor] = []
    numbers: list[float] = []
    _flatten(sent, layout, tensors, numbers)
    return torch.ops.internal_metrics.emit(key, handle, "\n".join(layout), tensors, numbers)


def _flatten(value: Any, layout: list[str], tensors: list[Tensor], numbers: list[float]) -> None:
    if isinstance(value, Tensor):
        layout.append("tensor")
        tensors.append(local(value.detach()))
    elif isinstance(value, str):
        layout.append(f"text {value}")
    elif value is None or isinstance(value, bool):
        layout.append(f"{value}")
    elif isinstance(value, (list, tuple, dict)):
        layout.append(f"{type(value).__module__}:{type(value).__name__} {len(value)}")
        for item in value.items() if isinstance(value, dict) else value:
            _flatten(item, layout, tensors, numbers)
    else:
        layout.append("number")
        numbers.append(value)


def _unflatten(layout: Iterator[str], tensors: Iterator[Tensor], numbers: Iterator[float]) -> Any:
    kind, _, detail = next(layout).partition(" ")
    if kind in _CONSTANTS:
        return _CONSTANTS[kind]
    if kind in ("text", "tensor", "number"):
        return detail if kind == "text" else next(tensors) if kind == "tensor" else next(numbers)
    items = [_unflatten(layout, tensors, numbers) for _ in range(int(detail))]
    if kind.startswith(_PACKAGE):
        module, _, name = kind.partition(":")
        return getattr(sys.modules[module], name)(*items)
    return dict(items) if kind.endswith("dict") else items


def _emit(key: Tensor, handle: Tensor, layout: str, tensors: list[Tensor], numbers: list[float]) -> Tensor:
    reference, result = _SITES.get(int(key)), None
    if reference is not None and (site := reference()) is not None:
        try:
            sent = _unflatten(iter(layout.split("\n")), iter(tensors), iter(numbers))
            result = site.channel.deliver(site, sent, handle, compiled=True)
        except Exception as error:
            site.channel.contain(site.events, site.name, error)
    return (handle if result is None else result).clone()


with Guard(functools.partial(turn_off, Needs.GRAPHS)):
    _LIBRARY = torch.library.Library("internal_metrics", "FRAGMENT")
    _LIBRARY.define(
        "emit(Tensor key, Tensor handle, str layout, Tensor[] tensors, Scalar[] numbers) -> Tensor",
        tags=(torch.Tag.cudagraph_unsafe,),
    )
    _LIBRARY.impl("emit", _emit, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "internal_metrics::emit", lambda key, handle, *_: torch.empty_like(handle), lib=_LIBRARY
    )
    keep_in_graphs(torch.ops.internal_metrics.emit.default)
