"""What the monitor checks and says before step 1."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from ..config import MetricsConfig
from ..engines.topology import Topology
from ..hooks.discovery.layers import Layers
from ..hooks.discovery.wrappers import join_parts
from ..notices import Notices
from ..sinks.group import SinkGroup
from .description import LayerNames, layer_names


def check_model(model: nn.Module | Sequence[nn.Module]) -> nn.Module:
    """The model, or one module that holds this rank's parts of it."""
    parts: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not parts or not all(isinstance(part, nn.Module) for part in parts):
        raise TypeError(
            f"Monitor takes the model first: a torch.nn.Module, or a list of a rank's parts. Got {model!r:.60}."
        )
    return parts[0] if len(parts) == 1 else join_parts(parts)


def check_layers(layers: Layers, config: MetricsConfig, topology: Topology, say: Notices) -> LayerNames:
    """Refuse layers that cannot be watched, and warn if there is little to watch. Gives all pipeline stages' names."""
    blocks, names = map(topology.from_all_stages, layer_names(layers))
    counts = Counter(blocks)
    if shared := [name for name, count in counts.items() if count > 1]:
        raise ValueError(
            f"Several pipeline stages have a layer named {shared[0]!r}. Keep the names that the layers have in "
            "the whole model, for example in an nn.ModuleDict."
        )
    if not any(map(config.watches, names)) and (config.include or config.exclude):
        raise ValueError(f"include and exclude leave no layer to watch. The layers have names like {names[:4]}.")
    recurrent = any(hasattr(module, "A_log") for module in layers.root.modules())
    if not (layers.attentions or layers.routers or recurrent) and topology.pipeline.size == 1:
        say(
            f"found no attention layer and no router in {type(layers.root).__name__}, so only "
            "its weights, gradients and outputs are watched. See register_attention() and register_router().",
        )
    return LayerNames(blocks, names)


def start_line(layers: Layers, config: MetricsConfig, sinks: SinkGroup) -> str:
    """What is watched, and where it goes."""
    kinds: dict[str, Iterable[str]] = {
        "attention layer": layers.attentions,
        "router": layers.routers,
        "block": layers.blocks,
    }
    counts = {kind: sum(map(config.watches, names)) for kind, names in kinds.items()}
    watched = ", ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in counts.items() if count)
    often = "every step" if config.interval == 1 else f"every {config.interval} steps"
    return (
        f"internal-metrics: watching {watched or 'no layer'} ({config.preset}, {often}); writing to {sinks.describe()}"
    )
