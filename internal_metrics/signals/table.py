"""A few numbers of every step, kept on the device until a sampled step reduces them with its statistics."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .statistics import Merge, upload

DETAILED_STEPS = 256
"""At least this many of the latest steps keep their `detail` columns."""
MOST_STEPS = 16_384
"""With a longer interval than this, the oldest steps are dropped."""

Value = Tensor | float | Callable[[], float]
"""A function stands for a number that the device has yet to produce. Calling it waits."""


class Column(NamedTuple):
    """Room in each step's row. All ranks have the same columns."""

    name: str
    merge: Merge = Merge.SUM
    size: int = 1
    detail: bool = False
    """Whether it is a sum that may be dropped for older steps, as the per-block values are."""


class Row(NamedTuple):
    """One step, on the host."""

    step: int
    columns: dict[str, list[float]]
    """A sum that no rank gave is 0, and such a maximum is -inf."""
    logged: dict[str, float]
    """This rank's own numbers, under any name."""


class _HostPart(NamedTuple):
    step: int
    numbers: dict[str, float | Callable[[], float]]  # by column
    logged: dict[str, Value]


class Packed(NamedTuple):
    """The pending steps as three float64 vectors, and a function that makes rows of the same on the host."""

    sums: Tensor
    maxima: Tensor
    logged: Tensor
    unpack: Callable[[list[float], list[float], list[float]], list[Row]]


class Window:
    """A row is [maxima | sums | detail]. Nothing here waits for the device, and its memory is bounded."""

    def __init__(self, columns: Sequence[Column], device: torch.device) -> None:
        self.columns = sorted(columns, key=lambda column: (column.merge is Merge.SUM, column.detail))
        self._starts, self._width = {}, 0
        for column in self.columns:
            self._starts[column.name], self._width = self._width, self._width + column.size
        self._maxima_end = sum(column.size for column in columns if column.merge is Merge.MAX)
        self._detail_start = sum(column.size for column in columns if not column.detail)
        self._hosts: deque[_HostPart] = deque()
        self._recent: list[Tensor] = []
        self._older: deque[Tensor] = deque()  # [DETAILED_STEPS, columns without the detail] each
        self.move_to(device)
        self.begin(0)

    def move_to(self, device: torch.device) -> None:
        """Keep the steps on another device."""
        self.device = device
        empty = upload([-math.inf] * self._maxima_end + [0.0] * (self._width - self._maxima_end), device)
        self._empty = [empty[:0], *empty.split([column.size for column in self.columns])] if self.columns else [empty]
        self._recent = [row.to(device) for row in self._recent]
        self._older = deque(rows.to(device) for rows in self._older)

    def maxima_in(self, steps: int) -> int:
        """How many of the numbers of so many steps are maxima."""
        return self._maxima_end * steps

    def clear(self) -> None:
        """Forget all steps."""
        self._hosts, self._recent, self._older = deque(), [], deque()
        self.begin(0)

    def __len__(self) -> int:
        return len(self._hosts)

    def begin(self, step: int) -> None:
        """Start a step's row, in place of one that was not committed."""
        self._host = _HostPart(step, {}, {})
        self._tensors: dict[str, Tensor] = {}

    def put(self, name: str, value: Value) -> None:
        """Set a column of the current step."""
        if isinstance(value, Tensor):
            self._tensors[name] = self._on_device(value)
        else:
            self._host.numbers[name] = value

    def log(self, values: Mapping[str, Value], step: int | None = None) -> bool:
        """Add this rank's own numbers to the current step, or to the latest if it is `step`. False if that has gone."""
        if step is not None and not (self._hosts and self._hosts[-1].step == step):
            return False
        (self._host if step is None else self._hosts[-1]).logged.update(values)
        return True

    def commit(self) -> None:
        """The current step is complete."""
        parts = (self._tensors.get(c.name, empty) for c, empty in zip(self.columns, self._empty[1:], strict=True))
        self._recent.append(torch.cat([self._empty[0], *parts]))
        self._hosts.append(self._host)
        self._tensors = {}
        if len(self._recent) == 2 * DETAILED_STEPS:
            self._older.append(torch.stack([row[: self._detail_start] for row in self._recent[:DETAILED_STEPS]]))
            del self._recent[:DETAILED_STEPS]
        if len(self._hosts) > MOST_STEPS:
            for _ in self._older.popleft():
                self._hosts.popleft()

    def take(self, *, wait: bool) -> Packed:
        """Hand over all committed steps. Numbers that the device has yet to produce stay local, unless we `wait`."""
        hosts, recent, older = list(self._hosts), self._recent, list(self._older)
        self._hosts, self._recent, self._older = deque(), [], deque()
        split, detail_start = self._maxima_end, self._detail_start
        known = [[-math.inf] * split + [0.0] * (detail_start - split) for _ in hosts]
        for numbers, host in zip(known, hosts, strict=True):
            for name, value in host.numbers.items():
                if wait or not callable(value):
                    numbers[self._starts[name]] = value() if callable(value) else value
        from_host = upload([number for numbers in known for number in numbers], self.device).reshape(
            len(hosts), detail_start
        )
        rows = torch.stack(recent) if recent else self._empty[0].reshape(0, self._width)
        plain = torch.cat([*older, rows[:, :detail_start]]) if older else rows[:, :detail_start]
        sums = torch.cat([(plain[:, split:] + from_host[:, split:]).flatten(), rows[:, detail_start:].flatten()])
        maxima = torch.maximum(plain[:, :split], from_host[:, :split]).flatten()
        tensors = [self._on_device(value) for h in hosts for value in h.logged.values() if isinstance(value, Tensor)]
        logged = torch.cat([self._empty[0], *tensors]) if tensors else self._empty[0]
        return Packed(sums, maxima, logged, lambda *values: self._unpack(hosts, len(recent), *values))

    def _unpack(
        self, hosts: list[_HostPart], detailed: int, sums: list[float], maxima: list[float], logged: list[float]
    ) -> list[Row]:
        split, plain, detail = self._maxima_end, self._detail_start - self._maxima_end, self._width - self._detail_start
        rows, next_logged = [], iter(logged).__next__
        for index, (step, numbers, own) in enumerate(hosts):
            values = maxima[index * split : (index + 1) * split] + sums[index * plain : (index + 1) * plain]
            if (place := index - len(hosts) + detailed) >= 0:
                start = len(hosts) * plain + place * detail
                values += sums[start : start + detail]
            columns = {
                name: values[self._starts[name] : self._starts[name] + size]
                for name, _, size, is_detail in self.columns
                if place >= 0 or not is_detail
            }
            columns |= {k: [late()] for k, late in numbers.items() if callable(late) and columns[k][0] == -math.inf}
            own = {name: next_logged() if isinstance(value, Tensor) else value for name, value in own.items()}
            rows.append(Row(step, columns, own))  # type: ignore[arg-type]
        return rows

    def _on_device(self, value: Tensor) -> Tensor:
        if value.device != self.device:
            value = upload(value, self.device, value.dtype) if value.is_cpu else value.to(self.device)
        return value.reshape(-1).double()  # a GPU joins tensors in one launch only if they have one dtype
