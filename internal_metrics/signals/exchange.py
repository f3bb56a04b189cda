"""Our collectives, on a gloo group of our own and on the host, so that they never meet the training's.

Each exchange begins with a label, in a collective whose size never changes. So ranks that have fallen out of step
find that out before they can send each other buffers of different sizes, which would abort the process.
"""

import datetime
import math
import threading
import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat.process_groups import default_store, default_timeout
from ..hooks.faults import reraise_if_users

_LONGEST_WAIT = datetime.timedelta(minutes=5)
SET_UP, SAMPLE, HISTORY, TOTAL = range(4)
_PURPOSES = ("building the monitor", "a sampled step", "state_dict()", "state_dict()")


class Label(NamedTuple):
    """What a rank says of its exchange. Counts are since the last sampled step."""

    purpose: int
    step: int = 0
    layout: int = 0
    """A digest of what its buffers hold. 0 if it could not fill them."""
    updates: int = 0
    """How often the optimizer ran, in a step or between two."""
    updates_outside: int = 0
    """How many of those were between two steps."""
    uncounted: int = 0
    """How many steps raised, and were not counted."""
    late: int = 0
    """1 if this step raised, so that its rank cannot act on the record."""


class OutOfStep(Exception):
    """The ranks can exchange nothing more. The message says why, and what to do."""


class Mismatch(Exception):
    """The ranks' buffers differ, so this exchange is lost. The next may succeed."""


class _Extreme(NamedTuple):
    value: int
    rank: int


def digest(value: object) -> int:
    """The same number above 0 on every rank that has the same value."""
    return zlib.crc32(repr(value).encode()) + 1


class Exchange:
    """The ranks' connections. With one rank it does nothing."""

    def __init__(self) -> None:
        is_real = dist.is_available() and dist.is_initialized() and dist.get_backend() != "fake"
        self._rank, self._world = (dist.get_rank(), dist.get_world_size()) if is_real else (0, 1)
        self._group: dist.ProcessGroupGloo | None = None
        self._lock = threading.Lock()
        self.room = 0
        """How many maxima travel with each label. All ranks set it alike, once."""
        self.failure: str | None = None
        """Why the ranks can exchange nothing more."""

    def connect(self) -> None:
        """Meet the other ranks, unless we have. We give up well before the training's own collectives would."""
        if self._world == 1 or self._group is not None or self.failure:
            return
        try:
            store, self._timeout = default_store(), default_timeout() / 2
            ticket = (store.add(f"internal_metrics/{self._world}", 1) - 1) // self._world
            own_store = dist.PrefixStore(f"internal_metrics/{self._world}/{ticket}", store)
            self._group = dist.ProcessGroupGloo(own_store, self._rank, self._world, self._timeout)
        except Exception as error:
            reraise_if_users(error)
            self.fail(
                f"rank {self._rank} could not reach the others over gloo ({_first_line(error)}). Build the monitor on "
                "every rank; across machines, set GLOO_SOCKET_IFNAME to the interface that joins them"
            )

    def reduce(self, label: Label, sums: Tensor, maxima: Tensor) -> bool:
        """Reduce two float64 vectors on the host, in place. Gives whether some rank is late."""
        with self._lock:
            return self._reduce(label, sums, maxima)

    def _reduce(self, label: Label, sums: Tensor, maxima: Tensor) -> bool:
        self.connect()
        if self.failure:
            raise OutOfStep(self.failure)
        if self._group is None:
            return False
        # A rank's number rides below each value, so that a maximum also tells who has it.
        marks = [float(value * self._world + self._rank) for value in label]
        room, padding = min(self.room, len(maxima)), [-math.inf] * max(0, self.room - len(maxima))
        first = torch.cat([maxima.new_tensor([*marks, *(-mark for mark in marks)]), maxima[:room]])
        first = self._all_reduce(torch.cat([first, maxima.new_tensor(padding)]), dist.ReduceOp.MAX, label)
        extremes = [_Extreme(*divmod(round(abs(mark)), self._world)) for mark in first[: 2 * len(marks)].tolist()]
        most, least = (dict(zip(Label._fields, extremes[start:], strict=False)) for start in (0, len(marks)))
        if reason := _out_of_step(least, most):
            raise OutOfStep(self.fail(reason))
        if not least["layout"].value:
            raise Mismatch(f"rank {least['layout'].rank} could not take its part")
        if least["layout"].value != most["layout"].value:
            raise Mismatch(f"ranks {least['layout'].rank} and {most['layout'].rank} differ in their layers or steps")
        maxima[:room] = first[2 * len(marks) :][:room]
        if len(maxima) > room:
            self._all_reduce(maxima[room:], dist.ReduceOp.MAX, label)
        if len(sums):
            self._all_reduce(sums, dist.ReduceOp.SUM, label)
        return bool(most["late"].value)

    def fail(self, reason: str) -> str:
        """Stop for good. Closing the connections tells the other ranks at once."""
        self.failure = self.failure or reason
        self.close()
        return self.failure

    def close(self) -> None:
        """Hang up. A later exchange connects again."""
        self._group = None

    def _all_reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType, label: Label) -> Tensor:
        try:
            assert self._group is not None
            self._group.set_timeout(min(self._timeout, _LONGEST_WAIT))
            dist.all_reduce(tensor, op, self._group)
            return tensor
        except RuntimeError as error:
            reraise_if_users(error)
            cause = _first_line(error)
        # Outside the handler, whose traceback would keep the connections open.
        raise OutOfStep(
            self.fail(
                f"rank {self._rank} was at {_where(label.purpose, label.step)}, and another rank did not join it "
                f"({cause}). Take every step, and call state_dict(), on all ranks"
            )
        )


def _out_of_step(least: dict[str, _Extreme], most: dict[str, _Extreme]) -> str | None:
    differing = [name for name in Label._fields if least[name].value != most[name].value]
    advice = "Take every step on all ranks, and catch a rank's own exception inside `with monitor.step():`"
    if "purpose" in differing:
        one, other = (f"rank {end.rank} at {_PURPOSES[end.value]}" for end in (least["purpose"], most["purpose"]))
        return f"the ranks are out of step: {one}, and {other}. Take every step, and call state_dict(), on all ranks"
    if "step" in differing:
        one, other = (f"rank {end.rank} is at step {end.value}" for end in (least["step"], most["step"]))
        return f"the ranks are out of step: {one}, and {other}. {advice}"
    # A rank may have tried a step again, or gone on to the next. The optimizer's steps tell which, if we see them.
    is_regular = not (most["uncounted"].value or most["updates_outside"].value)
    if not is_regular and ("updates" in differing or ("uncounted" in differing and not most["updates"].value)):
        rank = most["uncounted" if most["uncounted"].value else "updates_outside"].rank
        return f"rank {rank} left out a step before step {most['step'].value}, so the ranks' steps differ. {advice}"
    return None


def _where(purpose: int, step: int) -> str:
    return f"step {step}" if purpose == SAMPLE else _PURPOSES[purpose]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
