"""Read the `log_history` of a transformers Trainer."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ..unchecked import MONITOR
from .values import Log, Value, role_of

STATE_FILE = "trainer_state.json"
_CHUNK = 1 << 20
_HISTORY, _BETWEEN = re.compile(r'"log_history"\s*:\s*\['), re.compile(r"[\s,]*")


def read_trainer_state(log: Log) -> Iterator[Value]:
    """`train_loss` is the mean of the whole run, which the Trainer logs as it ends."""
    if log.path.parent.name.startswith("checkpoint-"):
        log.remarks["checkpoint"] = f"the steps after {log.path.parent.name}"
    with log.path.open(encoding="utf-8-sig", errors="replace") as file:
        for entry in _entries(file, log):
            log.names.update(entry)
            for name, value in entry.items():
                if role_of(name) and name != "train_loss":
                    with contextlib.suppress(TypeError, ValueError, KeyError, OverflowError):
                        yield "", name, int(entry["step"]), float(value)


def _entries(file: TextIO, log: Log) -> Iterator[dict[str, Any]]:
    """One at a time, for flat memory. Streaming parsers refuse the bare NaN that the Trainer writes."""
    text, decode = file.read(_CHUNK), json.JSONDecoder().raw_decode
    if (start := _HISTORY.search(text)) is None:
        raise ValueError(
            f'{log.path} has no "log_history". Give a Trainer\'s {STATE_FILE} in UTF-8, a CSV or a run file.'
        )
    at = start.end()
    while True:
        if len(text) - at < _CHUNK // 2 and (more := file.read(_CHUNK)):
            text, at = text[at:] + more, 0
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]", at):
            return
        try:
            entry, at = decode(text, at)
        except (ValueError, RecursionError):
            log.remarks[MONITOR] = f"the end of {log.path.name}, which is cut short or damaged"
            return
        if isinstance(entry, dict):
            yield entry
