"""CUDA graphs that the user replays, in which no Python runs, and so no hook."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..compat.libraries import is_compilers_frame
from ..compat.patches import Patch
from ..compat.patching import Patches
from .base import Adapter


class CudaGraphs(Adapter):
    """The compiler's own graphs do not count: our operator stays outside them."""

    def watch_replays(self, patches: Patches, on_replay: Callable[[], object]) -> None:
        def report_and_replay(replay: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            frame = inspect.currentframe()
            while frame is not None and frame.f_code.co_name in ("report_and_replay", "replay"):
                frame = frame.f_back
            if frame is None or not is_compilers_frame(frame):
                on_replay()
            return replay(*args, **kwargs)

        if torch.cuda.is_initialized():
            patches.intercept(Patch.REPLAY, report_and_replay, hide=True)
