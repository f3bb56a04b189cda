"""Batches that a model takes in a form of its own, restated under the names that `batch.py` reads."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ..compat.libraries import stage_input_shape
from .batch import by_name, parameter_names
from .discovery.wrappers import class_names, is_megatrons

BatchReader = Callable[[Any, tuple[Any, ...], dict[str, Any]], dict[str, Any]]
"""From a module and its forward's arguments to the batch, as keyword arguments."""
_READERS: dict[type, Callable[..., Any]] = {}
_TOKENS = ("input_ids", "inputs_embeds")
_KEYS = (*_TOKENS, "attention_mask", "cu_seqlens", "position_ids", "labels")


def register_batch(cls: type[nn.Module], fn: Callable[..., Mapping[str, Tensor | None]]) -> None:
    """Say where the batch is in the arguments of a model of class `cls`. Call it before the monitor is built.

    Args:
        cls: The model's class. Its subclasses count too.
        fn: Is called like the model's `forward`, with the model first, and returns a dict of tensors. It needs
            `input_ids` [rows, length] or `inputs_embeds`. It may have `attention_mask` (0 for a pad), `labels`
            (negative where there is none), and for packed documents `cu_seqlens` or `position_ids`. In a compiled
            model, Dynamo traces it.

    Example:
        >>> register_batch(Model, lambda model, ctx: {"input_ids": ctx.ids, "attention_mask": ctx.is_real})
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module) and callable(fn)):
        raise TypeError("register_batch(cls, fn) takes an nn.Module class and a function that is called like forward.")
    _READERS[cls] = fn


def batch_reader(module: nn.Module) -> BatchReader | None:
    """The reader for the module's class or its nearest base, if its arguments need one."""
    if registered := next((_READERS[cls] for cls in type(module).__mro__ if cls in _READERS), None):
        return functools.partial(_read_registered, registered)
    if is_megatrons(module) and "LanguageModule" in class_names(module) and "input_ids" in parameter_names(module):
        return functools.partial(_read_megatron, parameter_names(module))
    return None


def _read_registered(
    fn: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    stated = fn(module, *args, **kwargs)
    if not isinstance(stated, Mapping):
        raise TypeError(f"the function given to register_batch must return a dict, not {type(stated).__name__}")
    for key, value in stated.items():
        if key not in _KEYS:
            raise ValueError(f"the function given to register_batch returned {key!r}. Its keys may be {_KEYS}")
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"the function given to register_batch must return {key!r} as a tensor or None")
    if stated.get("input_ids") is None and stated.get("inputs_embeds") is None:
        raise ValueError("the function given to register_batch must return input_ids or inputs_embeds")
    _check_shapes(stated)
    return dict(stated)


def _check_shapes(stated: Mapping[str, Any]) -> None:
    ids = stated.get("input_ids")
    shape = list(stated["inputs_embeds"].shape[:-1] if ids is None else ids.shape)
    if len(shape) != 2:
        raise ValueError(f"the function given to register_batch must return tokens as [rows, length], not {shape}")
    for key in ("attention_mask", "labels", "position_ids", "cu_seqlens"):
        if stated.get(key) is None:
            continue
        found = list(stated[key].shape)
        if key == "cu_seqlens" and len(found) != 1:
            raise ValueError(f"the function given to register_batch must return cu_seqlens as a vector, not {found}")
        if key != "cu_seqlens" and found != shape and (key != "position_ids" or found != [1, shape[1]]):
            raise ValueError(f"the function given to register_batch returned {key} {found} for tokens {shape}")


def _read_megatron(
    names: tuple[str, ...], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """There, `padding_mask` is true for a pad, `loss_mask` hides labels, and a later stage is given no tokens."""
    given = by_name(names, args, kwargs)
    padding, labels, loss_mask = given.pop("padding_mask", None), given.get("labels"), given.get("loss_mask")
    given["key_padding_mask"] = padding
    if getattr(given.get("attention_mask"), "ndim", 0) == 4:  # it hides the future and other documents, never a pad
        given["attention_mask"] = None
    given["cu_seqlens"] = getattr(given.get("packed_seq_params"), "cu_seqlens_q", None)
    if labels is not None and loss_mask is not None and loss_mask.shape == labels.shape:
        given["labels"] = labels.masked_fill(loss_mask == 0, -100)
    if given.get("input_ids") is None:
        given["inputs_embeds"] = stage_input_shape(model)
    return given
