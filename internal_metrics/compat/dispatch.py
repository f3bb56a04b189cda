"""Function modes, dispatch modes and operator schemas."""

import contextlib
import traceback
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode", "tree_leaves"]


class AuditMode(TorchDispatchMode):
    """The only kind of mode that sees the monitor's own operations: for tests and benchmarks that count them."""

    depth = 0
    """Above 0 while the monitor is computing."""


def _out_of_sight() -> Generator[None, None, None]:
    """Only C++ undoes these changes, since a signal handler's exception could cut a Python `__exit__` short."""
    gradients = torch.is_grad_enabled()
    modes = _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else []
    audits = [(mode, mode.depth) for mode in modes if isinstance(mode, AuditMode)]
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        try:
            torch._C._set_grad_enabled(False)
            if modes:
                _set_dispatch_modes([mode for mode, _ in audits], [(mode, depth + 1) for mode, depth in audits])
            yield
        finally:
            try:
                torch._C._set_grad_enabled(gradients)
                if modes:
                    _set_dispatch_modes(modes, audits)
            except BaseException:
                _set_dispatch_modes(modes, audits)
                raise


def _set_dispatch_modes(modes: Sequence[Any], depths: Sequence[tuple[AuditMode, int]] = ()) -> None:
    for mode in reversed(_get_current_dispatch_mode_stack()):
        torch._C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)
    for mode, depth in depths:
        mode.depth = depth


unobserved = contextlib.contextmanager(_out_of_sight)
"""Compute out of sight of autograd, autocast and all modes, such as selective checkpointing's."""


def run_unobserved(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call a function as under `unobserved()`. All is restored at once, wherever a signal handler raises."""
    scope = _out_of_sight()
    try:
        next(scope)
        return function(*args)
    finally:
        scope.close()


def efficient_attention_lse(q: Tensor, k: Tensor, bias: Tensor, scale: float) -> Tensor:
    """The LSE of SDPA's efficient kernel, whichever kernel SDPA itself would pick."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, k, bias, True, scale=scale)[1][
        ..., : q.shape[2]
    ]


class OperatorMode(TorchDispatchMode):
    """Sees every operator, higher-order ones included. Use it only while `torch.compile` is set to run eagerly."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True wraps each operator in a guard against being compiled, which costs as much as counting it

    def unseen(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` with this mode off. NotImplemented, with no call, if other modes are active too."""
        if torch._C._len_torch_dispatch_stack() != 1 or torch._C._get_dispatch_stack_at(0) is not self:
            return NotImplemented
        torch._C._pop_torch_dispatch_stack(None)
        try:
            return function(*args)
        finally:
            torch._C._push_on_torch_dispatch_stack(self)


def remove_mode(mode: TorchFunctionMode) -> None:
    """Take a mode off this thread's stack, wherever it stands."""
    remove_modes(lambda other: other is mode)


def remove_modes(is_unwanted: Callable[[TorchFunctionMode], bool]) -> None:
    """Take some function modes off this thread's stack, wherever they stand."""
    kept = [mode for mode in torch.overrides._get_current_function_mode_stack() if not is_unwanted(mode)]
    if len(kept) == torch._C._len_torch_function_stack():
        return
    try:
        _set_function_modes(kept)
    except BaseException:  # from a signal handler, which must not cost the user their own modes
        _set_function_modes(kept)
        raise


def _set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def return_lifted_modes(error: BaseException | None) -> None:
    """torch lifts a function mode while it runs. If `error` cut that short, the mode would come back much later."""
    lifting = torch.overrides._pop_mode_temporarily.__wrapped__.__code__  # type: ignore[attr-defined]
    for frame, _ in traceback.walk_tb(error.__traceback__ if error else None):
        if frame.f_globals is vars(contextlib):
            generator: Any = getattr(frame.f_locals.get("self"), "gen", None)
            if getattr(generator, "gi_code", None) is lifting:
                generator.close()


def remove_dispatch_mode(mode: TorchDispatchMode) -> None:
    """Leave a mode whose `with` may have been cut short."""
    others = [other for other in _get_current_dispatch_mode_stack() if other is not mode]
    _set_dispatch_modes(others)
    if not others:  # Dynamo compiles nothing while these are set
        flags = vars(torch.utils._python_dispatch)
        flags.update({name: False for name, value in flags.items() if name.startswith("_is_in_") and value is True})
        flags.get("set_is_in_mode_without_ignore_compile_internals", bool)(False)


def operator_name(func: Any) -> str:
    """`namespace::name` for an operator of `torch.ops`, and "" for anything else."""
    if isinstance(func, torch._ops.OpOverload):
        return func.name().partition(".")[0]
    if isinstance(func, torch._ops.HigherOrderOperator):
        return f"higher_order::{func.name()}"
    return func._qualified_op_name if isinstance(func, torch._ops.OpOverloadPacket) else ""


def bind_operator(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator call's arguments by their names in its schema."""
    schema = (func if isinstance(func, torch._ops.OpOverload) else func.default)._schema
    defaults = {item.name: item.default_value for item in schema.arguments if item.has_default_value()}
    return {**defaults, **dict(zip((item.name for item in schema.arguments), args, strict=False)), **kwargs}


def entry_point(operator: Any) -> Callable[..., Any]:
    """What calling the operator calls, without the Python frame in between."""
    return operator._op if type(operator) is torch._ops.OpOverload else operator


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The kernel that expresses an operator through others, if that is how it runs."""
    if not isinstance(operator, torch._ops.OpOverload) or not torch._C._dispatch_has_kernel(operator.name()):
        return None
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    own = any(has(operator.name(), key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd"))
    if own or not has(operator.name(), composite):
        return None
    return lambda *args, **kwargs: operator._op_dk(composite, *args, **kwargs)
