"""Find a run file, and load it."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..record import Columns, StepRecord
from ..steps import Step
from .history import History
from .lines import FIRST_LINE_BYTES, FORMAT, HistoryLine, RecordLine, WindowLine
from .reader import Entry, Part, RunReader

RUN_FOLDER = "internal_metrics"
"""Where the callbacks put run files, inside the trainer's output folder."""
_LAST_TIME = re.compile(rb'"time":(\d+\.?\d*)}\s*$')


def load_run(path: str | os.PathLike[str]) -> list[StepRecord]:
    """Read a run's records, in order and with each step once. The run may still be going.

    Args:
        path: A run file, or a folder for its newest run: a `JsonlSink`'s folder or a trainer's output folder.

    Example:
        `[(record["step"], record["scalars"]["grad_norm/total"]) for record in load_run("out")]`
    """
    records: list[StepRecord] = []
    history = History()
    for line in _read(path, "records", "history"):
        if isinstance(line, HistoryLine):
            history.add(line.columns)
        elif isinstance(line, RecordLine):
            records.append(line.record)
    before = 0
    for record in records:
        record["history"], before = history.columns(before, record["step"]), record["step"]
    return records


def load_history(path: str | os.PathLike[str]) -> Columns:
    """Read the history of every step of a run, in order and with each step once. The run may still be going.

    Args:
        path: A run file, or a folder for its newest run: a `JsonlSink`'s folder or a trainer's output folder.

    Returns:
        Lists of equal length by name: "step", "loss", "lr" and so on. A value is NaN where a step has none. A run
        without a history gives `{"step": []}`.

    Example:
        `pandas.DataFrame(load_history("out")).plot(x="step", y="loss")`
    """
    history = History()
    for line in _read(path, "history"):
        if isinstance(line, HistoryLine):
            history.add(line.columns)
    return history.columns()


def load_windows(path: str | os.PathLike[str]) -> dict[int, Step]:
    """The steps whose per-block values a run kept, in order, by their numbers. `path` is as for `load_run`."""
    windows = (line for line in _read(path, "windows") if isinstance(line, WindowLine))
    return dict(sorted({step.number: step for window in windows for step in window.steps}.items()))


def _read(path: str | os.PathLike[str], *parts: Part) -> Iterator[Entry]:
    reader = RunReader(find_run(path))
    yield from reader.read(*parts) if "records" in parts else reader.lines(*parts)
    if damage := reader.damage():
        warnings.warn(f"internal-metrics: {damage}.", stacklevel=3)


def find_run(path: str | os.PathLike[str]) -> Path:
    """`path` if it is a file; else the run written last in that folder, or in its `internal_metrics` folder."""
    path = Path(path).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        raise FileNotFoundError(f"{path} does not exist. Give a run file, or the folder that holds it.")
    if files := run_files(path):
        return files[0]
    raise FileNotFoundError(
        f"{path} holds no run file. Give a JsonlSink's folder, or a trainer's <output_dir>/internal_metrics."
    )


def run_files(folder: Path) -> list[Path]:
    """The run files in a folder, and then those in its `internal_metrics` folder, each with the last written first."""
    files: list[Path] = []
    for place in (folder, folder / RUN_FOLDER):
        found = [file for file in place.glob("*.jsonl") if file.is_file() and is_run_file(file)]
        files += sorted(found, key=lambda file: (last_written(file), file.name), reverse=True)
    return files


def is_run_file(path: Path) -> bool:
    """Whether a file starts with a header, of any version."""
    with path.open("rb") as file:
        return FORMAT.encode() in file.readline(FIRST_LINE_BYTES)


def last_written(path: Path) -> float:
    """By the file's own last line where that is whole, since copying a folder changes modification times."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 64))
        stated = _LAST_TIME.search(file.read())
    return float(stated[1]) if stated else path.stat().st_mtime
