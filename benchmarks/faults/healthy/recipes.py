"""Everyday training, through the libraries that people use for it."""

import math

import datasets
import torch
import transformers
import trl

from ..cases import healthy
from ..data import EOS, PAD, VOCAB, Stream, examples, phrases, tokenizer
from ..loop import HEALTHY_STEPS, RATE, WARMUP, Loop, arguments, callbacks, trainer
from ..models import SHAPE, bert, decoder, lora_config, mixtral, pretrained
from ..trial import Trial


def _cosine(loop: Loop) -> None:
    loop.schedule = lambda: min(loop.step / WARMUP, 0.55 + 0.45 * math.cos(math.pi * loop.step / HEALTHY_STEPS))
    loop.run(HEALTHY_STEPS)


def _completions(seed: int, count: int) -> datasets.Dataset:
    """The answer is the prompt's next few words, in capitals."""
    rows = [{"prompt": text[:8], "completion": text[8:].upper()} for text in phrases(seed, count, 14)]
    return datasets.Dataset.from_list(rows)


@healthy()
def dense_pretraining(trial: Trial) -> None:
    """Trainer: GPT-2 with dropout and tied embeddings, two micro-batches, evaluation, a cosine from 0 to 0."""
    config = transformers.GPT2Config(vocab_size=VOCAB, n_embd=64, n_layer=3, n_head=4, n_positions=64, use_cache=False)
    rows = examples(Stream(trial.seed).text(rows=900))
    options = {"learning_rate": 1e-3, "warmup_steps": 20, "lr_scheduler_type": "cosine", "weight_decay": 0.1}
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    options = arguments(trial, eval_strategy="steps", eval_steps=25, **options)
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, options, None, rows[:800], rows[800:], callbacks=callbacks(trial)).train()


@healthy()
def moe_pretraining(trial: Trial) -> None:
    """Mixtral with 8 experts, and a balancing loss of 0.01 for each layer."""
    _cosine(Loop(trial, mixtral(), rate=1e-3))


@healthy()
def sft(trial: Trial) -> None:
    """TRL's `SFTTrainer` on completions, for three epochs, with gradient checkpointing."""
    options = arguments(trial, trl.SFTConfig, learning_rate=1e-4, warmup_steps=5, gradient_checkpointing=True)
    rows = _completions(trial.seed, 270)
    trl.SFTTrainer(
        pretrained(trial.seed), options, train_dataset=rows, processing_class=tokenizer(), callbacks=callbacks(trial)
    ).train()


@healthy()
def lora(trial: Trial) -> None:
    """`SFTTrainer` with LoRA on every linear layer of a bfloat16 model. B starts at 0."""
    trl.SFTTrainer(
        pretrained(trial.seed).bfloat16(),
        arguments(trial, trl.SFTConfig, learning_rate=2e-4, warmup_steps=5, bf16=True),
        train_dataset=_completions(trial.seed, 800),
        processing_class=tokenizer(),
        peft_config=lora_config(target_modules="all-linear", lora_dropout=0.05, task_type="CAUSAL_LM"),
        callbacks=callbacks(trial),
    ).train()


@healthy()
def dpo(trial: Trial) -> None:
    """TRL's `DPOTrainer` with LoRA, which learns to prefer text to its reverse."""
    rows = [{"prompt": text[:8], "chosen": text[8:], "rejected": text[:7:-1]} for text in phrases(trial.seed, 320, 14)]
    trl.DPOTrainer(
        pretrained(trial.seed),
        args=arguments(trial, trl.DPOConfig, learning_rate=1e-4, per_device_train_batch_size=4, max_steps=80),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        peft_config=lora_config(task_type="CAUSAL_LM"),
        callbacks=callbacks(trial),
    ).train()


@healthy()
def grpo(trial: Trial) -> None:
    """TRL's `GRPOTrainer`, with a reward of 0 or 1 that often ties."""

    def has_an_s(completions, **_):
        return [float("s" in completion) for completion in completions]

    options = {"learning_rate": 1e-5, "num_generations": 4, "max_completion_length": 6, "max_steps": 60}
    trl.GRPOTrainer(
        pretrained(trial.seed),
        has_an_s,
        arguments(trial, trl.GRPOConfig, **options),
        train_dataset=datasets.Dataset.from_dict({"prompt": phrases(trial.seed, 120, 6, 12)}),
        processing_class=tokenizer(),
        callbacks=callbacks(trial),
    ).train()


@healthy()
def classification(trial: Trial) -> None:
    """Trainer: BERT tells text from text without its e's, on padded rows. One label in 50 is wrong."""
    rows = [
        {"input_ids": [EOS, *(text.replace("e", "x") if index % 2 else text).encode()], "label": index % 2}
        for index, text in enumerate(phrases(trial.seed, 800, 16))
    ]
    for row in rows[::49]:
        row["label"] = 1 - row["label"]
    model, pad = bert(transformers.BertForSequenceClassification), transformers.DataCollatorWithPadding(tokenizer())
    trainer(trial, model, rows, pad, learning_rate=1e-3, warmup_steps=WARMUP).train()


@healthy()
def seq2seq(trial: Trial) -> None:
    """Trainer: T5 with Adafactor learns to write in capitals."""
    shape = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4, "vocab_size": VOCAB}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**shape, decoder_start_token_id=PAD))
    rows = [
        {"input_ids": list(text.encode()), "labels": [*text.upper().encode(), EOS]}
        for text in phrases(trial.seed, 640, 6, 16)
    ]
    pad = transformers.DataCollatorForSeq2Seq(tokenizer(), model)
    trainer(trial, model, rows, pad, learning_rate=1e-3, optim="adafactor", max_steps=80).train()


@healthy()
def vision(trial: Trial) -> None:
    """Trainer: ViT sorts noisy stripes by their direction."""
    config = transformers.ViTConfig(**SHAPE, image_size=16, patch_size=4, num_labels=4)
    rows = examples(Stream(trial.seed).pictures(800))
    options = {"learning_rate": 1e-3, "warmup_steps": WARMUP, "weight_decay": 0.05, "lr_scheduler_type": "cosine"}
    trainer(trial, transformers.ViTForImageClassification(config), rows, **options).train()


@healthy()
def fp16(trial: Trial) -> None:
    """fp16 autocast, with a `GradScaler` that starts at 2²⁴ and tries to double every 20 steps."""
    loop = Loop(trial)
    loop.use_fp16()
    loop.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=20)
    _cosine(loop)


@healthy()
def pure_bf16(trial: Trial) -> None:
    """Gemma with bfloat16 weights. Its gains are stored around 0, where rounding lets them move."""
    _cosine(Loop(trial, decoder("gemma").bfloat16(), rate=RATE))


@healthy()
def sgd_with_kept_gradients(trial: Trial) -> None:
    """SGD with momentum under bf16 autocast, and `zero_grad(set_to_none=False)` before each forward pass."""
    loop = Loop(trial, rate=0.1)
    loop.optimizer, loop.autocast = torch.optim.SGD(loop.model.parameters(), 0.1, momentum=0.9), torch.bfloat16
    loop.zero_grad = lambda: None
    loop.loss = lambda batch: loop.optimizer.zero_grad(set_to_none=False) or loop.model(**batch).loss
    _cosine(loop)
