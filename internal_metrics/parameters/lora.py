"""The effective weights of LoRA layers, on a fixed grid of rows and columns. No whole product is ever formed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat.libraries import dequantized
from ..engines.shards import Place, Shards
from ..hooks.discovery.wrappers import unadapted, unwrap
from ..signals.statistics import upload
from .gather import Gather, Grid, Piece, Request, spread
from .sample import is_readable, piece_of

_BUDGET = 2**18
"""The numbers that are read of all layers together, if the grids can be made small enough."""
_SIDES = range(128, 15, -1)


class Adapted(NamedTuple):
    """Where one LoRA layer of PEFT keeps its parameters."""

    module: Any
    base: Place
    factors: dict[str, tuple[Place, Place]]
    """A and B, by adapter."""
    magnitude: Place | None
    """DoRA's."""

    @property
    def places(self) -> list[Place]:
        """In the order in which they are read."""
        factors = [place for pair in self.factors.values() for place in pair]
        return [self.base, *factors, *([self.magnitude] if self.magnitude else [])]


def adapted(module: Any, shards: Shards) -> Adapted | None:
    """None unless the layer's effective weight is W + scale·BA, or DoRA's rescaling of that."""
    base, names = (unwrap(unadapted(module)), "weight"), list(module.lora_A)
    factors = {
        name: ((unwrap(module.lora_A[name]), "weight"), (unwrap(module.lora_B[name]), "weight")) for name in names
    }
    magnitudes = getattr(module, "lora_magnitude_vector", None) or {}
    variants = set(getattr(module, "lora_variant", ())) - set(magnitudes)
    if not names or variants or hasattr(module, "parameter_name") or (len(magnitudes) and len(names) > 1):
        return None
    found = Adapted(module, base, factors, (unwrap(magnitudes[names[0]]), "weight") if len(magnitudes) else None)
    if not all(name in shards.get(owner, ()) for owner, name in found.places):
        return None
    rows, columns = _shape(found, shards)
    shapes = [(shards[a]["weight"].shape, shards[b]["weight"].shape) for (a, _), (b, _) in factors.values()]
    return found if all(a == (a[0], columns) and b == (rows, a[0]) for a, b in shapes) else None


