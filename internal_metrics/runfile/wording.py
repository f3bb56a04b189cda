"""The sentences that say how a run has ended, or where it waits."""

import math
import time
from collections.abc import Sequence

from ..units import duration, size
from .status import Failure, Memory, Status

_PHASES = {"forward": "the forward pass", "optimizer step": "the optimizer step"}
_MOST_NAMED = 4
_MOST_CHARACTERS = 300
_UNUSUAL = 1.25
_NEARLY_FULL = 0.1


def raised(state: str, status: Status, rank: int | None) -> str:
    """A run that crashed, or was interrupted."""
    lead = f"{state.capitalize()} {_when(status)}" + ("" if rank is None else f" on rank {rank}") + _place(status)
    if (failure := status.failure) is None:
        return f"{lead}." if state != "crashed" else f"{lead}, of an exception that the file does not name."
    sentences = [f"{lead}: {_exception(failure)}."]
    if failure.peer:
        sentences.append("That only says that another rank had gone, whose status is not beside the run file.")
    elif state == "crashed":
        sentences += filter(None, [_holders(failure.memory) if failure.memory else None, _batch(failure)])
    return " ".join(sentences)


def apart(state: str, groups: Sequence[list[Status]], ranks: int) -> str:
    """A hang, or a crash because some rank had finished. The first group is at fault."""
    everyone = [status for group in groups for status in group]
    longest = max(everyone, key=lambda status: status.waited or 0.0)
    lead = state.capitalize()
    if state == "hung" and longest.waited:
        lead += f" for {duration(longest.waited)}"
        lead += f", where a step takes {duration(longest.usual)}" if longest.usual else ""
    text = f"{lead}: {_places(groups, ranks)}."
    if own := next((status for status in everyone if status.failure and status.state == "running"), None):
        assert own.failure is not None
        text += "" if own.failure.peer else f" Rank {own.rank} had raised {_exception(own.failure)}, and gone on."
    return text + _unheard(len(everyone), ranks)


def killed(main: Status, first: Sequence[Status], groups: Sequence[list[Status]], ranks: int) -> str:
    """A run that ended without a word. `first` are the ranks that went before the others."""
    text = f"Killed after step {main.step:,}" if main.step else "Killed in step 1"
    who = f"{_named(first)} ended" if first else "the process ended" if ranks == 1 else "it ended"
    text += f": {who} without a word, as on SIGKILL, SIGTERM or a crash in native code."
    if groups:
        text += f" Meanwhile {_places(groups, ranks, is_complete=not first)}."
    if main.host_memory and main.host_room is not None and main.host_room < _NEARLY_FULL * main.host_memory:
        text += f" Host memory was nearly full: {size(main.host_memory)} in use, and {size(main.host_room)} left."
    return text


def frozen(main: Status) -> str:
    """A process that is there, but whose threads do not run."""
    return (
        f"Hung after step {main.step:,}: the process has not answered for {duration(time.time() - main.time)}. It is "
        "stopped, or native code holds the GIL."
    )


def late(main: Status) -> str:
    """A run that is at work, but on something else than steps."""
    return f"No step has ended for {duration(main.waited)}: it is {_when(main)}{_place(main)}." if main.waited else ""


def _places(groups: Sequence[list[Status]], ranks: int, *, is_complete: bool = True) -> str:
    first, *others = groups
    if not others and is_complete:
        who = "it" if ranks == 1 else "all ranks" if len(first) == ranks else _named(first)
        return f"{who} stopped {_when(first[0])}{_place(first[0])}"
    others = sorted(others, key=len, reverse=True)
    parts = [f"{_named(first)} {_did(first[0])}"]
    parts += [f"{_named(group)} {_did(group[0])}" for group in reversed(others[1:_MOST_NAMED])]
    if others:
        status, who = others[0][0], "the others" if len(others) <= _MOST_NAMED else "most others"
        verb = "failed" if status.failure and status.failure.peer == "lost" and not status.is_overdue else "wait"
        where = _place(status).removeprefix(",")
        parts.append(f"and {who} {verb}{where}, {_when(status)}" if status.place else f"and {who} {_did(status)}")
    return ", ".join(parts) if len(parts) <= 2 else "; ".join(parts)


def _did(status: Status) -> str:
    if status.state == "finished":
        return f"stopped {_when(status)}, having left the training loop"
    if status.place is None:
        return "gave no sign, as if frozen or killed"
    return f"stopped {_when(status)}{_place(status)}"


def _when(status: Status) -> str:
    if status.place is not None and status.place.in_step:
        return f"in step {status.step + 1:,}"
    return f"after step {status.step:,}" if status.step else "before step 1"


def _place(status: Status) -> str:
    if (place := status.place) is None:
        return ""
    parts = [] if place.phase in ("step", "between steps") else [f"in {_PHASES.get(place.phase, place.phase)}"]
    if place.phase == "data loading" and not place.in_step:
        parts = [f"in data loading for step {status.step + 1:,}"]
    parts += [f"in {name}" for name in (place.module, place.collective) if name]
    return "".join(f", {part}" for part in parts) + (f" (at {place.line})" if place.line else "")


def _named(statuses: Sequence[Status]) -> str:
    numbers = [str(status.rank) for status in statuses[:_MOST_NAMED]]
    more = f" and {len(statuses) - _MOST_NAMED:,} more" if len(statuses) > _MOST_NAMED else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}{more}"


def _unheard(heard: int, ranks: int) -> str:
    if heard >= ranks:
        return ""
    return f" Only {heard:,} of {ranks:,} ranks have a status here. Give all a JsonlSink in a folder that they share."


def _exception(failure: Failure) -> str:
    """A DataLoader's worker wraps its traceback around the message."""
    lines = failure.text.strip().splitlines() or [""]
    text = lines[-1].removeprefix(f"{failure.type}: ") if "Original Traceback" in failure.text else " ".join(lines)
    text = text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]} [...]"
    return f"{failure.type}: {text}".removesuffix(".") if text else failure.type


def _holders(memory: Memory) -> str:
    rest = max(0, memory.used - memory.weights - memory.gradients - memory.optimizer)
    text = (
        f"Of {size(memory.used)} in use on {memory.device}, weights held {size(memory.weights)}, gradients "
        f"{size(memory.gradients)}, optimizer state {size(memory.optimizer)}, and the rest, such as activations, "
        f"{size(rest)}."
    )
    if memory.reserved and memory.reserved > _UNUSUAL * memory.used:
        text += f" Another {size(memory.reserved - memory.used)} was reserved but free, so memory was fragmented."
    return text


def _batch(failure: Failure) -> str | None:
    shape, usual, largest = failure.batch, failure.usual_batch, failure.largest_batch
    if shape is None:
        return None
    if usual is None or shape == usual:
        return f"The batch had the {'usual ' * bool(usual)}shape {shape}."
    text = f"The batch had the shape {shape}, where {usual} is usual"
    if math.prod(shape) > _UNUSUAL * math.prod(usual):
        text += ": it was unusually large"
        text += ", and the largest so far" if largest and math.prod(shape) > math.prod(largest) else ""
    return f"{text}."
