"""The stages of `torch.distributed.pipelining`."""

import sys
from typing import Any


def pipeline_stage_class() -> Any:
    """The class whose `scale_grads` finishes a pipeline's gradients, if pipelining is in use."""
    stage = sys.modules.get("torch.distributed.pipelining.stage")
    return getattr(stage, "_PipelineStageBase", None) or getattr(stage, "PipelineStage", None)


def pipeline_dry_run() -> tuple[Any, str] | None:
    """The class and the method with which a pipeline runs its stages and its loss once, to learn their shapes."""
    schedule = getattr(sys.modules.get("torch.distributed.pipelining.schedules"), "_PipelineSchedule", None)
    stage = getattr(sys.modules.get("torch.distributed.pipelining.stage"), "PipelineStage", None)
    known = (schedule, "_initialize_pp_stages"), (stage, "_forward_metadata_inference")
    return next((place for place in known if hasattr(*place)), None)
