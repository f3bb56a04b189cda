"""What looks like a fault, and is meant."""

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

from ..cases import healthy
from ..data import ROWS, VOCAB, Batch, Stream, examples
from ..loop import FAULT_STEPS, HEALTHY_STEPS, WARMUP, Loop, train_with_a_resume, trainer
from ..models import DECODER, SHAPE, bert, decoder, mixtral, pretrained
from ..trial import Trial


@healthy()
def long_warmup(trial: Trial) -> None:
    """Trainer: the first 60 steps of a warm-up of 2,000 from 0."""
    rows = examples(Stream(trial.seed).text(rows=480))
    options = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2000, "max_steps": 60}
    trainer(trial, decoder(), rows, learning_rate=3e-4, **options).train()


@healthy()
def gradual_unfreezing(trial: Trial) -> None:
    """The head trains first. Every 25 steps, one more block joins the optimizer."""
    model = pretrained(trial.seed)
    model.model.requires_grad_(False)
    loop = Loop(trial, model, rate=1e-4)
    for block in reversed(model.model.layers):
        loop.run(loop.step + 25)
        loop.optimizer.add_param_group({"params": list(block.requires_grad_(True).parameters())})
    loop.run(HEALTHY_STEPS)


class Tagger(nn.Module):
    """A head on each of BERT's tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.bert, self.head = bert(transformers.BertModel), nn.Linear(SHAPE["hidden_size"], VOCAB)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.bert(input_ids).last_hidden_state)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


@healthy()
def unused_pooler(trial: Trial) -> None:
    """Masked language modelling on a `BertModel`, whose pooler gets no gradient."""
    loop = Loop(trial, Tagger(), rate=1e-3)

    def batch() -> Batch:
        tokens = loop.stream.text()["input_ids"]
        hidden = loop.stream.integers(100, *tokens.shape) < 15
        return {"input_ids": tokens.masked_fill(hidden, 1), "labels": tokens.masked_fill(~hidden, -100)}

    loop.batch, loop.loss = batch, lambda batch: loop.model(**batch)["loss"]
    loop.run(FAULT_STEPS)


@healthy()
def idle_experts(trial: Trial) -> None:
    """32 experts share 32 tokens a step, so that many get none."""
    loop = Loop(trial, mixtral(experts=32), rate=1e-3)
    loop.batch = lambda: loop.stream.text(rows=1)
    loop.run(FAULT_STEPS)


@healthy()
def layer_drop(trial: Trial) -> None:
    """OPT skips each block on a fifth of the steps."""
    Loop(trial, decoder("opt", ffn_dim=128, word_embed_proj_dim=64, layerdrop=0.2), rate=1e-3).run(HEALTHY_STEPS)


@healthy()
def text_only_batches(trial: Trial) -> None:
    """LLaVA, with pictures in three batches of ten."""
    picture_token = 1
    tower = transformers.CLIPVisionConfig(**SHAPE | {"num_hidden_layers": 2}, image_size=16, patch_size=8)
    language = transformers.LlamaConfig(**DECODER | {"num_hidden_layers": 2})
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=language, image_token_index=picture_token, vision_feature_layer=-1
    )
    loop = Loop(trial, transformers.LlavaForConditionalGeneration(config), rate=1e-3)

    def batch() -> Batch:
        batch = loop.stream.text()
        if loop.stream.integers(10, 1) < 3:
            batch["input_ids"][:, :4], batch["labels"][:, :4] = picture_token, -100
            batch["pixel_values"] = loop.stream.pictures(ROWS)["pixel_values"]
        return batch

    loop.batch = batch
    loop.run(HEALTHY_STEPS)


@healthy()
def resume(trial: Trial) -> None:
    """Trainer: a stop, and a resume from the whole checkpoint."""
    train_with_a_resume(trial, examples(Stream(trial.seed).text(rows=800)), max_steps=FAULT_STEPS)


@healthy()
def packing(trial: Trial) -> None:
    """Packed rows, from whose positions the model makes its mask."""
    loop = Loop(trial)
    loop.batch = loop.stream.packed
    loop.run(FAULT_STEPS)


@healthy()
def some_batches_without_labels(trial: Trial) -> None:
    """Trainer: one row to a batch, and one row in ten has lost its answer to truncation."""
    batch = Stream(trial.seed).text(rows=HEALTHY_STEPS)
    batch["labels"][:, :16] = -100
    batch["labels"][::10] = -100
    trainer(trial, pretrained(trial.seed), examples(batch), per_device_train_batch_size=1).train()


@healthy(ranks=2)
def data_parallel(trial: Trial) -> None:
    """DDP on two ranks."""
    Loop(trial, DistributedDataParallel(decoder())).run(FAULT_STEPS)


@healthy(ranks=2)
def local_sgd(trial: Trial) -> None:
    """torch's post-local SGD: after the warm-up, two ranks average their weights every 8 steps."""
    model = DistributedDataParallel(decoder())
    alone, _ = dist.new_subgroups(group_size=1)
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=WARMUP)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    loop, averager = Loop(trial, model), PeriodicModelAverager(period=8, warmup_steps=WARMUP)

    def update() -> None:
        Loop.update(loop)
        with torch.no_grad():
            averager.average_parameters(model.parameters())

    loop.update = update
    loop.run(FAULT_STEPS)
