"""The autograd engine, the loss scaler, clipping and `foreach` kernels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .patching import never_compiled_alone

running_node: Callable[[], Any] = torch._C._current_autograd_node
"""The autograd node that is running, or None outside a backward pass."""
backward_id: Callable[[], int] = torch._C._current_graph_task_id
"""A number for the running backward pass, or -1."""
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
"""The number that this thread's next autograd node will get."""


def node_number(node: Any) -> int:
    """The number that an autograd node got when the forward pass made it."""
    return node._sequence_nr()


def in_backward() -> bool:
    """Whether this thread is inside a backward pass, where any forward is a recomputation."""
    return backward_id() != -1


def accumulates_into(parameters: Iterable[Tensor]) -> bool:
    """From inside a backward pass: whether it fills the `.grad` of any of these. `torch.autograd.grad` fills none."""
    if torch.autograd._is_checkpoint_valid():  # a plain backward(), which fills all
        return True
    nodes = (torch.autograd.graph.get_gradient_edge(p).node for p in parameters if p.requires_grad)
    try:
        return any(map(torch._C._will_engine_execute_node, nodes))
    except RuntimeError:  # its answer for an input of torch.autograd.grad
        return False


def in_functorch() -> bool:
    """Whether `vmap` or `torch.func.grad` is running, whose tensors must not outlive it."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run `callback` at its end, behind DDP's and FSDP's gradient reductions."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


def loss_scale(scaler: Any) -> tuple[Tensor | None, set[int]]:
    """A `GradScaler`'s scale without the host read of `get_scale()`, and the ids of the optimizers it has unscaled."""
    states = scaler._per_optimizer_states.items()
    return scaler._scale, {optimizer for optimizer, state in states if state["stage"].name != "READY"}


_clipping_callbacks: list[Callable[[], None]] = []


def call_before_clipping(callback: Callable[[], None]) -> None:
    """Call `callback` ahead of each of `torch.nn.utils`' functions that clip gradients, however it was imported.

    Each is a `no_grad` wrapper, and we replace the function inside it. Dynamo can trace that, unlike `intercept`.
    """
    _clipping_callbacks.append(callback)
    for cell, clip in _clipping_cells():
        cell.cell_contents = _after_callbacks(clip)


def forget_clipping_callback(callback: Callable[[], None]) -> None:
    """Undo `call_before_clipping`. If a signal handler's exception cuts either short, call this again."""
    if callback in _clipping_callbacks:
        _clipping_callbacks.remove(callback)
    for cell, clip in () if _clipping_callbacks else _clipping_cells():
        cell.cell_contents = clip


def _clipping_cells() -> list[tuple[Any, Callable[..., Any]]]:
    utils = torch.nn.utils
    wrappers: list[Any] = [utils.clip_grad_norm_, utils.clip_grads_with_norm_, utils.clip_grad_value_]
    return [
        (wrapper.__closure__[wrapper.__code__.co_freevars.index("func")], wrapper.__wrapped__) for wrapper in wrappers
    ]


def _after_callbacks(clip: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled_alone
    def call_back_and_clip(*args: Any, **kwargs: Any) -> Any:
        for callback in list(_clipping_callbacks):
            callback()
        return clip(*args, **kwargs)

    return call_back_and_clip


def foreach_norm(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The 2-norm of each tensor, in a few kernel launches."""
    return list(torch._foreach_norm(list(tensors), 2, dtype=dtype))
