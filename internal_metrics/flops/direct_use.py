"""Find the layers whose weight a module uses itself, as in `F.linear(x, self.proj.weight)`. No hook sees that."""

import dis
import functools
import inspect
import re
from typing import Any

from torch import nn

_NO_USE = {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "requires_grad", "grad", "is_cuda"}
_NOT_IN_FORWARD = re.compile(r"^__|init|reset|tie|resize|load|prune|merge|fuse_")


def children_read_directly(module: nn.Module) -> frozenset[str]:
    """The attributes whose `.weight` the module's methods take."""
    return _in_class(type(module)) | _in_function(vars(module).get("forward"))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _in_class(cls: type) -> frozenset[str]:
    methods = [
        member
        for base in cls.__mro__
        if base is not nn.Module and "PreTrainedModel" not in base.__name__
        for name, member in vars(base).items()
        if inspect.isfunction(member) and not _NOT_IN_FORWARD.search(name)
    ]
    return frozenset().union(*map(_in_function, methods))


def _in_function(function: Any) -> frozenset[str]:
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    if code is None or "weight" not in code.co_names:
        return frozenset()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
    triples = zip(names, names[1:], names[2:], strict=False)
    return frozenset(child for child, then, last in triples if child and then == "weight" and last not in _NO_USE)
