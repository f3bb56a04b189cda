"""The size of a sampled step's reduction for DeepSeek-V3's shape, with all 61 layers routed. No weight is allocated."""

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from internal_metrics import MetricsConfig
from internal_metrics.core.collector import Collector
from internal_metrics.engines.topology import Topology
from internal_metrics.engines.training import Training
from internal_metrics.hooks.discovery.layers import find_layers
from internal_metrics.notices import Notices
from internal_metrics.signals.reduction import Layout
from internal_metrics.state import StepState

if __name__ == "__main__":
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(DeepseekV3Config(first_k_dense_replace=0))
    for preset in ("light", "standard", "full"):
        config, state, say = MetricsConfig(preset=preset), StepState(), Notices()
        training = Training(model, None, None, None, state, say)
        collector = Collector(find_layers(model), config, Topology(), training, state, say)
        layout, table = (
            Layout(collector.metrics.sizes),
            sum(signal.size for signal in collector.context.table.signals),
        )
        sums, maxima, table = layout.sums_end, layout.maxima_end - layout.sums_end, config.interval * table
        size = 8 * (sums + maxima + table)
        print(f"{preset:9} {sums:,} sums + {maxima:,} maxima + {table:,} of the table of steps = {size:,} bytes")
