"""Promise 4 at every place: whichever of our functions raises, training goes on as if we were not there."""

import contextlib
import random
import warnings

import pytest
import torch

from internal_metrics import Monitor
from internal_metrics.sinks import JsonlSink

from .injection import Injector, left_behind
from .toys import BareMoe, Nano, tokens

SEED = 0


class Loop:
    """Its steps have accumulation, clipping and a logged number."""

    around_passes = contextlib.nullcontext

    def __init__(self, wrap=lambda model: model):
        self.model = Nano(layers=1, width=8, mlp=lambda width: BareMoe(width, experts=2))
        self.forward, self.optimizer = wrap(self.model), torch.optim.AdamW(self.model.parameters(), 1e-3)

    def step(self, monitor=None, seed=0):
        with monitor.step() if monitor else contextlib.nullcontext():
            with self.around_passes():
                loss = self.forward(tokens(2, 4, seed)).square().mean()
                loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            self.optimizer.step()
            self.optimizer.zero_grad()
            if monitor:
                monitor.log("loss", loss)
                monitor.log_from_trainer({"grad_norm": norm, "reward": 1.0})

    def monitor(self, **fields):
        return Monitor(self.forward, optimizer=self.optimizer, preset="full", **fields)

    def has_the_weights_of(self, other):
        return all(map(torch.equal, self.model.parameters(), other.model.parameters()))


def short_run(loop, injector, steps, seed=0, **fields):
    """The set-up, a sampled step, perhaps others, a checkpoint, and the end."""
    with injector.watching(), injector.arm(), loop.monitor(**fields) as monitor:
        for _ in range(steps):
            loop.step(monitor, seed)
        monitor.state_dict()


def steps_that_reach(injector, make_loop, **fields):
    """For each place, how many steps a run needs to get there."""
    needed = {}
    for steps in (1, 2):
        short_run(make_loop(), injector, steps, **fields)
        needed = dict.fromkeys(injector.places, steps) | needed
    return needed


def shuffled(places):
    return random.Random(SEED).sample(sorted(places), len(places))


@pytest.mark.slow
@pytest.mark.filterwarnings("error", "ignore::pytest.PytestUnraisableExceptionWarning")  # a file whose closing fails
def test_eager_training_keeps_the_bare_runs_weights(tmp_path, notices_as_errors):
    injector, fired, failures = Injector(), 0, []
    needed = steps_that_reach(injector, Loop, sinks=[JsonlSink(tmp_path)])
    bare = {1: Loop(), 2: Loop()}
    bare[1].step(), bare[2].step(), bare[2].step()
    for place in shuffled(needed):
        loop = Loop()
        injector.aim_at(place)
        try:
            short_run(loop, injector, needed[place], sinks=[JsonlSink(tmp_path)])
        except Exception as error:
            failures.append(f"{place} raised {error!r}")
            continue
        if not loop.has_the_weights_of(bare[needed[place]]) or left_behind():
            failures.append(f"{place} changed the run: {left_behind()}")
        fired += injector.fired
    assert not failures, "\n".join(failures)
    assert len(notices_as_errors) > 0.9 * fired
    notices_as_errors.clear()
    assert fired > max(600, 0.9 * len(injector.places))


@pytest.mark.slow
def test_compiled_training_finishes():
    """Only the forward and backward passes differ from eager mode. A new monitor for each place would compile anew."""
    torch.compiler.reset()
    loop = Loop(lambda model: torch.compile(model, backend="aot_eager"))
    loop.model.transformer.h[0].mlp = torch.nn.Linear(8, 8)
    injector, fired = Injector(), 0
    with warnings.catch_warnings(), loop.monitor(interval=2) as monitor:
        warnings.simplefilter("ignore")
        for _ in range(4):
            loop.step(monitor)
        loop.around_passes = injector.arm
        loop.step(monitor), loop.step(monitor)
        for place in shuffled(injector.places):
            injector.aim_at(place)
            for _ in range(2):
                monitor._run.parts.collector.metrics.failures.disabled.clear()  # so that every place is reached again
                loop.step(monitor)
            assert (left_behind(), monitor._run.exchange.failure) == ([], None), place
            fired += injector.fired
    assert fired > max(60, 0.8 * len(injector.places))
    assert all(parameter.isfinite().all() for parameter in loop.model.parameters())
