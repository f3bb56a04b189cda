"""What the tests of harm share."""

import contextlib
import gc
import os
import pickle
import signal
import threading
import traceback
import warnings

import torch
from torch.optim import optimizer as optimizers

from internal_metrics.compat import patching

from ..injection import left_behind
from ..support import hook_count


def traces_of_us(loop, threads_before=None):
    """Whatever of a monitor's is still on a model, its optimizer, torch or the process."""
    tables = [getattr(optimizers, f"_global_optimizer_{name}_hooks") for name in ("pre", "post")]
    tables += [getattr(loop.optimizer, f"_optimizer_step_{name}_hooks") for name in ("pre", "post")]
    found = {
        "patches": patching._PATCHED,
        "module hooks": hook_count(loop.model),
        "optimizer hooks": any(tables),
        "threads": threads_before is not None and any(_stays(t) for t in set(threading.enumerate()) - threads_before),
    }
    return [name for name, is_left in found.items() if is_left] + left_behind()


def _stays(thread):
    thread.join(10)
    return thread.is_alive()


@contextlib.contextmanager
def without_cycle_collection():
    torch.optim.SGD([torch.zeros(1)], 0.1).zero_grad()  # torch's lazy imports keep their caller's frame for a while
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def in_a_fork(function, *args, seconds=120):
    """What a function returns in a child process."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
        child = os.fork()
    if not child:
        try:
            signal.alarm(seconds)
            try:
                outcome = True, function(*args)
            except BaseException:
                outcome = False, traceback.format_exc()
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        content = pipe.read()
    assert os.waitpid(child, 0)[1] == 0, "the child hung or crashed"
    succeeded, result = pickle.loads(content)
    assert succeeded, result
    return result
