"""Read from a Python stack where a run is. This costs a healthy step nothing, and needs no hook on any module."""

import itertools
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Sequence
from types import FrameType

from torch import nn

from ..compat.modules import module_being_called
from ..hooks.discovery.wrappers import named_modules, wrapper_chain
from ..runfile.status import Phase, Place

Stack = Sequence[tuple[FrameType, int]]
"""Frames with their lines, from the outermost in."""

_MOST_FRAMES, _MOST_THREADS = 60, 16
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_NOT_THE_USERS = re.compile(r"(torch|internal_metrics|accelerate|lightning(_fabric|\.fabric))(\.|$)")
_COLLECTIVE = (
    r"torch\.distributed\.(distributed_c10d|_functional_collectives):[a-z].*"
    r"|torch\.nn\.parallel\.distributed:(_sync_buffers|_check_global_requires_backward_grad_sync)"
)
# Each is matched against "<module's name>:<function>". The first that some frame matches is the phase.
_PHASES: dict[Phase, str] = {
    "compilation": r"(torch\._dynamo\.convert_frame|torch\._inductor\.(async_)?compile\w*|triton\.compiler\.\w+"
    r"|triton\.runtime\.autotuner|torch\.utils\.cpp_extension):.*",
    "saving": r"(torch\.serialization|torch\.distributed\.checkpoint\..*):_?save"
    r"|.*:_?(save_(checkpoint|model|pretrained|state)|push_to_hub|upload_\w+)|(subprocess|shutil):.*",
    "evaluation": r".*\.evaluation_loop:.*|.*:_?(evaluate|evaluation_loop|run_eval|validate|estimate_loss|predict)",
    "data loading": r"torch\.utils\.data\..*|.*:(get_batch_samples|get_batch|__next__)",
    "backward": r"torch\.autograd(\.graph)?:(backward|grad|_engine_run_backward)",
    "forward": r"torch\.nn\.modules\.module:_call_impl",
    "optimizer step": r"torch\.optim\..*",
}


def stack_of(frame: FrameType | None) -> Stack:
    """The frame, and those that called it."""
    return list(traceback.walk_stack(frame))[::-1] if frame is not None else []


def stack_of_error(error: BaseException) -> Stack:
    """As it was when the exception was raised. A traceback begins only where the exception has got to."""
    inner = list(traceback.walk_tb(error.__traceback__))
    return [*stack_of(inner[0][0].f_back), *inner] if inner else []


def phase_of(stack: Stack) -> Phase | None:
    """Inside a pass, a function's name says nothing, since models have their own `predict` and `validate`."""
    names = [_name(frame) for frame, _ in stack]
    passes = f"{_PHASES['forward']}|{_PHASES['backward']}"
    outside = names[: next((at + 1 for at, name in enumerate(names) if re.fullmatch(passes, name)), None)]
    for phase, pattern in _PHASES.items():
        if any(re.fullmatch(pattern, name) for name in (names if phase in ("compilation", "backward") else outside)):
            return phase
    return None


def place_of(stack: Stack, model: nn.Module | None, *, in_step: bool) -> Place:
    """The phase, the module, the collective and the user's line."""
    names = {} if model is None else {id(module): name for name, module in named_modules(model)}
    called = [module for frame, _ in stack if (module := module_being_called(frame)) is not None]
    own = [bare for module in called if id(bare := wrapper_chain(module)[-1]) in names]
    phase = phase_of(stack) or ("step" if in_step else "between steps")
    if phase == "forward" and not in_step and not called[0].training:
        phase = "evaluation"
    lines = [f"{os.path.basename(frame.f_code.co_filename)}:{line}" for frame, line in stack if _is_the_users(frame)]
    inner = itertools.takewhile(
        lambda name: not re.fullmatch(_PHASES["forward"], name), (_name(frame) for frame, _ in reversed(stack))
    )
    calls = [name.rpartition(":")[2] for name in inner if re.fullmatch(_COLLECTIVE, name)]
    return Place(
        in_step=in_step,
        phase=phase,
        module=names[id(own[-1])] or None if own else None,
        collective=calls[-1] if calls else None,
        line=lines[-1] if lines and phase != "backward" else None,
    )


def as_text(stack: Stack) -> list[str]:
    """No path is given whole, since run files and reports get shared."""
    return [f"{_file(frame)}:{line} in {frame.f_code.co_name}" for frame, line in stack[-_MOST_FRAMES:]]


def all_stacks(first: int) -> dict[str, list[str]]:
    """Of the process's threads by name, without ours. That with the ident `first` leads."""
    frames = sys._current_frames()
    threads = [each for each in threading.enumerate() if not each.name.startswith("internal-metrics")]
    threads.sort(key=lambda each: each.ident != first)
    return {each.name: as_text(stack_of(frames.get(each.ident or 0))) for each in threads[:_MOST_THREADS]}


def signature(stack: Stack) -> int:
    """The same for as long as a thread waits in one place."""
    return hash(tuple((id(frame.f_code), line) for frame, line in stack))


def is_idle_notebook(stack: Stack) -> bool:
    """Whether the thread is running no cell or statement of an interactive session."""
    names = [_name(frame) for frame, _ in stack]
    in_kernel = any(name.startswith("ipykernel.") for name in names)
    return not names or (in_kernel and "IPython.core.interactiveshell:run_code" not in names)


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"


def _file(frame: FrameType) -> str:
    name, package = os.path.basename(frame.f_code.co_filename), frame.f_globals.get("__package__")
    return f"{package.replace('.', '/')}/{name}" if isinstance(package, str) and package else name


def _is_the_users(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    is_made_up = path.startswith(("<frozen", "<internal_metrics"))
    return not (is_standard or is_made_up or _NOT_THE_USERS.match(str(frame.f_globals.get("__name__"))))
