"""Stay out of the way while a CUDA graph is captured."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..compat.patching import intercept
from .faults import reraise_if_users


def is_capturing() -> bool:
    """Whether a graph is being captured, which would replay whatever we launch now on every step."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def before_each_capture(callback: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """While open, call `callback` as a capture is about to begin. A thread that waits for the device would abort it."""

    def around(capture_begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            callback()
        except Exception as error:
            reraise_if_users(error)
            warnings.warn(f"internal-metrics: could not prepare for a CUDA graph's capture ({error!r}).", stacklevel=2)
        return capture_begin(*args, **kwargs)

    return intercept(torch.cuda.CUDAGraph.capture_begin, around)
