"""Faults that keep parameters from learning, or spoil their updates."""

import peft
import torch
from torch import nn

from ..cases import ANYWHERE, ONSET, WHOLE_RUN, Place, planted
from ..data import VOCAB, Stream, examples
from ..loop import EARLY_FAULT_STEPS, FAULT_STEPS, Loop, train_with_a_resume, trainer
from ..models import decoder, lora_config, pretrained, with_lora
from ..trial import Trial


@planted("no_gradient", Place(named="layers.0"))
def detached_block(trial: Trial) -> None:
    """The first block's output is detached."""
    loop = Loop(trial)
    loop.change_output("model.layers.0", torch.detach)
    loop.run()


@planted("no_gradient", Place(named="lora_"), onset=1)
def reentrant_checkpoint_cuts_lora(trial: Trial) -> None:
    """Reentrant checkpointing behind frozen embeddings: the head learns, and no adapter does."""
    model = with_lora(pretrained(trial.seed), modules_to_save=["lm_head"])
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    Loop(trial, model, rate=2e-4).run(EARLY_FAULT_STEPS)


@planted("no_gradient", Place(named="layers.1"), onset=1)
def adapter_bypassed(trial: Trial) -> None:
    """Trainer: one layer calls its base projection, and passes its adapter by."""
    model = with_lora(pretrained(trial.seed))
    projection = model.get_submodule("base_model.model.model.layers.1.self_attn.v_proj")
    projection.forward = projection.base_layer.forward
    rows = examples(Stream(trial.seed).text(rows=400))
    trainer(trial, model, rows, learning_rate=2e-4, max_steps=EARLY_FAULT_STEPS).train()


@planted("no_gradient", Place(named="lora_"), onset=1)
def both_lora_factors_zero(trial: Trial) -> None:
    """LoRA's A starts at 0 as B does, so both gradients are exactly 0."""
    model = with_lora(pretrained(trial.seed))
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            nn.init.zeros_(parameter)
    Loop(trial, model, rate=2e-4).run(EARLY_FAULT_STEPS)


@planted("not_optimized", Place(named="lm_head"), onset=1)
def head_replaced_after_the_optimizer(trial: Trial) -> None:
    """The head is replaced after the optimizer was built."""
    loop = Loop(trial)
    loop.model.lm_head = nn.Linear(loop.model.config.hidden_size, VOCAB, bias=False)
    loop.run(EARLY_FAULT_STEPS)


@planted("not_optimized", Place(named="layers.1"))
def unfrozen_but_not_added(trial: Trial) -> None:
    """A block is unfrozen, and not added to the optimizer."""
    model = decoder()
    block = model.model.layers[1].requires_grad_(False)
    loop = Loop(trial, model)
    loop.run_to_onset()
    block.requires_grad_(True)
    loop.run()


@planted("not_optimized", Place(named="lora_"), onset=1)
def lora_added_after_the_optimizer(trial: Trial) -> None:
    """The optimizer has the base model's parameters, and LoRA comes later."""
    loop = Loop(trial, pretrained(trial.seed), rate=2e-4)
    loop.model = peft.get_peft_model(loop.model, lora_config())
    loop.run(EARLY_FAULT_STEPS)


@planted("stalled_weights", WHOLE_RUN, onset=1)
def scheduler_never_steps(trial: Trial) -> None:
    """The rate stays at the warm-up's first value, 0."""
    loop = Loop(trial)
    loop.schedule = lambda: 0.0
    loop.run(EARLY_FAULT_STEPS)


@planted("stalled_weights", WHOLE_RUN)
def schedule_ends_early(trial: Trial) -> None:
    """The schedule reaches 0 halfway through the run."""
    loop = Loop(trial)
    loop.schedule = lambda: max(0.0, min(loop.step / 10, (ONSET - loop.step) / (ONSET - 10)))
    loop.run()


@planted("stalled_weights", WHOLE_RUN)
def optimizer_not_stepped(trial: Trial) -> None:
    """`optimizer.step()` is no longer called."""
    loop = Loop(trial)
    loop.run_to_onset()
    loop.update = lambda: None
    loop.run()


@planted("stalled_weights", Place(named="layers.1"), onset=1)
def one_group_has_no_rate(trial: Trial) -> None:
    """Of the rates by layer, one block's is 0."""
    model = decoder()
    stuck = list(model.model.layers[1].parameters())
    rest = [parameter for name, parameter in model.named_parameters() if "layers.1." not in name]
    Loop(trial, model, parameters=[{"params": rest}, {"params": stuck, "factor": 0.0}]).run(EARLY_FAULT_STEPS)


@planted("stalled_weights", Place(named="norm"), onset=1)
def bf16_rounds_the_gains_back(trial: Trial) -> None:
    """The weights are bfloat16 and the rate is 3e-4, too small for gains near 1."""
    Loop(trial, decoder().bfloat16(), rate=3e-4).run(EARLY_FAULT_STEPS)


@planted("stalled_weights", ANYWHERE, onset=1)
def bf16_rounds_most_back(trial: Trial) -> None:
    """Trainer: fine-tuning bfloat16 weights at a rate of 1e-6."""
    rows = examples(Stream(trial.seed).text(rows=400))
    trainer(trial, pretrained(trial.seed).bfloat16(), rows, learning_rate=1e-6, max_steps=EARLY_FAULT_STEPS).train()


@planted("stale_gradients", WHOLE_RUN, onset=1)
def zero_grad_missing(trial: Trial) -> None:
    """`zero_grad` is never called, and nothing is clipped."""
    loop = Loop(trial)
    loop.zero_grad, loop.clip = lambda: None, None
    loop.run(EARLY_FAULT_STEPS)


@planted("stale_gradients", WHOLE_RUN)
def zero_grad_missing_under_clipping(trial: Trial) -> None:
    """`zero_grad` is no longer called, and clipping keeps the sum small."""
    loop = Loop(trial)
    loop.run_to_onset()
    loop.zero_grad = lambda: None
    loop.run()


@planted("stale_gradients", Place(named="lm_head"), onset=1)
def head_never_zeroed(trial: Trial) -> None:
    """`zero_grad` is called on the backbone alone."""
    loop = Loop(trial)
    loop.zero_grad = loop.model.model.zero_grad
    loop.run(EARLY_FAULT_STEPS)


@planted("optimizer_reset", WHOLE_RUN)
def resume_without_moments(trial: Trial) -> None:
    """A resume loads all but the optimizer's state."""
    loop = Loop(trial)
    loop.run_to_onset()
    loop.resume(load_optimizer=False)
    loop.run()


@planted("optimizer_reset", WHOLE_RUN)
def resume_from_save_only_model(trial: Trial) -> None:
    """Trainer: a resume from a checkpoint of `save_only_model=True`."""
    rows = examples(Stream(trial.seed).text(rows=800))
    train_with_a_resume(trial, rows, save_only_model=True, max_steps=FAULT_STEPS)
