"""Which paths are logs, and which reader each needs."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..checkpoints import trainers_checkpoints
from .events import read_events
from .table import read_table
from .trainer_state import STATE_FILE, read_trainer_state
from .values import Log, Value

_TABLES = (".csv", ".tsv", ".tab", ".txt", ".csv.gz", ".tsv.gz", ".xlsx", ".xls")
_EVENTS = "*tfevents*"
_EVALUATION = re.compile(r"(^|_)(val|valid|validation|eval)$")  # as Keras and `add_scalars` name their folders


def is_log(file: Path) -> bool:
    """By its name."""
    return file.name.lower().endswith((*_TABLES, ".json")) or file.match(_EVENTS)


def logs_in(folder: Path, depth: int) -> list[Path]:
    """One for each run in a folder, or below it. A checkpoint's log ends with the checkpoint, so it comes last."""
    for name in (STATE_FILE, "metrics.csv"):
        if (folder / name).is_file():
            return [folder / name]
    saved = [path / STATE_FILE for path in trainers_checkpoints(folder).values() if (path / STATE_FILE).is_file()]
    if saved:
        return [folder] if any(folder.glob(_EVENTS)) or any(folder.glob(f"runs/*/{_EVENTS}")) else saved[-1:]
    inside = sorted(inner for inner in folder.glob("[!.]*") if inner.is_dir()) if depth else []
    below = [log for inner in inside if not _EVALUATION.search(inner.name) for log in logs_in(inner, depth - 1)]
    tables = (file for file in folder.glob("*.[ct]sv") if file.is_file())
    return [folder] * any(folder.glob(_EVENTS)) + below or sorted(tables)


def reader_of(path: Path) -> Callable[[Log], Iterator[Value]]:
    """For a path that `is_log` or `logs_in` has given."""
    if path.is_dir() or path.match(_EVENTS):
        return read_events
    return read_trainer_state if path.suffix.lower() == ".json" else read_table
