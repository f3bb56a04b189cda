"""The checkpoint to go back to."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .lines import CheckpointLine
from .load import RUN_FOLDER

_CLOCK_SLACK = 2.0  # seconds: some file systems round their times


class Checkpoint(NamedTuple):
    """Saved after `step`."""

    step: int
    path: Path | None
    """None if the run did not know where it went."""

    def is_gone(self) -> bool:
        """Whether it has been deleted, or the run file has been moved away from it."""
        return self.path is not None and not os.path.exists(self.path)

    def __str__(self) -> str:
        if self.path is None:
            return f"the one of step {self.step:,}"
        return f"{self.path.name} (step {self.step:,}{', not found now' if self.is_gone() else ''})"


def last_checkpoint(lines: Sequence[CheckpointLine], file: Path, began: float, last_good: int) -> Checkpoint | None:
    """The latest up to `last_good`, of those that still exist if any does. The run `began` at that Unix time."""
    folder = file.resolve().parent
    latest = {line.path or line.step: line for line in lines}.values()  # as last.ckpt, a path may be overwritten
    known = [Checkpoint(step, Path(os.path.normpath(folder / path)) if path else None) for step, path in latest]
    earlier = [one for one in known or _of_the_trainer(folder, began) if 0 < one.step <= last_good]
    return max(earlier, key=lambda one: (not one.is_gone(), one.step, one.path is not None), default=None)


def overwritten(lines: Sequence[CheckpointLine], last_good: int, kept: Checkpoint | None) -> str | None:
    """A sentence, if a later checkpoint has taken the place of a better one than `kept`."""
    latest = {line.path: line.step for line in lines if line.path}
    good = [
        line for line in lines if line.path and (kept.step if kept else 0) < line.step <= last_good < latest[line.path]
    ]
    if not good:
        return None
    step, path = max(reversed(good), key=lambda line: line.step)  # a file may have been renamed
    assert path is not None
    name = f"{Path(path).name} of step {step:,}"
    return f"The last good checkpoint, {name}, was overwritten by that of step {latest[path]:,}."


def trainers_checkpoints(folder: Path) -> dict[int, Path]:
    """The `checkpoint-N` folders in a Trainer's output folder, by step and in order."""
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in folder.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match and path.is_dir()))


def _of_the_trainer(folder: Path, began: float) -> list[Checkpoint]:
    """Format 1 lists no checkpoints, but the Trainer's lie beside our folder. Older ones are another run's."""
    found = trainers_checkpoints(folder.parent) if folder.name == RUN_FOLDER else {}
    return [Checkpoint(step, path) for step, path in found.items() if path.stat().st_mtime >= began - _CLOCK_SLACK]
