"""The functions through which every call of a module and every optimizer's step go."""

from types import FrameType

from torch import nn

MODULE_CALL = nn.Module._wrapped_call_impl
"""`Module.__call__`. It runs before the module looks at its hooks, and before a compiled module enters Dynamo."""


def is_compiled(module: nn.Module) -> bool:
    """Whether a call of this module enters Dynamo, after `torch.compile(module)` or `module.compile()`."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def inside_another_step(step: FrameType | None) -> bool:
    """Whether an optimizer's step was called by another's. `step` is the frame that is running its hooks."""
    frame = step and step.f_back
    while step is not None and frame is not None:
        if frame.f_code is step.f_code:
            return True
        frame = frame.f_back
    return False
