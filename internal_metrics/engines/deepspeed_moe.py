"""DeepSpeed's MoE layer, whose experts are divided over an expert-parallel group of its own."""

from typing import Any

from .base import Adapter, Setup
from .shards import Shard, whole_shard
from .topology import Topology


class DeepSpeedMoe(Adapter):
    """Each layer states its group, and the groups of two layers may differ in size."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._layers: list[Any] = [
            module
            for module in setup.model.modules()
            if type(module).__module__ == "deepspeed.moe.sharded_moe" and getattr(module, "ep_size", 1) > 1
        ]
        self._sizes = {
            id(parameter): layer.ep_size for layer in self._layers for parameter in layer.experts.parameters()
        }

    def mesh(self) -> Any:
        groups = [layer.ep_group for layer in self._layers]
        if None in groups:
            raise ValueError(
                "DeepSpeed has not made this model's expert-parallel groups yet. Build the monitor after "
                "deepspeed.initialize()."
            )
        return {"ep": max(groups, key=lambda group: group.size())} if groups else None

    def shard_of(self, parameter: Any, topology: Topology, ranks: int) -> Shard | None:
        size = self._sizes.get(id(parameter))
        return None if size is None else whole_shard(parameter, topology.stage_ranks // size)
