"""What torchtitan's trainer does not offer."""

from typing import Any

SAVE_DECISION = "_should_save"
"""The method of its checkpoint manager that says, from `(step, last_step)`, whether to save."""


def checkpoint_folder(checkpointer: Any, step: int) -> str | None:
    """Where a step's checkpoint is, if checkpoints are on."""
    return checkpointer._create_checkpoint_id(step) if checkpointer.enable else None


def loggers_in(logger: Any) -> list[Any]:
    """The loggers behind its container. A rank that logs nothing has a bare `BaseLogger`."""
    if hasattr(logger, "_loggers"):
        return list(logger._loggers)
    return [] if type(logger).__name__ == "BaseLogger" else [logger]
