"""What `transformers.Trainer` or Lightning does without an event, and the trackers' runs."""

import contextlib
from collections.abc import Iterator
from typing import Any


def output_folder(trainer: Any) -> str:
    """Where its checkpoints go. Each trial of a hyperparameter search has a folder of its own."""
    return trainer._get_output_dir(getattr(trainer, "_trial", None))


def loop_methods(trainer: Any, *, stock_loop: bool) -> list[tuple[Any, str]]:
    """The methods that the training loop calls after `on_train_begin`. An exception that leaves one ends the run."""
    handler = trainer.callback_handler
    if stock_loop and hasattr(trainer, "_run_epoch"):
        names, event = ["_run_epoch", "_finalize_training", "_evaluate"], "on_epoch_begin"
    else:
        names = ["training_step", "get_batch_samples", "_maybe_log_save_evaluate", "_evaluate"]
        event = "call_event"
    return [*((trainer, name) for name in names if hasattr(trainer, name)), (handler, event)]


@contextlib.contextmanager
def trackio_counter_kept(run: Any) -> Iterator[None]:
    """Trackio numbers the trainer's rows from the last step that anyone logged. Keep ours from moving them."""
    counter = getattr(run, "_next_step", None)
    try:
        yield
    finally:
        if counter is not None:
            run._next_step = counter


def skip_lightning_checkpoints(trainer: Any) -> None:
    """Make Lightning's checkpoint callbacks take the current step for saved."""
    for callback in trainer.checkpoint_callbacks:
        callback._last_global_step_saved = trainer.global_step
