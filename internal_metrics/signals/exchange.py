"""The ranks' exchange of their signals: on the host, off the training thread, and apart from the job's own groups.

Each rank's numbers travel with a label. Ranks that have fallen out of step find that out from the labels, and their
numbers are never mixed.
"""

import math
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat.process_groups import collectives_so_far, default_store
from ..guard import calling_line, described
from .tree import Broken, Stopped, Tree

SET_UP, SAMPLE, BETWEEN_SAMPLES = range(3)
"""The purposes of an exchange. Ranks that do not come to the last kind decline it, and nothing is lost."""
BUILD_EVERYWHERE = "Build the monitor on every rank; for pipeline parallelism, pass mesh= with a dimension named 'pp'"
_EVERY_STEP = "Take every step on all ranks, and catch a rank's own exception inside `with monitor.step():`"
_APART = f"the ranks have built monitors at different points of the program. {BUILD_EVERYWHERE}"
_PLACES: dict[str, list["Exchange"]] = defaultdict(list)
"""By name, this process's exchanges in order. The n-th of a name connects to the n-th on the other ranks."""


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
    idle: int = 0
    """How many steps had neither a training forward pass nor an update."""
    resumed: int = 0
    """A digest of the alerts' state, if one was loaded."""
    joined: int = 0
    """Under `DDP.join()`, the collectives so far. A rank that has run out of batches makes them without steps."""


class Merged(NamedTuple):
    """What an exchange gives beside the reduced vectors."""

    ranks: list[float]
    ties: list[float]
    """These two are for the elements that were named as `argmax`."""
    is_late: bool = False
    """Whether some rank's step raised."""
    resumed_alike: bool = True


class OutOfStep(Exception):
    """The ranks can exchange nothing more. The message says why, and what to do."""


class Mismatch(Exception):
    """The ranks' buffers differ, so this exchange is lost. The next may succeed."""


class Declined(Exception):
    """Some rank has gone on without this exchange between samples."""


class _Extreme(NamedTuple):
    value: int
    rank: int


class _Part(NamedTuple):
    """What some ranks have between them."""

    least: dict[str, _Extreme]
    most: dict[str, _Extreme]
    numbers: bytearray
    """float64 [sums | maxima | ranks | ties]. They mean something only if the labels are `alike`."""

    def alike(self, *fields: str) -> bool:
        return all(self.least[name].value == self.most[name].value for name in fields)


def digest(value: object) -> int:
    """The same number above 0 on every rank that has the same value."""
    return zlib.crc32(repr(value).encode()) + 1


