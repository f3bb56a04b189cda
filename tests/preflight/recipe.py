"""The training script that each program of `programs.py` changes."""

import torch
import transformers
from torch import nn
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
PAD, END, LENGTH = 0, 2, 16


class Recipe:
    """A Llama on padded rows, with two micro-batches to a step. A program replaces some of its parts."""

    lengths, side, autocast, held, rate = (LENGTH, 12, 9, 14), "right", None, None, 1e-3
    clears_each_micro_batch = averages_each = False
    clears = True

    def __init__(self):
        torch.manual_seed(0)
        self.model = self.llama()
        self.device = self.model.device.type

    @staticmethod
    def llama(**changes):
        return LlamaForCausalLM(
            transformers.LlamaConfig(**SIZES, **{"pad_token_id": PAD, "use_cache": False} | changes)
        )

    def batch(self):
        ids, mask = torch.full((len(self.lengths), LENGTH), PAD), torch.zeros(len(self.lengths), LENGTH).long()
        for row, length in enumerate(self.lengths):
            span = slice(0, length) if self.side == "right" else slice(LENGTH - length, None)
            ids[row, span], mask[row, span] = torch.cat([torch.randint(3, 64, (length - 1,)), torch.tensor([END])]), 1
        return self.edit({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})

    def edit(self, batch):
        return batch

    def loss(self, model, batch):
        return model(**batch).loss

    def after(self, name, change):
        self.model.get_submodule(name).register_forward_hook(lambda _, __, output: change(output))

    def optimizer(self):
        return torch.optim.AdamW(self.held or [one for one in self.model.parameters() if one.requires_grad], self.rate)

    def share(self, model, batch, step):
        """This micro-batch's part of the step's loss."""
        counts = [int((one["labels"][..., 1:] >= 0).sum()) if "labels" in one else 1 for one in (batch, *step)]
        if self.clears_each_micro_batch:
            model.zero_grad()
        with torch.autocast(self.autocast or self.device, torch.bfloat16, enabled=self.autocast is not None):
            loss = self.loss(model, batch)
        return loss / len(step) if self.averages_each or not sum(counts) else loss * counts[0] / sum(counts[1:])

    def in_a_loop(self):
        optimizer = self.optimizer()
        self.model.train()
        while True:
            step = [self.batch(), self.batch()]
            for batch in step:
                self.share(self.model, batch, step).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            optimizer.step()
            if self.clears:
                optimizer.zero_grad()

    def under_the_trainer(self):
        recipe = self

        class Own(Trainer):
            def get_batch_samples(self, *args):
                self.step, _ = super().get_batch_samples(*args)
                return self.step, None

            def compute_loss(self, model, inputs, **_):
                return recipe.share(model, inputs, self.step) * len(self.step)

        if not self.clears:
            self.model.zero_grad = lambda: None
        options = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1, "remove_unused_columns": False}
        arguments = TrainingArguments("out", max_steps=500, use_cpu=True, report_to=[], disable_tqdm=True, **options)
        Own(self.model, arguments, lambda _: self.batch(), [{"x": 0}] * 99, optimizers=(self.optimizer(), None)).train()
