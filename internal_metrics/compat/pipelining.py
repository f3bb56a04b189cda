"""The stages of `torch.distributed.pipelining`."""

import sys
from collections.abc import Callable
from typing import Any


def pipeline_stage_class() -> Any:
    """The class whose `scale_grads` finishes a pipeline's gradients, if pipelining is in use."""
    stage = sys.modules.get("torch.distributed.pipelining.stage")
    return stage and stage._PipelineStageBase


def pipeline_dry_run() -> Callable[..., Any] | None:
    """The method with which a pipeline runs its stages and its loss once, with gradients on, to learn their shapes."""
    schedule = getattr(sys.modules.get("torch.distributed.pipelining.schedules"), "_PipelineSchedule", None)
    stage = getattr(sys.modules.get("torch.distributed.pipelining.stage"), "PipelineStage", None)
    return getattr(schedule, "_initialize_pp_stages", None) or getattr(stage, "_forward_metadata_inference", None)
