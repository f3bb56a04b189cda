"""`torch.distributed.pipelining`."""

from collections.abc import Callable
from typing import Any

from ..compat.patches import Patch
from ..compat.patching import Patches
from ..compat.pipelining import pipeline_stage_class
from .base import Adapter


class Pipelining(Adapter):
    """After its last backward pass, a stage has FSDP reduce its gradients, and may divide them by the micro-batches."""

    def watch_gradients(self, patches: Patches, on_final: Callable[[], object]) -> bool:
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

        if not (stage := pipeline_stage_class()):
            return True
        names = ["scale_grads", *["perform_reduce_grad"] * hasattr(stage, "perform_reduce_grad")]  # torch 2.9 lacks it
        return all(patches.intercept(Patch.STAGE_GRADIENTS, finish_and_report, stage, name) for name in names)
