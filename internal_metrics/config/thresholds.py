"""When each alert fires."""

from .settings import Count, Factor, Positive, Settings, Share, with_args_section


@with_args_section
class Thresholds(Settings):
    """The limits of the built-in alert rules. A sample is one sampled step.

    Example:
        `MetricsConfig(thresholds=Thresholds(attn_logit=200))`, or just `thresholds={"attn_logit": 200}`.
    """

    attn_logit: Positive = 100.0
    """`attn_logit_growth` needs a layer's largest logit above this."""
    growth: Factor = 2.0
    """`attn_logit_growth` and `expert_blowup` also need this multiple of the layer's value at the start."""
    attn_entropy: Positive = 0.25
    """`attn_entropy_collapse` needs an entropy below this many nats."""
    attn_entropy_fall: Positive = 0.75
    """`attn_entropy_collapse` also needs a fall of this many nats: a layer's since the start, or one head's lately."""
    router_concentration: Share = 0.8
    """`router_collapse`: MaxVio over its largest possible value. 0 is even; at 1 an expert gets every token."""
    dead_experts: Share = 0.5
    """`router_collapse`: the share of a router's experts that get no token."""
    expert_ratio: Factor = 20.0
    """`expert_blowup` needs an expert's output RMS above this multiple of the median expert's."""
    grad_spike: Factor = 10.0
    """`grad_spike`: the total gradient norm over its level."""
    loss_spike: Positive = 0.2
    """`loss_spike`: the loss's rise, as a share of its recent level."""
    spike_steps: Count = 3
    """High steps in a row that make `loss_spike` or `grad_spike` an alert. Fewer are a note."""
    divergence: Positive = 0.3
    """`divergence`: the loss's rise, as a share of its lowest level."""
    divergence_steps: Count = 50
    """Steps that the loss must stay that high."""
    loss_rise: Positive | None = None
    """The least rise that `loss_spike` and `divergence` count, in the loss's own units. By default any."""
    outlier_row: Positive = 4.0
    """How far a row's score must lead the others', in their usual standard deviations on a log scale."""
    grad_rms: Positive | None = None
    """`grad_vanishing`: the lowest healthy gradient RMS. By default Adam's epsilon, or 1e-8 without one."""
    recompiles: Count = 1
    """`recompile`: recompilations between two samples, after warm-up."""
    slowdown: Factor = 2.0
    """`slowdown`: a step's time over its recent level, both in all and per token."""
    slowdown_seconds: Positive = 0.05
    """`slowdown`, `straggler` and `data_stall` also need the step to lose this many seconds."""
    straggler: Factor = 1.5
    """`straggler`: one rank's time over the other ranks', without the time that they wait for each other."""
    data_stall: Share = 0.5
    """`data_stall`: the share of a step's time that is spent before it begins."""
    activation_growth: Factor = 8.0
    """`activation_growth`: how many times a block's output RMS must grow, faster than training explains."""
    patience: Count = 3
    """Samples in a row that `attn_entropy_collapse`, `router_collapse`, `grad_vanishing` and `slowdown` wait for."""
    recovery: Count = 3
    """Healthy samples in a row that end an episode, after which its alert can fire again."""
