"""A fixed sample of every group of parameters: the same elements in every run, however the model is sharded."""

import hashlib
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ..engines.shards import Shard
from ..hooks.discovery.layers import Layers
from ..signals.statistics import upload
from .gather import Gather, Piece, Request, even_sample
from .groups import Group, find_groups
from .members import Member, Members

WIDTH = 1024
"""The most elements of one group."""


class Rows:
    """One row of at most `width` elements for each group, shared among its sampled members."""

    def __init__(self, groups: Sequence[Group], width: int) -> None:
        self.shape = len(groups), width
        self.requests: list[Request] = []
        self.counts: list[int] = []
        """The elements in each row."""
        self._members: Tensor | None = None
        ends: dict[tuple[str, ...], int] = {}
        for row, group in enumerate(groups):
            grid = even_sample(group.shape, width // len(group.sampled))
            count = grid.columns * len(group.sampled)
            # A layer's small parameters take different columns, so that a sum over its rows keeps them apart.
            first = ends.get(group.layers, 0)
            first = first if first + count <= width else 0
            ends[group.layers] = first + count
            starts = range(row * width + first, row * width + first + count, grid.columns)
            self.requests += [Request(group.shape, grid, start) for start in starts]
            self.counts.append(count)
        self.weights = [math.prod(g.shape) * len(g.places) / n for g, n in zip(groups, self.counts, strict=True)]
        """For how many of its group's elements one element of each row stands."""

    def members(self, device: torch.device) -> Tensor:
        """For each element of the rows, the number of its sampled member. Padding has the number after the last."""
        if self._members is None or self._members.device != device:
            members = torch.full((math.prod(self.shape),), len(self.requests), device="cpu")
            for number, request in enumerate(self.requests):
                members[request.start : request.start + request.grid.columns] = number
            self._members = upload(members, device, torch.int64)
        return self._members

    def gather(self) -> Gather:
        """Reads such rows, end to end, from one piece for each sampled member."""
        return Gather(self.requests, math.prod(self.shape))


class WeightSample:
    """The sample of the weights that the optimizer updates. It is read once for all metrics."""

    def __init__(self, parameters: Members, layers: Layers) -> None:
        self._parameters = parameters
        self.groups = find_groups(parameters, layers)
        self.rows = Rows(self.groups, WIDTH)
        self.shards: list[list[Shard]] = []
        """Each group's sampled members, as of the last reading."""
        self.is_readable: list[bool] = []
        self.copies: list[float] = []
        """By group: how many ranks read the same elements."""
        self.has_master: list[bool] = []
        self._gather = self.rows.gather()
        self._planned_for: object = None
        self._readings: dict[str, Tensor] = {}
        self._signs: Tensor | None = None
        self._trainable: list[bool] = []
        self._positions: tuple[list[Member], list[int], Tensor] | None = None

    def read(self, phase: str, device: torch.device, *, keep: bool = True) -> Tensor:
        """float64 [groups, WIDTH], 0 where this rank holds nothing. Each phase is read once until `release()`."""
        if phase not in self._readings:
            masters = self.masters()
            self.copies = [members[0].copies for members in masters]
            pieces = [
                piece_of(shard, device) if is_readable else None
                for members, is_readable in zip(masters, self.is_readable, strict=True)
                for shard in members
            ]
            self._readings[phase] = self._gather(pieces, device).view(self.rows.shape)
        return self._readings[phase] if keep else self._readings.pop(phase)

    def release(self) -> None:
        """The step is over."""
        self._readings = {}

    def masters(self) -> list[list[Shard]]:
        """What the optimizer updates for each of `shards`. Do not keep them between steps."""
        master_of = self._parameters.master_of
        if self._planned_for is not self._parameters.shards:
            self._planned_for = held = self._parameters.shards
            self.shards = [[held[module][name] for module, name in group.sampled] for group in self.groups]
            self._trainable = [any(held[module][name].trainable for module, name in g.places) for g in self.groups]
            self.is_readable = [is_readable(members[0], self._parameters.device) for members in self.shards]
            self.has_master = [master_of(members[0]) is not members[0] for members in self.shards]
        return [
            [master_of(shard) for shard in members] if has_master else members
            for members, has_master in zip(self.shards, self.has_master, strict=True)
        ]

    def trainable(self) -> list[bool]:
        """By group, as of the last reading: whether any member is."""
        return self._trainable

    def group_of(self, members: list[Member], device: torch.device) -> tuple[list[int], Tensor]:
        """The group of each parameter, also on a device. One that has none gets the number after the last."""
        if self._positions is None or self._positions[0] is not members or self._positions[2].device != device:
            rows = {place: row for row, group in enumerate(self.groups) for place in group.places}
            held, none = self._parameters.shards, len(self.groups)
            # A tied parameter may go by another of its places here.
            by_shard = {held[module].get(name): row for (module, name), row in rows.items()}
            numbers = [rows.get((m.module, m.name), by_shard.get(held[m.module].get(m.name), none)) for m in members]
            self._positions = members, numbers, upload(numbers, device, torch.int64)
        return self._positions[1:]

    def signs(self, device: torch.device) -> Tensor:
        """int8 [groups, WIDTH] of ±1, for checksums."""
        if self._signs is None or self._signs.device != device:
            self._signs = upload(signs((group.named.name for group in self.groups), WIDTH), device, torch.int8)
        return self._signs


def signs(names: Iterable[str], width: int) -> Tensor:
    """int8 [names, width] of ±1 on the CPU. They depend on the names alone, and on no random generator."""
    data = bytearray(b"".join(hashlib.shake_128(name.encode()).digest(width) for name in names))
    bits = torch.frombuffer(data, dtype=torch.int8) if data else torch.empty(0, dtype=torch.int8, device="cpu")
    return (bits & 1).mul_(2).sub_(1).view(-1, width)


def is_readable(shard: Shard, device: torch.device) -> bool:
    """Whether its elements are the weights themselves, in memory of their own."""
    values = shard.values
    return type(values) in (Tensor, nn.Parameter) and not shard.packed and values.is_meta == (device.type == "meta")


def piece_of(shard: Shard, device: torch.device) -> Piece:
    """A shard as `Gather` takes it. Of complex weights, the real part."""
    values = shard.values
    if values.is_meta and device.type != "meta":
        return None
    return values.real if values.is_complex() else values, shard.corner
