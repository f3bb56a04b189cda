"""The built-in rules."""

from . import (
    attention,
    data,
    gradients,
    no_gradient,
    nonfinite,
    optimizers,
    overflow,
    packing,
    replicas,
    routing,
    spikes,
    stalls,
    throughput,
    waiting,
)

# A record lists its alerts in this order, likely causes first.
_IN_ORDER = [
    nonfinite.nonfinite,
    attention.attn_logit_growth,
    attention.attn_entropy_collapse,
    routing.router_collapse,
    routing.expert_blowup,
    spikes.grad_spike,
    spikes.loss_spike,
    spikes.divergence,
    spikes.outlier_row,
    gradients.zero_gradient,
    gradients.grad_vanishing,
    data.no_labels,
    data.repeated_data,
    no_gradient.no_gradient,
    optimizers.stale_gradients,
    optimizers.optimizer_reset,
    overflow.skipped_steps,
    overflow.activation_growth,
    packing.packing_leak,
    replicas.replica_drift,
    stalls.not_optimized,
    stalls.stalled_weights,
    throughput.recompile,
    throughput.slowdown,
    waiting.straggler,
    waiting.data_stall,
]
RULES = {rule.kind: rule for rule in _IN_ORDER}
