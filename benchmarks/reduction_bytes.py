"""The size of a sampled step's reduction for DeepSeek-V3's shape, with all 61 layers routed. No weight is allocated."""

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from internal_metrics import MetricsConfig
from internal_metrics.core.collector import Collector
from internal_metrics.engines.topology import Topology
from internal_metrics.engines.training import Training
from internal_metrics.hooks.discovery.layers import find_layers
from internal_metrics.signals.exchange import Exchange
from internal_metrics.signals.reduction import Layout

if __name__ == "__main__":
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(DeepseekV3Config(first_k_dense_replace=0))
    for preset in ("light", "standard", "full"):
        config, training = MetricsConfig(preset=preset), Training(model, None, None)
        collector = Collector(find_layers(model), config, Topology(), training, Exchange(), print)
        layout, window = (
            Layout(collector.metrics.sizes),
            sum(column.size for column in collector.context.window.columns),
        )
        sums, maxima, window = layout.sums_end, layout.maxima_end - layout.sums_end, config.interval * window
        size = 8 * (sums + maxima + window)
        print(f"{preset:9} {sums:,} sums + {maxima:,} maxima + {window:,} of the window = {size:,} bytes")
