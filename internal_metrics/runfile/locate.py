"""From the paths that a user gives to run files, with what was chosen and what was skipped."""

import os
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from ..dashboard import natural_order
from .load import RUN_FOLDER, find_run, is_run_file, last_written, run_files
from .logs import convert, is_log, logs_in

_DEEPEST = 3  # as in sweep/lr-3e-4/lightning_logs/version_0
_MOST_NAMED = 5


class Located(NamedTuple):
    """A run, under a name that tells it from the others."""

    name: str
    file: Path | None
    """None for a folder whose run has written nothing yet."""
    skipped: Sequence[Path] = ()
    """The other run files in its folder."""
    log: Path | None = None
    """Another tool's log, of which `file` is a temporary translation."""

    def source(self) -> str:
        """The file, its time and the skipped ones, in words. It has no folder names, since pages get shared."""
        if self.file is None:
            return "a folder without a run file"
        text = f"{(self.log or self.file).name}, last written {_time(self.file)}"
        if self.skipped:
            text += f"; skipped {_listed([f'{file.name} ({_time(file)})' for file in self.skipped])}"
        return text


def locate(path: str | os.PathLike[str], *, with_logs: bool = True) -> Located:
    """One run: a file, the newest in a run's folder, or the only run below a folder."""
    found = [run for run in locate_all([path], with_logs=with_logs) if run.file]
    if len(found) > 1:
        fix = "Give one of them" if len({run.log or run.file for run in found}) > 1 else "`report` shows them all"
        raise ValueError(f"{path} holds several runs: {_listed([run.name for run in found])}. {fix}.")
    return found[0]


def locate_all(paths: Sequence[str | os.PathLike[str]], *, with_logs: bool = True) -> list[Located]:
    """Each run once. A path is a run file, a log, a run's folder, or a folder of runs. At least one has a file."""
    if not paths:
        raise ValueError("No run was given. Give a run file, or the folder that holds it.")
    given = [Path(os.path.abspath(Path(path).expanduser())) for path in paths]
    found: dict[Path, tuple[Path, list[Path]]] = {}
    logs: list[Path] = []
    for path in given:
        runs = (_runs_in(path, _DEEPEST) or [path]) if path.is_dir() else [find_run(path)]
        if with_logs and (own := _logs_at(path, runs)):
            logs += own
            continue
        for run in runs:
            files = run_files(run) if run.is_dir() else [run]
            found.setdefault((files[0] if files else run).resolve(), (run, files))
    if not logs and not any(files for _, files in found.values()):
        find_run(given[0])  # raises, with what to give instead
    logs = list(dict.fromkeys(logs))
    names = _names([*(run for run, _ in found.values()), *(_named_after(log) for log in logs)])
    return [
        Located(name, files[0], files[1:] + (_unreadable(files[0].parent, files) if run.is_dir() else []))
        if files
        else Located(name, None)
        for name, (run, files) in zip(names, found.values(), strict=False)
    ] + _converted(dict(zip(logs, names[len(found) :], strict=True)), given)


def _logs_at(path: Path, runs: list[Path]) -> list[Path]:
    """Only where there is no run file, which says far more."""
    if path.is_dir():
        return [] if any(map(run_files, runs)) else logs_in(path, _DEEPEST)
    return [path] if is_log(path) and not is_run_file(path) else []


def _named_after(log: Path) -> Path:
    return log.parent if log.name in ("trainer_state.json", "metrics.csv") else log


def _converted(names: dict[Path, str], given: list[Path]) -> list[Located]:
    """Of the logs that were found in a folder, some may be of something else, such as a validation."""
    found, refusal = list[Located](), None
    for log, name in names.items():
        try:
            found += [Located(run or name, file, log=log) for run, file in convert(log).items()]
        except ValueError as error:
            if log in given and log.is_file():
                raise
            refusal = refusal or error
    if refusal and not found:
        raise refusal
    return found


def _runs_in(folder: Path, depth: int) -> list[Path]:
    if run_files(folder):
        return [folder]
    inside = sorted(folder.glob("[!.]*"), key=lambda inner: natural_order(inner.name)) if depth else []
    readable = (inner for inner in inside if inner.is_dir() and os.access(inner, os.R_OK | os.X_OK))
    below = [run for inner in readable for run in _runs_in(inner, depth - 1)]
    return below or ([folder] if (folder / RUN_FOLDER).is_dir() else [])


def _unreadable(folder: Path, files: list[Path]) -> list[Path]:
    """Those that are named like a run file and have no header. One may be the latest run's."""
    return sorted(other for other in folder.glob("run-*.jsonl") if other not in files and other.is_file())


def _names(paths: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [[part for part in path.parts if part != RUN_FOLDER] for path in paths]
    for length in range(1, max(map(len, parts)) + 1):
        names = ["/".join(path[-length:]).removesuffix(".jsonl") for path in parts]
        if len(set(names)) == len(names):
            return names
    return [str(path) for path in paths]


def _time(file: Path) -> str:
    return f"{datetime.fromtimestamp(last_written(file), timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
