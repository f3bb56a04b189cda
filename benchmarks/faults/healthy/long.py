"""Healthy runs of 2,000 steps."""

import math

from ..cases import LATE_ONSET, LONG_STEPS, healthy
from ..loop import LongLoop
from ..models import mixtral, pretrained
from ..trial import Trial


@healthy(is_long=True)
def long_pretraining(trial: Trial) -> None:
    """A warm-up of 100 steps and a cosine, with a whole resume halfway."""
    loop = LongLoop(trial)
    loop.run(LATE_ONSET - 1)
    loop.resume(load_optimizer=True)
    loop.run(LONG_STEPS)


@healthy(is_long=True)
def long_moe(trial: Trial) -> None:
    """The same for Mixtral, without the resume."""
    LongLoop(trial, mixtral()).run(LONG_STEPS)


@healthy(is_long=True)
def long_fine_tuning(trial: Trial) -> None:
    """Ten epochs over batches of two rows, of 8 to 64 tokens."""
    loop = LongLoop(trial, pretrained(trial.seed), rate=5e-4)
    batches = [loop.stream.text(2, 8 + int(loop.stream.integers(57))) for _ in range(LONG_STEPS // 10)]
    loop.batch = lambda: batches[loop.step % len(batches)]
    loop.run(LONG_STEPS)


@healthy(is_long=True)
def warm_restarts(trial: Trial) -> None:
    """A cosine that begins again every 500 steps."""
    loop = LongLoop(trial)
    loop.schedule = lambda: min(loop.step / 20, 0.55 + 0.45 * math.cos(math.pi * (loop.step % 500) / 500))
    loop.run(LONG_STEPS)
