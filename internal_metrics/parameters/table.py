"""The one table of parameters, which all metrics and checks share."""

import functools

from ..config import MetricsConfig
from ..engines.topology import Topology
from ..engines.training import Training
from ..hooks.discovery.layers import Layers
from ..steps.parameters import Named
from .members import Members
from .optimized import Optimized
from .sample import WeightSample


class Parameters(Members):
    """Each parameter's shard, layers and master copy; its name, block and sampled elements; and its optimizer.

    It serves until the model's modules change. What no metric asks for is never worked out.
    """

    def __init__(self, training: Training, layers: Layers, topology: Topology, config: MetricsConfig) -> None:
        super().__init__(training, layers, topology, config)
        self._layers = layers
        self.stage = str(topology.pipeline.rank)
        """The name of the signals that have a row for each of this pipeline stage's groups."""

    @functools.cached_property
    def sample(self) -> WeightSample:
        """The parameters in named groups, and a fixed sample of each group's elements."""
        return WeightSample(self, self._layers)

    @functools.cached_property
    def optimized(self) -> Optimized:
        """Each of those groups' optimizer."""
        return Optimized(self, self._training, self.sample)

    @functools.cached_property
    def named_by_stage(self) -> dict[str, list[Named]]:
        """The groups of all pipeline stages. Ask for it at set-up."""
        return dict(self._topology.from_all_stages([(self.stage, [group.named for group in self.sample.groups])]))
