"""Faults that build slowly, or come late, in runs of 2,000 steps."""

import torch

from ..cases import ANYWHERE, LATE_ONSET, LONG_STEPS, SPIKE, WHOLE_RUN, Place, planted
from ..data import VOCAB
from ..loop import LongLoop
from ..trial import Trial

ANY_SYMPTOM = (*SPIKE, "attn_logit_growth", "activation_growth", "collapse")


def _progress(loop: LongLoop) -> float:
    return max(0, loop.step - LATE_ONSET + 1) / (LONG_STEPS - LATE_ONSET)


def _with_noise(loop: LongLoop, share) -> None:
    def batch():
        tokens = loop.stream.text()["input_ids"]
        is_noise = torch.rand(tokens.shape, generator=loop.stream.random) < share()
        tokens = torch.where(is_noise, loop.stream.integers(VOCAB, *tokens.shape), tokens)
        return {"input_ids": tokens, "labels": tokens}

    loop.batch = batch


@planted(ANY_SYMPTOM, ANYWHERE, onset=LATE_ONSET, cause="learning_rate")
def rate_creeps_up(trial: Trial) -> None:
    """The learning rate grows a hundredfold over 1,000 steps."""
    loop = LongLoop(trial)
    loop.schedule = lambda: LongLoop.schedule(loop) if loop.step < LATE_ONSET else 0.6 * 100 ** _progress(loop)
    loop.run(LONG_STEPS)


@planted(SPIKE, ANYWHERE, onset=LATE_ONSET, cause="data")
def data_rots(trial: Trial) -> None:
    """Over 1,000 steps, the share of random tokens grows to a quarter."""
    loop = LongLoop(trial)
    _with_noise(loop, lambda: _progress(loop) / 4)
    loop.run(LONG_STEPS)


@planted(SPIKE, ANYWHERE, onset=LATE_ONSET, cause="data")
def late_shard_of_junk(trial: Trial) -> None:
    """For 30 steps, a fifth of the tokens are random."""
    loop = LongLoop(trial)
    _with_noise(loop, lambda: 0.2 * (LATE_ONSET <= loop.step < LATE_ONSET + 30))
    loop.run(LONG_STEPS)


@planted("attn_logit_growth", Place(layer="layers.1.self_attn"), onset=LATE_ONSET, cause="state")
def logits_creep_up(trial: Trial) -> None:
    """One layer's query and key weights grow by 0.5% a step."""
    loop = LongLoop(trial)
    attention = loop.model.model.layers[1].self_attn
    loop.run(LATE_ONSET - 1)
    loop.run(LONG_STEPS, lambda: [part.weight.data.mul_(1.005) for part in (attention.q_proj, attention.k_proj)])


@planted("activation_growth", Place(layer="layers.2"), onset=LATE_ONSET, cause="state")
def output_creeps_up(trial: Trial) -> None:
    """The last block's output grows by 0.7% a step, behind the final norm."""
    loop = LongLoop(trial)
    steps = range(LATE_ONSET, LONG_STEPS + 1)
    loop.change_output("model.layers.2", lambda output: output * 1.007 ** (loop.step - LATE_ONSET), steps)
    loop.run(LONG_STEPS)


@planted(ANY_SYMPTOM, ANYWHERE, onset=LATE_ONSET, cause="optimizer")
def weight_decay_mistyped(trial: Trial) -> None:
    """The weight decay becomes 10 in place of 0.1, and the weights fade."""
    loop = LongLoop(trial)
    loop.run(LATE_ONSET - 1)
    loop.optimizer.param_groups[0]["weight_decay"] = 10.0
    loop.run(LONG_STEPS)


@planted("schedule_restart", WHOLE_RUN, onset=LATE_ONSET)
def schedule_begins_again(trial: Trial) -> None:
    """A resume loads all but the scheduler's state."""
    loop = LongLoop(trial)
    loop.run(LATE_ONSET - 1)
    loop.resume(load_optimizer=True)
    loop.schedule_began = loop.step
    loop.run(LONG_STEPS)
