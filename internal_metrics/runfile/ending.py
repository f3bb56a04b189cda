"""Join the ranks' statuses into the state of the run, and find the rank at fault."""

import os
import time
import typing
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from . import wording
from .attempts import Attempt
from .status import HEARTBEAT_SECONDS, Phase, Status, read_exits, read_statuses

State = Literal["running", "finished", "interrupted", "crashed", "hung", "killed"]
_SILENT_SECONDS = 4 * HEARTBEAT_SECONDS
_ALONE_SECONDS = 3600.0  # for a run file that has been moved away from the statuses
_OWN_WORK = ("data loading", "evaluation", "saving", "compilation")


class Ending(NamedTuple):
    """How a run stands."""

    state: State | None
    """None if the file does not say."""
    text: str = ""
    status: Status | None = None
    """Of the rank at fault, or else of rank 0."""
    rank: int | None = None
    """The rank at fault, in a run that has several."""
    groups: tuple[list[Status], ...] = ()
    """The ranks by where they are, with those at fault first."""
    flight_recorder: str | None = None
    ahead: Status | None = None
    """Of a rank that went on after rank 0's last step."""

    @property
    def is_dead(self) -> bool:
        return self.state in ("crashed", "hung", "killed")

    def to_json(self) -> dict[str, Any] | None:
        """The details, if there is something to say."""
        if not self.text or self.status is None:
            return None
        return {
            "text": self.text,
            "rank": self.rank,
            **_where(self.status),
            "exception": self.status.failure and self.status.failure.model_dump(),
            "stacks": self.status.stacks,
            "ranks": [{"ranks": [each.rank for each in group], **_where(group[0])} for group in self.groups],
            "flight_recorder": self.flight_recorder,
        }


def ending_of(attempt: Attempt, folder: Path, ranks: int, written: float, *, is_over: bool = False) -> Ending:
    """`written` is the time of the run file's last line. `is_over`: whether a later attempt has followed this one."""
    statuses = read_statuses(folder, attempt.id) if attempt.id else {}
    if attempt.end is None and attempt.id is None:
        return Ending(None)
    patience = _SILENT_SECONDS if 0 in statuses else _ALONE_SECONDS
    main = attempt.end or statuses.get(0) or Status(process=attempt.process)
    if main.state == "finished" and attempt.id:  # the process may have failed since
        statuses |= read_exits(folder, attempt.id, main.step)
        main = statuses[0] if 0 in statuses and statuses[0].state in ("crashed", "interrupted") else main
    if main.state == "running":
        main = main.model_copy(update={"step": max(main.step, attempt.last_step), "time": max(main.time, written)})
    is_silent, is_alive = time.time() - main.time > patience, main.process and main.process.is_alive()
    is_over |= main.state != "running" or (is_silent if is_alive is None else not is_alive)
    if is_silent and not is_over and 0 in statuses and not main.is_overdue:
        return Ending("hung", wording.frozen(main), main)
    ending = _Ranks(statuses | {0: main}, ranks, is_over).ending()
    if ending.state == "killed" and is_alive is None and not statuses and attempt.end is None:
        return ending._replace(text=f"{ending.text} If this is a copy of its file, the run may have gone on.")
    if ending.state == "hung" and (dump := _flight_recorder(statuses.values(), attempt)):
        return ending._replace(text=f"{ending.text} torch's flight recorder has a dump: {dump}.", flight_recorder=dump)
    return ending


