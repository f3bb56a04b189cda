"""Fused kernels that a module calls as operators of `torch.ops`, which function modes see."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....compat.dispatch import bind_operator, operator_name
from ....compat.frames import constant_in_graphs
from ...batch import Batch
from ...channel import local
from ...types import Wanted
from ..fused import read_kernel
from ..readings import Reading
from .base import Backend, Call
from .fused_kernels import kernel_call, kernel_class


class OperatorCall(NamedTuple):
    """A fused operator's arguments, and its first two results."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    output: Tensor
    lse: Tensor | None

    def read(self, wanted: Wanted, batch: Batch) -> Reading:
        namespace, operator = self.name.split("::")
        kernel = getattr(getattr(torch.ops, namespace), operator)
        arguments = {name: local(value) for name, value in bind_operator(kernel, self.args, self.kwargs).items()}
        return read_kernel(kernel_call(self.name, kernel, arguments), (self.output, self.lse), wanted)


class FusedOperator(Backend):
    """Any operator that has a `KernelCall` class."""

    def matches(self, name: str) -> bool:
        return kernel_class(name) is not None

    def note(self, call: Call, result: Any, spy: None) -> OperatorCall:
        return OperatorCall(_name_of(call.func), list(call.args), dict(call.kwargs), result[0], result[1])


@constant_in_graphs
def _name_of(func: Any) -> str:
    return operator_name(func)
