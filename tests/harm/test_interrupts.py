"""Ctrl-C, or a signal handler's exception, wherever Python can raise it inside our code."""

import copy
import json
import random
import signal
import subprocess
import sys
import threading

import pytest
import torch

from internal_metrics import load_history
from internal_metrics.sinks import JsonlSink

from ..injection import PACKAGE
from ..test_injection import Loop
from .support import traces_of_us

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics")


class Preempted(Exception):
    pass


def preempt(*_):
    raise Preempted


def interrupt(*_):
    raise KeyboardInterrupt


class Interrupter:
    """Python handles a signal as a function begins, and after a call of C. Each such place is one `target`."""

    def __init__(self, handler=None, target=None):
        self.handler, self.target, self.places, self.fired = handler, target, {}, False

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            if event == "call" and frame.f_code.co_flags & 0x20:  # a generator may be running only to be closed
                return
            place = frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_lineno, frame.f_lasti, event
            self.places[place] = None
            if place == self.target and not self.fired:
                self.fired = True
                self.handler(signal.SIGUSR1, frame)

    def run(self, function):
        sys.setprofile(self)
        try:
            function()
        finally:
            sys.setprofile(None)


def survives(handler, target, folder):
    """A run is interrupted once. It then saves, takes four more steps, and ends."""
    loop, monitors, interrupter, threads = Loop(), [], Interrupter(handler, target), set(threading.enumerate())

    def run():
        monitors.append(loop.monitor(interval=2, sinks=[JsonlSink(folder)]))
        for _ in range(3):
            loop.step(monitors[0])
        monitors[0].state_dict()
        monitors[0].latest()

    try:
        interrupter.run(run)
        assert not interrupter.fired, "the exception was swallowed"
    except (Preempted, KeyboardInterrupt):
        torch.set_grad_enabled(True)  # torch's own `no_grad` may have been cut short
    with monitors[0] if monitors else loop.monitor(interval=2, sinks=[JsonlSink(folder)]) as monitor:
        json.dumps(monitor.state_dict())
        copy.deepcopy(loop.model)
        loop.optimizer.param_groups[0]["lr"] = 0.125
        for _ in range(4):
            loop.step(monitor)
        record = monitor.latest()
        assert {"grad_norm/total", "attn_max_lse/transformer.h.0.mix", "maxvio/total"} <= set(record["scalars"])
        assert record["scalars"]["tokens/step"] == 8
    assert load_history(folder)["lr"][-4:] == [0.125] * 4
    assert not traces_of_us(loop, threads if monitors else None)  # a thread that had just been started may idle on
    return interrupter.places


@pytest.mark.parametrize("count", [30, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize("handler", [interrupt, preempt])
def test_the_script_gets_the_exception_and_can_save_and_go_on(handler, count, tmp_path):
    before, failures = signal.signal(signal.SIGUSR1, handler), []
    try:
        survives(handler, None, tmp_path / "first use")
        places = sorted(survives(handler, None, tmp_path / "all"))
        core = [place for place in places if place[0].startswith(("/core", "/monitor", "/compat", "/sinks", "/state"))]
        draw = random.Random(handler.__name__).sample
        for number, place in enumerate(draw(core, min(len(core), count * 2 // 3)) + draw(places, count // 3)):
            try:
                survives(handler, place, tmp_path / str(number))
            except Exception as error:
                failures.append(f"{place}: {error!r:.200}")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not failures, "\n".join(failures[:10])


def test_loading_a_state_builds_no_schema():
    """pydantic swallows a Ctrl-C that lands there, or turns it into an error of its own."""
    program = """
import pydantic, torch
from internal_metrics import Monitor
model = torch.nn.Linear(2, 2)
with Monitor(model, optimizer=torch.optim.SGD(model.parameters()), rescue=True, strict=True) as monitor:
    pydantic.TypeAdapter.__init__ = None
    monitor.load_state_dict(monitor.state_dict())
"""
    subprocess.run([sys.executable, "-c", program], check=True)
