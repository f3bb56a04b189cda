"""`torch.distributed.pipelining`."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ..compat.patching import intercept
from ..compat.pipelining import pipeline_stage_class
from .base import Adapter


class Pipelining(Adapter):
    """After its last backward pass, a stage has FSDP reduce its gradients, and may divide them by the micro-batches."""

    def watch_gradients(self, on_final: Callable[[], None]) -> AbstractContextManager[Any] | None:
        stage = pipeline_stage_class()
        return _watching(stage, on_final) if stage else None


@contextlib.contextmanager
def _watching(stage: Any, on_final: Callable[[], None]) -> Iterator[None]:
    depth = 0  # one of the two methods may call the other

    def finish_and_report(finish: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        nonlocal depth
        depth += 1
        try:
            finish(*args, **kwargs)
        finally:
            depth -= 1
        if not depth:
            on_final()

    with contextlib.ExitStack() as stack:
        for name in ("scale_grads", "perform_reduce_grad"):  # torch 2.9 has only the first
            if hasattr(stage, name):
                stack.enter_context(intercept(getattr(stage, name), finish_and_report))
        yield
