"""Read fixed elements of many sharded tensors, in a number of device operations that does not grow with them."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..signals.statistics import upload
from .norms import as_statistic


class Grid(NamedTuple):
    """Evenly spaced elements of a whole tensor, counted along its flattened form from the first."""

    columns: int
    column_step: int
    rows: int = 1
    row_step: int = 0


class Request(NamedTuple):
    """Which elements of one tensor are wanted, and where they go in the result."""

    shape: tuple[int, ...]
    """Of the whole tensor."""
    grid: Grid
    start: int
    """The place of the grid's first element. Those of one row follow each other."""
    row_length: int = 0
    """How far apart the places of its rows are."""


Piece = tuple[Tensor, tuple[int, ...] | int] | None
"""This rank's part of a tensor and its `Shard.corner`, or None if there is nothing to read."""
_View = tuple[tuple[int, ...], tuple[int, ...], int]  # the arguments of `as_strided`


def spread(size: int, most: int) -> tuple[int, int]:
    """How many of `size` things to take, and at which step, to reach from the first to near the last."""
    step = max(1, math.ceil(size / most))
    return math.ceil(size / step), step


@functools.lru_cache(maxsize=1024)
def even_sample(shape: tuple[int, ...], most: int) -> Grid:
    """At most so many elements from all over a tensor. In a tall matrix they lie on a diagonal, so that the part of
    any shard is still evenly spaced."""
    size = math.prod(shape)
    width = shape[-1] if len(shape) > 1 else 1
    step = max(1, math.ceil(size / most))
    if step >= width > 1:
        rows, row_step = spread(size // width, most)
        step = row_step * width + math.ceil(width / rows)
    else:
        while step > 1 and math.gcd(step, width) > 1:
            step += 1
    return Grid(math.ceil(size / step), step)


class Gather:
    """Serves many steps, and keeps no tensor that it has read. It plans anew when their layout changes."""

    def __init__(self, requests: Sequence[Request], size: int) -> None:
        self._requests, self._size = requests, size
        self._layout: object = None
        self._batches: list[list[tuple[int, _View]]] = []
        self._places = torch.empty(0, device="cpu")

    def __call__(self, pieces: Sequence[Piece], device: torch.device) -> Tensor:
        """float64 [size] on `device`, from one piece for each request. What this rank does not hold is 0."""
        layout = [p and (p[0].shape, p[0].stride(), p[1], p[0].dtype, p[0].device) for p in pieces]
        if (layout, device) != self._layout:
            self._plan(pieces, device)
            self._layout = layout, device
        tensors, parts = [piece[0] if piece else self._places for piece in pieces], []
        for batch in self._batches:
            views = [
                tensors[i].as_strided(size, step, tensors[i].storage_offset() + at) for i, (size, step, at) in batch
            ]
            parts.append(as_statistic(torch.cat(views).reshape(-1), device))
        result = torch.zeros(self._size, dtype=torch.float64, device=device)
        if parts:
            result.index_copy_(0, self._places, torch.cat(parts) if len(parts) > 1 else parts[0])
        return result

    def is_held(self, device: torch.device) -> Tensor:
        """bool [size]: the places that the last call filled."""
        held = torch.zeros(self._size, dtype=torch.bool, device=device)
        return held.index_fill_(0, self._places, True) if self._batches else held

    def _plan(self, pieces: Sequence[Piece], device: torch.device) -> None:
        batches: dict[object, list[tuple[int, _View]]] = defaultdict(list)
        places: dict[object, list[Tensor]] = defaultdict(list)
        for index, (request, piece) in enumerate(zip(self._requests, pieces, strict=True)):
            if piece is None or not piece[0].numel():
                continue
            values, corner = piece
            held = tuple(values.shape), values.stride(), corner
            for view, targets in _views(request.shape, request.grid, request.row_length, *held):
                alike = values.device, values.dtype, view[0][1:]
                batches[alike].append((index, view))
                places[alike].append(targets + request.start)
        self._batches = list(batches.values())
        if batches:
            self._places = upload(torch.cat([part for key in batches for part in places[key]]), device, torch.int64)


@functools.lru_cache(maxsize=512)
def _views(
    shape: tuple[int, ...],
    grid: Grid,
    row_length: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    corner: tuple[int, ...] | int,
) -> list[tuple[_View, Tensor]]:
    """The strided views of a shard that hold its part of a grid, each with its elements' places."""
    rows, columns = torch.arange(grid.rows, device="cpu")[:, None], torch.arange(grid.columns, device="cpu")
    flat, places = rows * grid.row_step + columns * grid.column_step, rows * row_length + columns
    is_held = torch.ones_like(flat, dtype=torch.bool)
    if isinstance(corner, int):  # a span of the flattened tensor
        flat, shape = flat - corner, sizes
        is_held, corner = (flat >= 0) & (flat < math.prod(sizes)), (0,) * len(sizes)
    offsets = torch.zeros_like(flat)
    for whole, size, stride, begin in reversed(list(zip(shape, sizes, strides, corner, strict=True))):
        index, flat = flat % whole - begin, flat // whole
        is_held &= (index >= 0) & (index < size)
        offsets += index * stride
    runs = [run for row, held in zip(offsets, is_held, strict=True) for run in _runs(row[held].tolist())]
    views = _stacked(runs)
    return list(zip(views, places[is_held].split([math.prod(view[0]) for view in views]), strict=False))


def _runs(offsets: list[int]) -> list[list[int]]:
    """Cut a list into stretches that rise evenly: [first, length, step]."""
    runs: list[list[int]] = []
    for offset in offsets:
        first, length, step = runs[-1] if runs else (0, 0, 0)
        if length == 1 and offset > first:
            runs[-1] = [first, 2, offset - first]
        elif length > 1 and offset == first + length * step:
            runs[-1][1] += 1
        else:
            runs.append([offset, 1, 1])
    return runs


def _stacked(runs: list[list[int]]) -> list[_View]:
    """Join successive runs of one length and step, which begin evenly apart, into matrices."""
    views: list[_View] = []
    begin = 0
    while begin < len(runs):
        (first, length, step), end = runs[begin], begin + 1
        apart = runs[end][0] - first if end < len(runs) else 0
        while apart > 0 and end < len(runs) and runs[end] == [first + (end - begin) * apart, length, step]:
            end += 1
        views.append(((length,), (step,), first) if end == begin + 1 else ((end - begin, length), (apart, step), first))
        begin = end
    return views