class Exchange:
    """With one rank it does nothing. Our thread calls `connect`, `gather` and `reduce`, which wait without a limit.

    Attributes:
        attempt: A random name that rank 0 draws. The others have it once they are connected.
        failure: Why the ranks can exchange nothing more.
        has_stepped: For the owner to set. One that has stepped without the others being there was this rank's own.
        resumes: For the owner to count. After each, a step's number may come again.
        lines: The lines of the program on which the ranks built their monitors.
        waiting_since: While our thread waits for other ranks, the `time.monotonic()` at which it began to.
    """

    def __init__(self) -> None:
        is_real = dist.is_available() and dist.is_initialized() and dist.get_backend() != "fake"
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if is_real else (0, 1)
        self.failure: str | None = None
        self.waiting_since: float | None = None
        self.is_connected = self.world == 1
        self._tree: Tree | None = None
        self._store: Any = None
        self.attempt = "" if self.rank else os.urandom(8).hex()
        self.has_stepped, self.resumes = False, 0
        self.lines: set[str] = set()

    def prepare(self, name: str) -> None:
        """On the training thread, while the job's group exists. Monitors that give the same name find each other."""
        self._store, self._origin = default_store(), (calling_line(), collectives_so_far())
        for other in [other for other in _PLACES[name] if other._was_alone(self._origin[0])]:
            other.fail(_APART if other.is_connected else other.reason_if_alone())
            _PLACES[name].remove(other)
        self._tree = Tree(self._store, f"{name}/{len(_PLACES[name])}", self.rank, self.world)
        _PLACES[name].append(self)

    def connect(self) -> None:
        """Meet the other ranks. Once this returns, all are connected."""
        assert self._tree is not None
        self.waiting_since = time.monotonic()
        try:
            self._tree.connect()
        except Exception as error:
            self._stop(f"rank {self.rank} could not connect to the others ({described(error):.200})")

        def merge(ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> tuple[Any, ...]:
            return ours[0], ours[1] | theirs[1], ours[2] if ours[2] == theirs[2] else None

        own = self.attempt, {self._origin[0]}, self._origin[1]
        attempt, self.lines, collectives = self._all_reduce(own, merge, Label(SET_UP))
        if len(self.lines) > 1 and collectives is None:
            self._stop(_APART)
        self.attempt, self.is_connected = attempt, True

    def reason_if_alone(self) -> str:
        """Why this rank stops, if it has waited for the others in vain."""
        if self.is_connected:
            return f"rank {self.rank} ended a sampled step that other ranks did not end in time. {_EVERY_STEP}"
        return f"rank {self.rank} found no monitor on some other rank. {BUILD_EVERYWHERE}"

    def gather(self, key: int, value: Any) -> dict[int, Any]:
        """For each key that some rank gives, the value of one such rank."""
        return self._all_reduce({key: value}, lambda first, second: second | first, Label(SET_UP))

    def reduce(self, label: Label, sums: Tensor, maxima: Tensor, argmax: Sequence[int] = ()) -> Merged:
        """Reduce two float64 vectors on the host, in place. `argmax` are places in the second."""
        if self.failure:
            raise OutOfStep(self.failure)
        sizes, places = (
            (len(sums), len(maxima), len(argmax), len(argmax)),
            torch.tensor(argmax, dtype=torch.int64, device="cpu"),
        )
        extremes = {name: _Extreme(value, self.rank) for name, value in label._asdict().items()}

        def vectors(part: _Part) -> Sequence[Tensor]:
            return torch.frombuffer(part.numbers, dtype=torch.float64)[1:].split(sizes)  # it takes no empty buffer

        def merge(ours: _Part, theirs: _Part) -> _Part:
            least = {name: min(ours.least[name], theirs.least[name]) for name in extremes}
            most = {name: max(ours.most[name], theirs.most[name]) for name in extremes}
            if (merged := _Part(least, most, ours.numbers)).alike("purpose", "step", "layout"):
                _merge_into(vectors(ours), vectors(theirs), places)
            return merged

        while True:
            part = _Part(extremes, extremes, bytearray(8 * (1 + sum(sizes))))
            room = vectors(part)
            room[0][:], room[1][:], room[2][:], room[3][:] = sums, maxima, self.rank, 1
            part = self._all_reduce(part, merge, label)
            if self._is_settled(part, label):
                break
        sums[:], maxima[:], ranks, ties = vectors(part)
        return Merged(ranks.tolist(), ties.tolist(), bool(part.most["late"].value), part.alike("resumed"))

    def agree(self, step: int, latest: int) -> int:
        """The latest record on whose alerts all ranks act as a step ends. `latest` is this rank's proposal.

        The first stands. The store hears only of steps with an alert or a slow rank.
        """
        if self.world == 1 or not self.is_connected:
            return latest
        key = f"internal_metrics/acts/{self.attempt}/{self.resumes}/{step}"
        return int(self._store.compare_set(key, "", str(latest)))

    def fail(self, reason: str) -> None:
        """Stop for good, from any thread. The other ranks learn of it at once."""
        self.failure = self.failure or reason
        self.hang_up()

    def hang_up(self) -> None:
        """End our thread's wait, and tell the other ranks that we have left."""
        if self._tree is not None:
            self._tree.hang_up()

    def close(self) -> None:
        """Free the descriptors, when our thread has ended. Unlike `hang_up`, it is safe in a forked process."""
        if self._tree is not None:
            self._tree.close()
        self._tree = self._store = None  # it keeps its place, and must not keep the job's store open

    def _was_alone(self, line: str) -> bool:
        """As another monitor is built on a line: whether this one stepped alone, or took that one's partners."""
        return line in self.lines - {self._origin[0]} if self.is_connected else self.has_stepped

    def _is_settled(self, part: _Part, label: Label) -> bool:
        """False if the exchange is to be made again, without the ranks that came only to one between samples."""
        least, most = part.least, part.most
        if most["purpose"].value == BETWEEN_SAMPLES and not part.alike("purpose", "step"):
            if label.purpose == BETWEEN_SAMPLES and (not part.alike("purpose") or label.step == least["step"].value):
                raise Declined
            return False
        if reason := _out_of_step(least, most):
            self._stop(reason)
        if not least["layout"].value:
            raise Mismatch(f"rank {least['layout'].rank} could not take its part")
        if not part.alike("layout"):
            raise Mismatch(f"ranks {least['layout'].rank} and {most['layout'].rank} differ in their layers or steps")
        return True

    def _all_reduce(self, message: Any, merge: Any, label: Label) -> Any:
        assert self._tree is not None
        self.waiting_since = time.monotonic()
        try:
            return self._tree.all_reduce(message, merge)
        except Broken:
            if label.purpose == BETWEEN_SAMPLES and self._tree.stopped is None:  # the others may simply have finished
                self.hang_up()
                raise Declined from None
            where = "set-up" if label.purpose == SET_UP else f"step {label.step}"
            self._stop(f"another rank had left when rank {self.rank} came to {where}. {_EVERY_STEP}")
        finally:
            self.waiting_since = None

    def _stop(self, reason: str) -> NoReturn:
        assert self._tree is not None
        self.waiting_since = None
        self.failure = self.failure or (self._tree.stopped or Stopped(reason)).reason
        self._tree.tell(Stopped(self.failure))
        self.hang_up()
        raise OutOfStep(self.failure)


def _merge_into(ours: Sequence[Tensor], theirs: Sequence[Tensor], places: Tensor) -> None:
    (sums, maxima, ranks, ties), (their_sums, their_maxima, their_ranks, their_ties) = ours, theirs
    own, other = (values[places].nan_to_num(math.inf, neginf=-math.inf) for values in (maxima, their_maxima))
    wins, tied = other > own, other == own
    ranks[:] = torch.where(wins | (tied & (their_ranks > ranks)), their_ranks, ranks)
    ties[:] = torch.where(tied, ties + their_ties, torch.where(wins, their_ties, ties))
    sums += their_sums
    torch.maximum(maxima, their_maxima, out=maxima)


def _out_of_step(least: dict[str, _Extreme], most: dict[str, _Extreme]) -> str | None:
    differing = [name for name in Label._fields if least[name].value != most[name].value]
    if "step" in differing:
        one, other = (f"rank {end.rank} is at step {end.value}" for end in (least["step"], most["step"]))
        return f"the ranks are out of step: {one}, and {other}. {_EVERY_STEP}"
    if "joined" in differing:
        return (
            f"under DDP.join(), rank {most['joined'].rank} had fewer batches than rank {least['joined'].rank}, so "
            "their steps of one number are different steps. Give all ranks the same number of batches"
        )
    if "idle" in differing and "updates" in differing:
        return f"rank {most['idle'].rank} took a step without training, and the others did not. {_EVERY_STEP}"
    # A rank may have tried a step again, or gone on to the next. The optimizer's steps tell which, if we see them.
    is_regular = not (most["uncounted"].value or most["updates_outside"].value)
    if not is_regular and ("updates" in differing or ("uncounted" in differing and not most["updates"].value)):
        rank = most["uncounted" if most["uncounted"].value else "updates_outside"].rank
        return (
            f"rank {rank} left out a step before step {most['step'].value}, so the ranks' steps differ. {_EVERY_STEP}"
        )
    return None
