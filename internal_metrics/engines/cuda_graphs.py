"""CUDA graphs that the user replays, in which no Python runs, and so no hook."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..compat.dynamo import never_traced
from ..compat.libraries import is_compilers_frame
from ..compat.patching import intercept, never_compiled_alone
from .base import Adapter


class CudaGraphs(Adapter):
    """The compiler's own graphs do not count: our operator stays outside them."""

    def watch_replays(self, on_replay: Callable[[], None]) -> AbstractContextManager[Any] | None:
        return _watching(on_replay) if torch.cuda.is_initialized() else None


@contextlib.contextmanager
def _watching(on_replay: Callable[[], None]) -> Iterator[None]:
    def report_and_replay(replay: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_name in ("report_and_replay", "replay"):
            frame = frame.f_back
        if frame is None or not is_compilers_frame(frame):
            on_replay()
        return replay(*args, **kwargs)

    method = torch.cuda.CUDAGraph.replay
    with intercept(method, report_and_replay), never_traced(method):  # Dynamo cannot trace an intercepted function
        never_compiled_alone(method)
        yield
