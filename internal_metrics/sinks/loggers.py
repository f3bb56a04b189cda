"""Trackers that are called on the training thread, as their trainer calls them: none promises to be thread-safe."""

import importlib
from typing import Any

from ..compat.trainers import trackio_counter_kept
from .base import UnservedTracker
from .scalars import ScalarSink


def from_lightning(logger: Any) -> ScalarSink | None:
    if type(logger).__name__ == "DummyLogger":
        return None
    if not hasattr(logger, "log_metrics"):
        raise UnservedTracker("it has no log_metrics(metrics, step)")
    return ScalarSink(logger.log_metrics, type(logger).__name__, on_training_thread=True)


def trackio(callback: Any) -> ScalarSink:
    current_run = importlib.import_module("trackio.context_vars").current_run
    run = current_run.get()

    def log(scalars: dict[str, float], step: int) -> None:
        nonlocal run
        run = current_run.get() or run  # its callback may start after ours, and ends before it
        with trackio_counter_kept(run):
            run.log({**scalars, "train/global_step": step}, step=step)

    return ScalarSink(log, "Trackio", on_training_thread=True)


def swanlab(callback: Any) -> ScalarSink:
    log = importlib.import_module("swanlab").log
    return ScalarSink(lambda scalars, step: log(scalars, step=step), "SwanLab", on_training_thread=True)
