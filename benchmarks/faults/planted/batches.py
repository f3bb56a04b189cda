"""Faults in the data, its labels and its masks."""

import torch
import transformers

from ..cases import ANYWHERE, ONSET, SPIKE, WHOLE_RUN, Place, planted
from ..data import LENGTH, ROWS, VOCAB, Stream, examples
from ..loop import EARLY_FAULT_STEPS, Loop, trainer
from ..models import decoder, pretrained, with_lora
from ..trial import Trial


@planted(SPIKE, ANYWHERE, cause="data")
def corrupt_shard(trial: Trial) -> None:
    """Six batches are random tokens."""
    loop = Loop(trial)
    loop.run_to_onset()
    loop.batch = lambda: dict.fromkeys(("input_ids", "labels"), loop.stream.integers(VOCAB, ROWS, LENGTH))
    loop.run(ONSET + 5)
    del loop.batch
    loop.run()


@planted(SPIKE, Place(row=2), cause="data")
def corrupt_row(trial: Trial) -> None:
    """One row of four is random tokens, in six batches of a fine-tuning run."""
    loop = Loop(trial, pretrained(trial.seed), rate=1e-4)

    def batch():
        tokens = loop.stream.text(rows=4)["input_ids"]
        if ONSET <= loop.step < ONSET + 6:
            tokens[2] = loop.stream.integers(VOCAB, LENGTH)
        return {"input_ids": tokens, "labels": tokens}

    loop.batch = batch
    loop.run()


@planted(SPIKE, ANYWHERE, cause="data")
def labels_shifted_twice(trial: Trial) -> None:
    """The loader begins to shift the labels, which the model shifts again."""
    loop = Loop(trial, pretrained(trial.seed), rate=1e-4)

    def batch():
        tokens = loop.stream.text(length=LENGTH + 1)["input_ids"]
        return {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}

    loop.run_to_onset()
    loop.batch = batch
    loop.run()


@planted("no_labels", WHOLE_RUN, onset=1)
def template_never_matches(trial: Trial) -> None:
    """Trainer with LoRA: the collator finds no answer, and masks every label."""
    batch = Stream(trial.seed).text(rows=400)
    batch["labels"].fill_(-100)
    model = with_lora(pretrained(trial.seed))
    trainer(trial, model, examples(batch), learning_rate=2e-4, max_steps=EARLY_FAULT_STEPS).train()


@planted("no_labels", WHOLE_RUN)
def answers_truncated(trial: Trial) -> None:
    """The prompts come to fill the rows, so the loss is NaN."""
    loop = Loop(trial)
    loop.run_to_onset()
    loop.batch = lambda: loop.stream.text() | {"labels": torch.full((ROWS, LENGTH), -100)}
    loop.run()


@planted("no_labels", WHOLE_RUN)
def masked_loss_is_zero(trial: Trial) -> None:
    """Every label is masked, and a guarded division makes the loss 0."""
    loop = Loop(trial)
    loop.loss = lambda batch: (
        loop.model(**batch, num_items_in_batch=(batch["labels"][:, 1:] >= 0).sum().clamp(min=1)).loss
    )
    loop.run_to_onset()
    loop.batch = lambda: loop.stream.text() | {"labels": torch.full((ROWS, LENGTH), -100)}
    loop.run()


@planted("packing_leak", ANYWHERE, onset=1)
def packed_with_a_mask_of_ones(trial: Trial) -> None:
    """Trainer: packed rows come with a mask of ones, so SDPA ignores their positions."""
    stream = Stream(trial.seed)
    rows = [row for _ in range(EARLY_FAULT_STEPS) for row in examples(stream.packed())]
    rows = [row | {"attention_mask": torch.ones(LENGTH, dtype=torch.long)} for row in rows]
    trainer(trial, pretrained(trial.seed), rows, max_steps=EARLY_FAULT_STEPS).train()


@planted("packing_leak", ANYWHERE)
def packing_breaks_in_eager(trial: Trial) -> None:
    """Eager attention: rightly packed rows begin to come with a mask of ones."""
    loop = Loop(trial, decoder(attn_implementation="eager"))
    loop.batch = loop.stream.packed
    loop.run_to_onset()
    loop.batch = lambda: loop.stream.packed() | {"attention_mask": torch.ones(ROWS, LENGTH, dtype=torch.long)}
    loop.run()


@planted("packing_leak", ANYWHERE, onset=1)
def flattened_with_the_cache_on(trial: Trial) -> None:
    """`DataCollatorWithFlattening` with `use_cache=True`, under which the model makes no mask from positions."""
    loop = Loop(trial, decoder(use_cache=True))
    flatten = transformers.DataCollatorWithFlattening()
    loop.batch = lambda: flatten([{"input_ids": row} for row in loop.stream.text(rows=4)["input_ids"].tolist()])
    loop.run(EARLY_FAULT_STEPS)