class _Ranks:
    def __init__(self, statuses: dict[int, Status], ranks: int, is_over: bool) -> None:
        self.main, self.all = statuses[0], [statuses[rank] for rank in sorted(statuses)]
        self.ranks, self.is_over = max(ranks, len(statuses)), is_over
        running = [each for each in self.all if each.state == "running"]
        self.silent = [each for each in running if each.place is None]
        self.waiting = [each for each in running if each.waited is not None]
        # An exception that the script has not got past counts once the process is gone.
        self.failed = [each for each in self.all if each.state == "crashed" or (is_over and _has_just_raised(each))]
        if self.main.state == "finished":  # other ranks may have work of their own left
            self.waiting = [
                each for each in self.waiting if each.place and (each.place.in_step or each.place.collective)
            ]

    def ending(self) -> Ending:
        peers = {each.failure.peer for each in self.failed if each.failure}
        if own := [each for each in self.failed if not (each.failure and each.failure.peer)]:
            return self._one("crashed", min(own, key=lambda each: each.time))
        gone = [each for each in self.silent if each.process and each.process.is_alive() is False]
        if gone and self.waiting and not self.is_over:
            return self._killed(gone)
        ended_overdue = any(each.is_overdue for each in self.all if each.state in ("crashed", "interrupted"))
        if "timeout" in peers or ended_overdue or (self.waiting and all(each.is_overdue for each in self.waiting)):
            return self._apart("hung")
        if interrupted := [each for each in self.all if each.state == "interrupted"]:
            return self._one("interrupted", interrupted[0])
        if peers and any(each.state == "finished" for each in self.all):
            return self._apart("crashed")
        if peers and not self.silent:
            return self._one("crashed", min(self.failed, key=lambda each: each.time))
        if peers:
            return self._killed(self.silent)
        if self.main.state == "finished":
            furthest = max(self.all, key=lambda each: each.step)
            return Ending("finished", status=self.main, ahead=furthest if furthest.step > self.main.step else None)
        if self.is_over:
            return self._killed([])
        return Ending("running", wording.late(self.main), self.main)

    def _one(self, state: State, status: Status) -> Ending:
        is_at_fault = self.ranks > 1 and state == "crashed" and not (status.failure and status.failure.peer)
        rank = status.rank if is_at_fault else None
        return Ending(state, wording.raised(state, status, rank), status, rank)

    def _killed(self, suspects: list[Status]) -> Ending:
        """A launcher ends the other ranks when one has died, so many silent ranks say nothing of which was first."""
        first = suspects if len(suspects) <= max(1, self.ranks // 4) else []
        groups = self._groups([each for each in self.all if each.place])
        text = wording.killed(self.main, first, groups, self.ranks)
        return Ending("killed", text, self.main, first[0].rank if first else None, groups)

    def _apart(self, state: State) -> Ending:
        groups = self._groups(self.all)
        first = groups[0][0]
        rank = first.rank if len(groups) > 1 else None
        return Ending(state, wording.apart(state, groups, self.ranks), first, rank, groups)

    def _groups(self, statuses: list[Status]) -> tuple[list[Status], ...]:
        alike = defaultdict(list)
        for each in statuses:
            is_silent = each.state == "running" and each.place is None
            alike[None if is_silent else (each.step, each.place and each.place.model_dump_json())].append(each)
        return tuple(sorted(alike.values(), key=_suspicion))


def _has_just_raised(status: Status) -> bool:
    return status.state == "running" and status.failure is not None and status.waited is None


def _suspicion(group: list[Status]) -> tuple[Any, ...]:
    """First come ranks that wait for no other, then the fewest, and then those that are furthest behind."""
    status, place = group[0], group[0].place
    if place is None:
        return (0,)
    waits = bool(place.collective or place.phase == "backward" or (status.failure and status.failure.peer))
    is_busy = place.phase in _OWN_WORK and not waits
    return 1, not is_busy, len(group), waits, status.step, place.in_step, typing.get_args(Phase).index(place.phase)


def _where(status: Status) -> dict[str, Any]:
    place = status.place.model_dump(exclude={"in_step"}) if status.place else {}
    return {"step": status.step + bool(status.place and status.place.in_step), "steps_done": status.step, **place}


def _flight_recorder(statuses: Iterable[Status], attempt: Attempt) -> str | None:
    """A dump that is not an earlier job's."""
    began = attempt.process.started if attempt.process else 0.0
    paths = (status.flight_recorder for status in statuses if status.flight_recorder)
    return min((path for path in paths if os.path.isfile(path) and os.path.getmtime(path) >= began), default=None)
