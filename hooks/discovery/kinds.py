"""What one module says about itself: its kind, its sizes and the layout of its output."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ...compat.libraries import autotp_group, autotp_output_features
from .wrappers import class_names, is_megatrons, unadapted

HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "num_query_heads", "nhead", "heads")
_TAKE_INPUT = (
    nn.Conv1d,
    nn.ConvTranspose1d,
    nn.BatchNorm1d,
    nn.Conv2d,
    nn.Linear,
    nn.Embedding,
    nn.LayerNorm,
    nn.RNNBase,
)
_SINKS = ("sinks", "sink", "attn_sink")


def is_embedding(module: nn.Module) -> bool:
    """Whether it looks tokens up in a table, of which each tensor-parallel rank may hold a part."""
    return isinstance(module, nn.Embedding) or (
        "VocabParallelEmbedding" in class_names(module) and hasattr(module, "num_embeddings")
    )


def output_features(module: nn.Module) -> int | None:
    """The width of a linear layer's output over all tensor-parallel ranks. None for any other module."""
    base: Any = unadapted(module)
    if isinstance(base, nn.Linear):
        return base.out_features
    if "LinearLayer" in class_names(base) and autotp_group(base) is not None:
        return autotp_output_features(base)
    return getattr(base, "output_size", None) if "ColumnParallelLinear" in class_names(base) else None


def declared_heads(module: nn.Module) -> int | None:
    """The number of query heads that an attention module, or its config, states."""
    stated = (getattr(owner, name, None) for owner in (module, getattr(module, "config", None)) for name in HEAD_COUNTS)
    return next((count for count in stated if isinstance(count, int)), None)


def sinks_name(module: nn.Module) -> str | None:
    """The attribute in which a module holds a sink for each head."""
    return next((key for key in _SINKS if hasattr(getattr(module, key, None), "ndim")), None)


def is_time_first(block: nn.Module) -> bool:
    """Whether its output is [length, rows, features], as in Megatron, and by default in torch's own layers."""
    if isinstance(block, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        return not block.self_attn.batch_first
    if isinstance(block, nn.RNNBase):
        return not block.batch_first
    return is_megatrons(block) and not is_embedding(block)


def has_time_first_layers(model: nn.Module, blocks: Iterable[nn.Module]) -> bool:
    """Whether the model's input may be [length, rows]."""
    recurrent = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    return any(map(is_time_first, (*blocks, *recurrent)))


def input_channels(module: nn.Module) -> int:
    """If the module's first layer takes [rows, channels, positions], the number of channels. Otherwise 0."""
    layers = (part for part in module.modules() if isinstance(part, _TAKE_INPUT))
    first = next(layers, None)
    if isinstance(first, nn.Conv1d | nn.ConvTranspose1d):
        return first.in_channels
    return first.num_features if isinstance(first, nn.BatchNorm1d) else 0
