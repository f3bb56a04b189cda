"""Turn an exception into a `Status`. Nothing of it is kept, since its frames hold the step's activations."""

import math
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.process_groups import blames_a_peer
from ..engines.training import Training
from ..guard import Guard, is_out_of_memory, is_users
from ..memory import device_memory, host_memory
from ..runfile.status import Failure, Memory, Status, is_by_signal
from ..state import StepState
from .stacks import as_text, place_of, stack_of_error

_BATCHES_KEPT = 64
_MOST_CHARACTERS = 4000
_ON_PURPOSE = ("KeyboardInterrupt", "SIGTERMException", "TrialPruned")


class Crashes:
    """Knows the model's usual batch, and the latest exception that the run has not got past."""

    def __init__(self, model: nn.Module, training: Training, state: StepState) -> None:
        self._model, self._training, self._state = model, training, state
        self._shapes: deque[tuple[int, ...]] = deque(maxlen=_BATCHES_KEPT)
        self._shape: tuple[int, ...] | None = None  # of the open step's latest micro-batch
        self._largest: tuple[int, ...] = (0,)
        self._known: tuple[int, type] | None = None
        self._survived: set[object] = set()
        self._has_raised: object = None  # in a step that has yet to be followed by a whole one
        self.pending: Status | None = None

    def note_batch(self, shape: tuple[int, ...] | None) -> None:
        """A training forward pass begins, or with None, a step has ended. So the run has got past any exception."""
        if self._shape is not None and self.pending is None:
            self._shapes.append(self._shape)
            self._largest = max(self._largest, self._shape, key=math.prod)
        self._has_raised = _kind(self.pending) or self._has_raised
        if shape is None and self._has_raised:
            self._survived.add(self._has_raised)
        self._shape, self.pending = shape, None

    def note(self, error: BaseException) -> None:
        """An exception that may end the run. It is read where we first meet it, while its memory is still held."""
        error = _behind_exit(error)
        if self.pending is not None and self._known == (id(error), type(error)):
            return
        if (status := status_of(error, self._state.done, self._model, in_step=self._state.is_open)) is not None:
            with Guard():
                self._add_details(error, status)
            self.pending, self._known = status, (id(error), type(error))

    def is_habit(self) -> bool:
        """Whether the script has got past an exception like the pending one before, as when it skips bad batches."""
        return _kind(self.pending) in self._survived

    def _add_details(self, error: BaseException, status: Status) -> None:
        failure, place = status.failure, status.place
        assert failure is not None
        if self._shape is not None and place and place.in_step and place.phase in ("forward", "backward", "step"):
            failure.batch = list(self._shape)
            if self._shapes:
                failure.usual_batch = list(sorted(self._shapes, key=math.prod)[(len(self._shapes) - 1) // 2])
                failure.largest_batch = list(self._largest)
        if is_out_of_memory(error):
            failure.memory = self._memory(error)

    def _memory(self, error: BaseException) -> Memory:
        parameters = list(self._model.parameters())
        device = self._training.compute_device() or next((p.device for p in parameters), torch.device("cpu"))
        on_host = isinstance(error, MemoryError) or "CPUAllocator" in str(error) or "bad_alloc" in str(error)
        stats = None if on_host else device_memory(device)
        device = device if stats else torch.device("cpu")
        optimizers = [item for item in self._training.optimizers_seen() if hasattr(item, "param_groups")]
        states = (
            state for item in optimizers for state in getattr(item, "state", {}).values() if isinstance(state, dict)
        )
        masters = (held for item in optimizers for group in item.param_groups for held in group["params"])
        counted: set[int] = set()
        return Memory(
            device=str(device) if stats else "the host",
            used=stats.allocated if stats else host_memory()[0],
            reserved=stats.reserved if stats else None,
            weights=_bytes([*parameters, *self._model.buffers()], device, counted),
            gradients=_bytes((getattr(p, "main_grad", p.grad) for p in parameters), device, counted),
            optimizer=_bytes([*masters, *(value for state in states for value in state.values())], device, counted),
        )


def status_of(
    error: BaseException, step: int, model: nn.Module | None = None, *, in_step: bool = False
) -> Status | None:
    """How a run ends if nothing catches this. None for an exit without an error."""
    error = _behind_exit(error)
    is_stop = is_users(error, with_callers=True) or any(cls.__name__ in _ON_PURPOSE for cls in type(error).__mro__)
    if isinstance(error, SystemExit) and not error.code and not is_stop:
        return None
    code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else None
    failure = Failure(type=type(error).__name__)
    status = Status(
        state="interrupted" if is_stop or is_by_signal(code or 0) else "crashed", step=step, failure=failure
    )
    with Guard():  # without the details, it is a crash all the same
        stack = stack_of_error(error)
        status.place = place_of(stack, model, in_step=in_step)
        status.stacks = {threading.current_thread().name: as_text(stack)}
        text = str(error).encode(errors="backslashreplace").decode() if code is None else f"exit status {code}"
        half = _MOST_CHARACTERS // 2
        failure.text = text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
        failure.peer = blames_a_peer(error)
    return status


def _behind_exit(error: BaseException) -> BaseException:
    """A launcher may catch an exception, and exit."""
    while isinstance(error, SystemExit) and error.code and error.__context__ and not is_users(error, with_callers=True):
        error = error.__context__
    return error


def _kind(status: Status | None) -> object:
    return status and status.failure and (status.failure.type, status.place and status.place.line)


def _bytes(values: Iterable[Any], device: torch.device, counted: set[int]) -> int:
    """Of the storages on a device that are not yet `counted`. Engines make many tensors views of one."""
    total = 0
    for value in values:
        if isinstance(value, Tensor) and value.device.type == device.type:
            with Guard():  # a sparse tensor or a subclass may have no storage
                storage = (value.detach().to_local() if hasattr(value, "to_local") else value).untyped_storage()  # type: ignore[attr-defined]
                total += 0 if storage.data_ptr() in counted else storage.nbytes()
                counted.add(storage.data_ptr())
    return total
