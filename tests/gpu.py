"""For the tests under the `gpu` mark. Without a card `DEVICE` is the CPU, on which they can be tried out."""

import contextlib
import traceback
import warnings
from pathlib import Path

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def on_gpu(batch):
    return {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in batch.items()}


@contextlib.contextmanager
def never_waiting():
    """Fail if a call that waits for the device comes from this package, directly or through torch."""
    callers = []

    def note(message, *_):
        if "synchroniz" in str(message):
            frames = reversed(traceback.extract_stack()[:-1])
            frame = next((f for f in frames if not {"torch", "warnings.py"} & set(Path(f.filename).parts)), None)
            callers.append(f"{frame.filename}:{frame.lineno}" if frame else "")

    if DEVICE.type != "cuda":
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        warnings.showwarning = note
        try:
            torch.ones(1, device=DEVICE).item()
            assert callers, "a wait went unnoticed"
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not {caller for caller in callers if "internal_metrics" in Path(caller).parts}, sorted(set(callers))