class EffectiveWeights:
    """Reading is linear in the shards, so the ranks' readings can be summed before `effective` multiplies them."""

    def __init__(self, layers: Sequence[Adapted], shards: Shards) -> None:
        self._layers = layers
        ranks = [[shards[a]["weight"].shape[0] for (a, _), _ in layer.factors.values()] for layer in layers]
        self._ranks, self._rank = ranks, max(map(sum, ranks))
        fitting = (side for side in _SIDES if len(layers) * side * (side + 2 * self._rank + 1) <= _BUDGET)
        widest = max(max(_shape(layer, shards)) for layer in layers)
        self.side = side = min(widest, next(fitting, _SIDES[-1]))
        self._sections = [side * side, side * self._rank, self._rank * side, side]  # W, B, A and DoRA's magnitude
        self.size = len(layers) * sum(self._sections)
        self.weights: list[float] = []
        """For how many elements of each layer one of its grid stands."""
        self._dora: list[float] = []  # the share of the columns that are read, or 0 without DoRA
        self._requests: list[Request] = []
        for number, layer in enumerate(layers):
            self._request(layer, shards, number * sum(self._sections), ranks[number])
        self._gather = Gather(self._requests, self.size)
        self._unpacked: dict[nn.Module, bool] = {}  # for each quantized weight, whether it could be read
        self._bases: Tensor | None = None  # [layers, side · side]: the grids of quantized weights, which never change

    def is_readable(self, number: int) -> bool:
        """Whether the last reading has a layer's base weight."""
        return self._unpacked.get(self._layers[number].module, True)

    def read(self, shards: Shards, device: torch.device, *, as_share: bool) -> Tensor:
        """float64 [size], with each adapter's scale on its B. With `as_share`, this rank's term of a sum over all."""
        pieces: list[Piece] = []
        scales = []
        for layer, ranks in zip(self._layers, self._ranks, strict=True):
            base, *others = (shards[module][name] for module, name in layer.places)
            if not (is_plain := is_readable(base, device)) and layer.module not in self._unpacked:
                self._unpack(layer, base.parameter, self._requests[len(pieces)], device)
            pieces += [piece_of(base, device) if is_plain else None, *(piece_of(shard, device) for shard in others)]
            share = [1 / shard.copies if as_share else 1.0 for shard in (base, *others)]
            in_use = set(layer.module.active_adapters) - set(layer.module.merged_adapters)
            by_rank = [  # B is divided by the copies of both factors, since they are only ever multiplied
                layer.module.scaling[name] * (name in in_use) * share[1 + 2 * index] * share[2 + 2 * index]
                for index, (name, rank) in enumerate(zip(layer.factors, ranks, strict=True))
                for _ in range(rank)
            ]
            scales.append([share[0], share[-1], *by_rank, *[0.0] * (self._rank - len(by_rank))])
        values, scale = self._gather(pieces, device), upload(scales, device)  # type: ignore[arg-type]
        w, b, _, magnitude = self._split(values)
        if self._bases is not None:
            w += self._bases.to(device).view_as(w)
        w *= scale[:, 0, None, None]
        magnitude *= scale[:, 1, None, None]
        b *= scale[:, None, 2:]
        return values

    def effective(self, values: Tensor) -> Tensor:
        """[layers, side · side] from a whole reading."""
        w, b, a, magnitude = self._split(values)
        weight = torch.baddbmm(w, b, a)
        if any(self._dora):  # a row's norm is estimated from the columns that were read
            share = upload(self._dora, values.device)[:, None, None]
            direction = weight * share.sqrt() / weight.norm(dim=2, keepdim=True).clamp(min=1e-300)
            weight = torch.where(share > 0, magnitude * direction, weight)
        return weight.flatten(1)

    def _split(self, values: Tensor) -> list[Tensor]:
        count, side = len(self._layers), self.side
        parts = values.view(count, -1).split(self._sections, 1)
        return [part.unflatten(1, (rows, -1)) for part, rows in zip(parts, (side, side, self._rank, side), strict=True)]

    def _request(self, layer: Adapted, shards: Shards, start: int, ranks: list[int]) -> None:
        height, width = _shape(layer, shards)
        (rows, down), (columns, across), side = spread(height, self.side), spread(width, self.side), self.side
        if _is_transposed(layer):
            self._requests.append(Request((width, height), Grid(columns, across * height, rows, down), start, side))
        else:
            self._requests.append(Request((height, width), Grid(columns, across, rows, down * width), start, side))
        b_start, a_start, magnitude_start = (start + sum(self._sections[:end]) for end in (1, 2, 3))
        for rank in ranks:
            self._requests.append(Request((rank, width), Grid(columns, across, rank, width), a_start, side))
            self._requests.append(Request((height, rank), Grid(rank, 1, rows, down * rank), b_start, self._rank))
            a_start, b_start = a_start + rank * side, b_start + rank
        if layer.magnitude:
            shape = shards[layer.magnitude[0]]["weight"].shape
            self._requests.append(Request(shape, Grid(rows, down), magnitude_start))
        self._dora.append(columns / width if layer.magnitude else 0.0)
        self.weights.append(height * width / (rows * columns))

    def _unpack(self, layer: Adapted, parameter: Any, request: Request, device: torch.device) -> None:
        """Dequantize one weight, once in a run, and keep only its grid."""
        whole, size = dequantized(parameter), self._sections[0]
        self._unpacked[layer.module] = whole is not None
        if whole is not None:
            if self._bases is None:
                self._bases = torch.zeros(len(self._layers), size, dtype=torch.float64, device=device)
            row = self._bases[self._layers.index(layer)]
            row.copy_(Gather([request._replace(start=0)], size)([(whole, (0, 0))], device))


def _is_transposed(layer: Adapted) -> bool:
    return bool(getattr(layer.module, "fan_in_fan_out", False))


def _shape(layer: Adapted, shards: Shards) -> tuple[int, int]:
    """Outputs and inputs, or zeros for a weight that is no matrix."""
    shape = shards[layer.base[0]]["weight"].shape
    if len(shape) != 2:
        return 0, 0
    return (shape[1], shape[0]) if _is_transposed(layer) else (shape[0], shape[1])
