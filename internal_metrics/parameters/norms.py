"""Sums of squares by layer. On a GPU, a few operations serve a thousand tensors and any number of layers."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..compat.autograd import foreach_norm
from ..signals.statistics import upload

Group = TypeVar("Group")
_AT_ONCE = 1024  # for each tensor of a call, CUDA's kernel allocates a number for every chunk of the largest
_CPU_ROW = 1024
_CPU_CHUNK = 2**18  # a CPU adds in a few running float32 sums, whose rounding grows with their length


def as_statistic(values: Tensor, device: torch.device) -> Tensor:
    """float64 on `device`. A result from the CPU goes there without a wait."""
    return upload(values, device) if values.is_cpu else values.to(device).double()


def sums_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """float64 [len(tensors)] on `device`. Each tensor is read where it lies, and no large one is copied whole."""
    return SquareSums(tensors, device)(tensors)


class SquareSums:
    """`sums_of_squares` for tensors with the shapes, dtypes and devices of some others. It can serve many steps."""

    def __init__(self, like: Sequence[Tensor], device: torch.device) -> None:
        self._device, self._count = device, len(like)
        alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for index, tensor in enumerate(like):
            if size := tensor.numel():
                is_small = size <= _CPU_ROW and tensor.is_cpu and tensor.ndim
                # One tensor with gaps would take all others off the GPU's fused kernel.
                is_fusable = tensor.is_cpu or tensor.is_contiguous()
                alike[tensor.device, tensor.dtype, is_fusable, tensor.shape if is_small else None].append(index)
        self._groups = [(indices, shape is not None) for (*_, shape), indices in alike.items()]
        order = list(itertools.chain.from_iterable(alike.values()))
        is_in_order = len(alike) == 1 and len(order) == len(like)
        self._order = None if is_in_order else upload(order, device, torch.int64)

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        parts = [
            as_statistic(_sums_of_alike([tensors[index] for index in indices], is_small), self._device)
            for indices, is_small in self._groups
        ]
        if self._order is None:
            return parts[0]
        squares = torch.zeros(self._count, dtype=torch.float64, device=self._device)
        return squares.index_add_(0, self._order, torch.cat(parts)) if parts else squares


def _sums_of_alike(tensors: list[Tensor], is_small: bool) -> Tensor:
    """The squares of values above 2e19 overflow float32, although the values themselves are finite."""
    if tensors[0].is_complex():
        tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
    batches = (tensors[start : start + _AT_ONCE] for start in range(0, len(tensors), _AT_ONCE))
    if not tensors[0].is_cpu:  # the fused kernel widens each element as it reads it. Apple's GPUs have no float64
        dtype = torch.float32 if tensors[0].is_mps else torch.float64
        return torch.stack([norm for batch in batches for norm in foreach_norm(batch, dtype)]).square()
    if is_small:
        return torch.cat([torch.cat(batch).reshape(len(batch), -1).double().square().sum(1) for batch in batches])
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    squares = torch.stack([_cpu_sum_of_squares(tensor, wide) for tensor in tensors]).double()
    for index in squares.isinf().nonzero():  # on a CPU, looking at a result waits for nothing
        squares[index] = _cpu_sum_of_squares(tensors[index], torch.float64)
    return squares


def _cpu_sum_of_squares(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    flat = tensor.reshape(-1)
    if len(flat) <= _CPU_CHUNK:
        flat = flat.to(dtype)
        return torch.dot(flat, flat)
    if flat.dtype == dtype and len(flat) % _CPU_ROW == 0:  # one call, where no wider copy is needed
        norms = torch.linalg.vector_norm(flat.view(-1, _CPU_ROW), dim=1)
        return norms.square_().sum()
    return torch.stack([_cpu_sum_of_squares(chunk, dtype) for chunk in flat.split(_CPU_CHUNK)]).sum()


class WeightedSums(Generic[Group]):
    """For each group of (index, weight), Σ weight · values[index]. It can serve many steps."""

    def __init__(self, groups: Mapping[Group, Sequence[tuple[int, float]]], device: torch.device) -> None:
        self._groups, self._is_filled = list(groups), [bool(terms) for terms in groups.values()]
        terms = [(number, *term) for number, group in enumerate(self._groups) for term in groups[group]]
        places = [group for group, _, _ in terms] + [index for _, index, _ in terms]
        self._group, self._index = upload(places, device, torch.int64).view(2, len(terms))
        self._is_in_order = all(place == index for place, (_, index, _) in enumerate(terms))
        weights = [weight for _, _, weight in terms]
        self._weight = None if set(weights) <= {1} else upload(weights, device)

    def vector(self, values: Tensor) -> Tensor:
        """The sums of all groups, in their order."""
        terms = values[: len(self._index)] if self._is_in_order else values.index_select(0, self._index)
        terms = terms if self._weight is None else terms * self._weight
        return values.new_zeros(len(self._groups)).index_add_(0, self._group, terms)

    def __call__(self, values: Tensor) -> dict[Group, Tensor]:
        """The sum of each group that is not empty, with shape [1]."""
        sums = zip(self._groups, self.vector(values).unsqueeze(1).unbind(), strict=True)
        return dict(itertools.compress(sums, self._is_filled))
