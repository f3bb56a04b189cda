"""Faults that cost time."""

import time

import torch
import transformers

from ..cases import ANYWHERE, ONSET, WHOLE_RUN, planted
from ..data import LENGTH, Stream, examples
from ..loop import EARLY_FAULT_STEPS, RATE, Loop, trainer
from ..models import decoder
from ..trial import Trial


@planted("slowdown", WHOLE_RUN)
def device_throttles(trial: Trial) -> None:
    """The forward pass slows, so that a step takes three times as long."""
    loop = Loop(trial)
    loop.model.model.norm.register_forward_hook(lambda *_: loop.wait())
    loop.run()


@planted("recompile", ANYWHERE)
def shapes_begin_to_vary(trial: Trial) -> None:
    """A compiled norm with static shapes begins to get rows of four lengths."""
    loop = Loop(trial)
    trial.cleanup.callback(torch.compiler.reset)
    norm = loop.model.model.norm
    norm.forward = torch.compile(norm.forward, backend="eager", dynamic=False)
    loop.run_to_onset()
    loop.batch = lambda: loop.stream.text(length=LENGTH - 1 - (loop.step - ONSET) % 4)
    loop.run()


@planted("data_stall", WHOLE_RUN)
def loader_slows(trial: Trial) -> None:
    """The loader begins to take twice as long as the step."""
    loop = Loop(trial)
    loop.batch = lambda: loop.wait() or loop.stream.text()
    loop.run()


@planted("data_stall", WHOLE_RUN, onset=1)
def slow_collator(trial: Trial) -> None:
    """Trainer: the collator takes 0.25 s for each batch."""

    def collate(rows):
        time.sleep(0.25)
        return transformers.default_data_collator(rows)

    rows = examples(Stream(trial.seed).text(rows=400))
    trainer(trial, decoder(), rows, collate, learning_rate=RATE, max_steps=EARLY_FAULT_STEPS).train()
