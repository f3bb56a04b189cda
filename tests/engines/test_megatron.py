"""Parameters that are cut by hand, and marked."""

from torch import nn

from internal_metrics.engines.topology import Axis, Topology
from tests.support import training_of


def test_a_marked_parameter_is_a_part_and_an_unmarked_one_a_copy():
    layer = nn.Linear(3, 5)
    layer.weight.tensor_model_parallel, layer.weight.partition_dim = True, 1
    shards = training_of(layer).local_shards(Topology(world=8, rank=6, tensor=Axis(4, 2)), [])[layer]
    found = {name: (shard.shape, shard.corner, shard.copies) for name, shard in shards.items()}
    assert found == {"weight": ((5, 12), (0, 6), 2), "bias": ((5,), (0,), 8)}
