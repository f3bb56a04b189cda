"""Faults between two data-parallel ranks."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..cases import ANYWHERE, Place, planted
from ..data import Stream
from ..loop import EARLY_FAULT_STEPS, Loop
from ..models import decoder
from ..trial import Trial


def _loop(trial: Trial) -> Loop:
    return Loop(trial, DistributedDataParallel(decoder()))


@planted("replica_drift", ANYWHERE, onset=1, ranks=2)
def forward_bypasses_ddp(trial: Trial) -> None:
    """The loop calls `model.module`, so no gradient is reduced."""
    loop = _loop(trial)
    loop.loss = lambda batch: loop.model.module(**batch).loss
    loop.run(EARLY_FAULT_STEPS)


@planted("replica_drift", Place(named="layers.1"), ranks=2)
def unfrozen_after_wrapping(trial: Trial) -> None:
    """A block is unfrozen that DDP saw frozen, and so does not reduce."""
    model = decoder()
    block = model.model.layers[1].requires_grad_(False)
    loop = Loop(trial, DistributedDataParallel(model), parameters=list(model.parameters()))
    loop.run_to_onset()
    block.requires_grad_(True)
    loop.run()


@planted("replica_drift", Place(named="layers.1"), ranks=2)
def one_rank_clamps_a_gain(trial: Trial) -> None:
    """Rank 0 alone clamps one norm's gains to at most 1."""
    loop = _loop(trial)
    gains = loop.model.module.model.layers[1].input_layernorm.weight
    loop.run_to_onset()
    loop.run(after_step=lambda: dist.get_rank() == 0 and gains.data.clamp_(max=1.0))


@planted("repeated_data", ANYWHERE, onset=1, ranks=2)
def no_distributed_sampler(trial: Trial) -> None:
    """Both ranks draw their batches with one seed."""
    loop = _loop(trial)
    loop.stream = Stream(trial.seed)
    loop.run(EARLY_FAULT_STEPS)


@planted("repeated_data", ANYWHERE, ranks=2)
def loader_state_from_rank_0(trial: Trial) -> None:
    """A resume gives both ranks the same loader's state."""
    loop = _loop(trial)
    loop.run_to_onset()
    loop.resume(load_optimizer=True)
    loop.stream = Stream(trial.seed + 1)
    loop.run()


@planted("straggler", Place(rank=1), ranks=2)
def one_rank_is_slow(trial: Trial) -> None:
    """Rank 1's forward pass slows, so that a step takes three times as long."""
    loop = _loop(trial)
    if dist.get_rank() == 1:
        loop.model.module.model.norm.register_forward_hook(lambda *_: loop.wait())
    loop.run()


@planted(("data_stall", "straggler"), Place(rank=1), ranks=2)
def one_loader_is_slow(trial: Trial) -> None:
    """Rank 1's loader begins to take twice as long as the step."""
    loop = _loop(trial)
    if dist.get_rank() == 1:
        loop.batch = lambda: loop.wait() or loop.stream.text()
    loop.run()
