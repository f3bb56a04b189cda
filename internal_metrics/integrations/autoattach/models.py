"""Find the model that the optimizers train, among all the modules of a process."""

import gc
import re
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from ...compat.pipelining import pipeline_stage_class
from ...hooks.discovery.wrappers import children, class_names, unwrap, wrapper_chain

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_COPY_NAME = re.compile(r"(^|_)(teacher|ema|ref|reference|target|momentum|averaged|swa)(_|$)", re.IGNORECASE)
_OVER_RANKS = {"DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine"}
_MINOR = 10
"""A model with this many times fewer parameters than another is taken for a helper, such as a learned loss."""


def parameters_of(optimizer: Any) -> set[int]:
    """The ids of the parameters that an optimizer, or a DeepSpeed engine, trains."""
    if isinstance(optimizer, nn.Module):
        parameters: Iterable[Any] = optimizer.parameters()
    else:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {id(parameter) for parameter in parameters if parameter.requires_grad}


def holds_any(module: nn.Module, trained: set[int]) -> bool:
    """Whether one of the module's parameters is among `trained`."""
    return any(id(parameter) in trained for parameter in module.parameters())


def trained_roots(called: nn.Module | None, trained: set[int]) -> list[nn.Module]:
    """The outermost modules that hold a trained parameter. This goes through all objects, so it is slow."""
    # A module does not know its parents, and one that was copied or unpickled never ran `__init__`.
    modules = [item for item in gc.get_objects() if issubclass(type(item), nn.Module) and "_modules" in vars(item)]
    known = {id(module): module for module in (*modules, *([] if called is None else [called]))}  # after gc.freeze()
    whole = [module for module in known.values() if not isinstance(module, _CONTAINERS)]
    inner = {id(part) for module in whole for part in _direct_parts(module)}
    return [module for module in whole if id(module) not in inner and holds_any(module, trained)]


def runs_a_pipeline() -> bool:
    """Whether this rank has a stage of one of torch's pipelines. This goes through all objects too."""
    stage = pipeline_stage_class()
    return stage is not None and any(issubclass(type(item), stage) for item in gc.get_objects())


def find_model(called: nn.Module | None, trained: set[int]) -> nn.Module | None:
    """The model with its wrappers, given a module that is being called. Without one, the largest trained model.

    None if `called` is no part of a trained model, or only of a minor one.
    """
    roots = trained_roots(called, trained)
    models = [_without_copies(root, trained) for root in roots]
    sizes = {id(model): _size(model) for model in models}
    candidates = [
        model
        for root, model in zip(roots, models, strict=True)
        if sizes[id(model)] * _MINOR > max(sizes.values())
        and (called is None or any(part is called for part in root.modules()))
    ]
    # A model may have several wrappers, as when a script keeps a compiled and a distributed one.
    return max(
        candidates,
        key=lambda model: (sizes[id(model)], any(part is called for part in wrapper_chain(model)), _depth(model)),
        default=None,
    )


def is_a_probe(model: nn.Module, watched: nn.Module, trained: set[int]) -> bool:
    """Whether a model is a helper of the watched one: far smaller, or with the watched one inside as its backbone.

    Another model of the script's own class is the next trial of a sweep, whatever its size.
    """
    bare, other = unwrap(model), unwrap(watched)
    if bare is other or (type(bare) is type(other) and not isinstance(bare, nn.Sequential)):
        return False
    size, own = _size(watched), set(map(id, watched.parameters()))
    beside = [parameter for parameter in model.parameters() if id(parameter) not in own]
    return own.isdisjoint(trained) and sum(map(_numel, beside)) * _MINOR <= size


def is_one_ranks_own(model: nn.Module, watched: nn.Module) -> bool:
    """In a job of several ranks: whether a model looks like a probe that this rank fits beside the job's model."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1 or _spans_ranks(model):
        return False
    return unwrap(model) is not unwrap(watched) and (_spans_ranks(watched) or _size(model) * _MINOR <= _size(watched))


def _spans_ranks(model: nn.Module) -> bool:
    is_wrapped = any(_OVER_RANKS.intersection(class_names(part)) for part in model.modules())
    return is_wrapped or any(hasattr(parameter, "device_mesh") for parameter in model.parameters())


def _depth(model: nn.Module) -> int:
    return len(wrapper_chain(model))


def _direct_parts(module: nn.Module) -> Iterable[nn.Module]:
    for child in module.children():
        yield from _direct_parts(child) if isinstance(child, _CONTAINERS) else (child,)


def _size(model: nn.Module) -> int:
    return sum(map(_numel, model.parameters()))


def _numel(parameter: nn.Parameter) -> int:
    return 0 if nn.parameter.is_lazy(parameter) else getattr(parameter, "ds_numel", None) or parameter.numel()


def _without_copies(model: nn.Module, trained: set[int]) -> nn.Module:
    """The student inside a module that also holds its teacher or its moving average. Any other model as it is."""
    bare = unwrap(model)
    parts = dict(bare.named_children())
    learning = [part for part in parts.values() if holds_any(part, trained)]
    if not learning or isinstance(bare, nn.Sequential):
        return model
    student = max(learning, key=_size)
    has_copy = any(
        _COPY_NAME.search(name) or type(unwrap(part)) is type(unwrap(student))
        for name, part in parts.items()
        if not holds_any(part, trained) and _is_deep(part)
    )
    others_are_minor = sum(map(_size, learning)) - _size(student) < _size(student)
    if has_copy and others_are_minor and _is_deep(student) and not isinstance(student, _CONTAINERS):
        return _without_copies(student, trained)
    return model


def _is_deep(module: nn.Module) -> bool:
    return bool(children(unwrap(module))) and _size(module) > 0
