"""Trackers that are called on the training thread, as their trainer calls them: none promises to be thread-safe."""

import importlib
from typing import Any

from ..hooks.compat.trainers import trackio_counter_kept
from .scalars import ScalarSink
from .trackers import UnservedTracker, register_tracker


@register_tracker("Logger")
def _from_lightning(logger: Any) -> ScalarSink | None:
    if type(logger).__name__ == "DummyLogger":
        return None
    if not hasattr(logger, "log_metrics"):
        raise UnservedTracker("it has no log_metrics(metrics, step)")
    return ScalarSink(logger.log_metrics, type(logger).__name__, on_training_thread=True)


@register_tracker("TrackioCallback")
def _trackio(callback: Any) -> ScalarSink:
    current_run = importlib.import_module("trackio.context_vars").current_run
    run = current_run.get()

    def log(scalars: dict[str, float], step: int) -> None:
        nonlocal run
        run = current_run.get() or run  # its callback may start after ours, and ends before it
        with trackio_counter_kept(run):
            run.log({**scalars, "train/global_step": step}, step=step)

    return ScalarSink(log, "Trackio", on_training_thread=True)


@register_tracker("SwanLabCallback")
def _swanlab(callback: Any) -> ScalarSink:
    swanlab = importlib.import_module("swanlab")
    return ScalarSink(lambda scalars, step: swanlab.log(scalars, step=step), "SwanLab", on_training_thread=True)
