"""Training programs with one planted fault, or with something that only looks like one. Each runs in a plain loop and
under the Trainer."""

import functools
import itertools
import random

import peft
import tokenizers
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .recipe import END, LENGTH, PAD, SIZES, Recipe

FAULTS, HEALTHY = {}, {}


def fault(question, layer=None, words="", also=()):
    return lambda program: FAULTS.setdefault(program.__name__, (program, question, layer, words, set(also)))[0]


def healthy(**statuses):
    return lambda program: HEALTHY.setdefault(program.__name__, (program, statuses))[0]


def without(batch, *names):
    return {name: value for name, value in batch.items() if name not in names}


def own_loss(recipe, function):
    recipe.loss = lambda model, batch: function(model(**without(batch, "labels")).logits, batch["labels"])


def shifted(logits, labels, places=1):
    return F.cross_entropy(logits[:, : LENGTH - places].flatten(0, 1), labels[:, places:].flatten())


def mixtral():
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, num_key_value_heads=2, pad_token_id=PAD, use_cache=False)
    )


def packed(recipe, **more):
    def edit(batch):
        positions = torch.cat([torch.arange(7), torch.arange(9)]).expand(4, -1)
        labels = batch["labels"].masked_fill(positions == 0, -100)
        return {"input_ids": batch["input_ids"], "position_ids": positions, "labels": labels, **more}

    recipe.lengths, recipe.edit = (LENGTH,) * 4, edit


def with_a_tokenizer(recipe):
    words = tokenizers.models.WordLevel(
        {word: n for n, word in enumerate(["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(61))])}
    )
    recipe.tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>", eos_token="</s>"
    )


class WithTerm(nn.Module):
    def __init__(self, inner, term):
        super().__init__()
        self.inner, self.term = inner, term

    def forward(self, **batch):
        output = self.inner(**batch)
        added, returned = self.term(output.logits.logsumexp(-1).square().mean())
        return transformers.utils.ModelOutput(loss=output.loss + 1e-3 * added, logits=output.logits, aux_loss=returned)


class Wrapped(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, hidden):
        return self.function(self, hidden)


def wrap_mlp(recipe, function):
    layer = recipe.model.model.layers[1]
    layer.mlp = Wrapped(layer.mlp, function)
    return layer.mlp


MLP = "model.layers.1.mlp"
ALL = dict.fromkeys(
    ("causal", "rows", "padding", "labels", "loss", "evaluation", "accumulation", "optimizer"), "passed"
)


@healthy(**ALL)
def plain(recipe):
    with_a_tokenizer(recipe)


@healthy(**ALL)
def left_padding_and_dropout(recipe):
    recipe.side, recipe.model = "left", recipe.llama(attention_dropout=0.3)
    wrap_mlp(recipe, lambda self, hidden: self.drop(self.inner(hidden))).drop = nn.Dropout(0.5)


@healthy(**ALL, precision="passed")
def experts_in_16_bits(recipe):
    recipe.model, recipe.autocast = mixtral(), recipe.device
    recipe.edit = lambda batch: batch | {"output_router_logits": True}


@fault("causal", "model.layers.0.self_attn", "sees what it is to predict")
def no_causal_mask(recipe):
    recipe.edit = lambda batch: (
        batch | {"attention_mask": batch["attention_mask"].bool()[:, None, None].expand(-1, 1, LENGTH, -1)}
    )


@fault("causal", MLP)
def pairs_are_pooled(recipe):
    recipe.lengths, recipe.autocast = (LENGTH,) * 4, recipe.device
    recipe.after(MLP, lambda output: output.unflatten(1, (-1, 2)).mean(2).repeat_interleave(2, 1))


@fault("causal", MLP)
def a_leak_behind_a_handwritten_loss(recipe):
    recipe.lengths = (LENGTH,) * 4
    recipe.after(MLP, lambda output: output + output.mean(1, keepdim=True))
    own_loss(recipe, lambda logits, labels: -logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None]).mean())


@healthy(causal="passed", padding="passed")
def a_prefix_that_attends_both_ways(recipe):
    def edit(batch):
        sees = torch.ones(LENGTH, LENGTH).tril().bool() | (torch.arange(LENGTH) < 5)
        batch["labels"][:, :5] = -100
        return batch | {"attention_mask": batch["attention_mask"].bool()[:, None, None] & sees}

    recipe.edit = edit


@healthy(causal="skipped", labels="passed", padding="passed", rows="passed", optimizer="passed")
def a_masked_model(recipe):
    def edit(batch):
        is_masked = (torch.rand(4, LENGTH) < 0.3) & (batch["labels"] >= 0)
        return batch | {
            "input_ids": batch["input_ids"].masked_fill(is_masked, 1),
            "labels": batch["labels"].masked_fill(~is_masked, -100),
        }

    recipe.model, recipe.edit = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)), edit
    recipe.share = lambda model, batch, step: model(**batch).loss * (batch["labels"] >= 0).sum() / 40


@healthy(causal="passed", labels="passed", padding="passed", rows="passed")
def an_encoder_and_a_decoder(recipe):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    recipe.model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=64, eos_token_id=END, **sizes)
    )


@fault("rows", MLP, "other rows")
def rows_are_centred(recipe):
    recipe.after(MLP, lambda output: output - output.mean(0))


@fault("rows", "model.layers.0.self_attn", "packed document")
def packing_with_a_mask_of_ones(recipe):
    packed(recipe, attention_mask=torch.ones(4, LENGTH).long())


@healthy(rows="passed", causal="passed")
def packing(recipe):
    packed(recipe)


@healthy(rows="passed", evaluation="passed")
def batch_norm(recipe):
    wrap_mlp(recipe, lambda self, hidden: self.norm(self.inner(hidden).mT).mT).norm = nn.BatchNorm1d(32)


@healthy(rows="passed", causal="passed")
def expert_capacity(recipe):
    def strongest(self, hidden):
        scores = hidden[..., 0]
        return self.inner(hidden) * (scores >= scores.flatten().topk(self.capacity).values[-1])[..., None]

    wrap_mlp(recipe, strongest).capacity = 20


@healthy(rows="passed", causal="skipped")
def a_contrastive_loss(recipe):
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.text = transformers.BertModel(transformers.BertConfig(**SIZES))

        def forward(self, input_ids, attention_mask):
            first = F.normalize(self.text(input_ids, attention_mask).last_hidden_state[:, 0])
            return first @ first.T

    recipe.model, recipe.edit = Towers(), lambda batch: without(batch, "labels")
    recipe.loss = lambda model, batch: F.cross_entropy(model(**batch), torch.arange(4))


@fault("padding", "model.layers.0.self_attn", "attention mask")
def left_padding_without_a_mask(recipe):
    recipe.side, recipe.edit = "left", lambda batch: without(batch, "attention_mask")


@fault("padding", None, "labels are padding")
def padding_has_labels(recipe):
    recipe.edit = lambda batch: batch | {"labels": batch["input_ids"]}


@healthy(padding="passed")
def right_padding_without_a_mask(recipe):
    recipe.edit = lambda batch: without(batch, "attention_mask")


@healthy(padding="passed", labels="skipped")
def labels_that_count_are_gathered_at_the_front(recipe):
    """As TRL's chunked loss does."""

    def gathered(logits, labels):
        logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        order = (labels < 0).argsort(stable=True)
        return F.cross_entropy(logits[order], labels[order])

    own_loss(recipe, gathered)


@fault("labels", None, "not shifted")
def labels_not_shifted(recipe):
    own_loss(recipe, functools.partial(shifted, places=0))


@fault("labels", None, "shifted twice")
def labels_shifted_twice(recipe):
    recipe.edit = lambda batch: batch | {"labels": F.pad(batch["labels"][:, 1:], (0, 1), value=-100)}


@fault("labels", None, "never a label")
def the_end_token_is_masked(recipe):
    recipe.edit = lambda batch: batch | {"labels": batch["labels"].masked_fill(batch["labels"] == END, -100)}


@fault("labels", None, "]]<pad>")
def the_rows_have_no_end_token(recipe):
    with_a_tokenizer(recipe)
    recipe.lengths = 12, LENGTH
    recipe.edit = lambda batch: {
        name: one if "mask" in name else one.masked_fill(one == END, 7) for name, one in batch.items()
    }


@healthy(labels="passed")
def the_embeddings_are_shifted_inside(recipe):
    recipe.model.model.layers[0].register_forward_pre_hook(
        lambda _, args: (F.pad(args[0], (0, 0, 1, -1), value=0.01), *args[1:])
    )
    own_loss(recipe, functools.partial(shifted, places=0))


@fault("loss", None, "softmax a second time")
def probabilities_for_logits(recipe):
    own_loss(recipe, lambda logits, labels: shifted(logits.softmax(-1), labels))


@fault("loss", "lm_head", "confident, and wrong")
def the_head_is_too_large(recipe):
    nn.init.normal_(recipe.model.lm_head.weight)


@fault("loss", None, "no graph")
def a_term_is_detached(recipe):
    recipe.model = WithTerm(recipe.model, lambda term: (term.detach(),) * 2)


@fault("loss", None, "never added")
def a_term_is_not_added(recipe):
    recipe.model = WithTerm(recipe.model, lambda term: (0, term))


@healthy(loss="passed")
def a_term_is_detached_for_logging(recipe):
    recipe.model = WithTerm(recipe.model, lambda term: (term, term.detach()))


@fault("evaluation", MLP, "training=self.training")
def dropout_in_evaluation(recipe):
    recipe.after(MLP, lambda output: F.dropout(output, 0.1))


@fault("evaluation", MLP, "times as large")
def a_scale_only_in_training(recipe):
    wrap_mlp(recipe, lambda self, hidden: self.inner(hidden) * (1 if self.training else 4))


@healthy(evaluation="skipped", causal="passed")
def noise_as_in_diffusion(recipe):
    recipe.after("model.embed_tokens", lambda output: output + 0.01 * torch.randn_like(output))


@fault("accumulation", "model.embed_tokens", "only the last one counts")
def micro_batches_are_discarded(recipe):
    recipe.clears_each_micro_batch = True


@fault("accumulation", "model.embed_tokens", "again and again")
def gradients_are_never_cleared(recipe):
    recipe.clears = False


@healthy(accumulation="passed")
def micro_batches_of_other_lengths(recipe):
    lengths, draw = itertools.cycle([(LENGTH, 12), (5, 6)]), recipe.batch
    recipe.batch = lambda: setattr(recipe, "lengths", next(lengths)) or draw()


@fault("accumulation", None, "num_items_in_batch")
def a_mean_of_means(recipe):
    micro_batches_of_other_lengths(recipe)
    recipe.averages_each = True


@fault("optimizer", "lm_head", "holds nothing that trains")
def only_frozen_parameters(recipe):
    recipe.held = [recipe.model.lm_head.weight.requires_grad_(False)]


@fault("optimizer", "lm_head", "No optimizer holds lm_head.weight")
def the_head_is_left_out(recipe):
    recipe.held = list(recipe.model.model.parameters())


@fault("optimizer", "model.embed_tokens", "No gradient reaches")
def a_block_is_detached(recipe):
    recipe.after("model.layers.0", torch.Tensor.detach)


@fault("optimizer", "model.layers.0.input_layernorm", "rounded away")
def gains_in_bfloat16(recipe):
    recipe.model.bfloat16()


@healthy(**ALL)
def lora(recipe):
    recipe.model = peft.get_peft_model(
        recipe.model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    )


@fault("optimizer", "model.layers.0.self_attn.q_proj.lora_A.default", "exactly 0")
def both_lora_factors_are_zero(recipe):
    lora(recipe)
    for name, parameter in recipe.model.named_parameters():
        parameter.data *= "lora_" not in name


@fault("precision", "model.layers.0.self_attn.q_proj", "device_type='cpu'")
def autocast_for_another_device(recipe):
    recipe.autocast = "cuda" if recipe.device == "cpu" else "cpu"


@fault("precision", MLP, "preserve_rng_state")
def a_checkpoint_draws_again(recipe):
    wrap_mlp(recipe, lambda self, hidden: self.inner(hidden) * (1 + random.random() * self.training))
    recipe.model.gradient_checkpointing_enable({"use_reentrant": True})


@fault("precision", "model.layers.1.mlp.inner.gate_proj", "use_reentrant=False", also=["optimizer"])
def a_reentrant_checkpoint_cuts_the_graph(recipe):
    recipe.model.model.requires_grad_(False)
    wrap_mlp(recipe, lambda self, hidden: checkpoint(self.inner, hidden, use_reentrant=True)).requires_grad_(True)


@healthy(**ALL, precision="passed")
def checkpointing_with_dropout(recipe):
    left_padding_and_dropout(recipe)
    recipe.model.gradient_checkpointing_enable({"use_reentrant": False})


@fault("precision", f"{MLP}.drop", "preserve_rng_state")
def a_checkpoint_ends_in_dropout_and_draws_again(recipe):
    wrap_mlp(recipe, lambda self, hidden: self.drop(self.inner(hidden))).drop = nn.Dropout(0.5)
    recipe.model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})


@fault("loss", None, "mixes up classes and positions")
def logits_are_viewed_and_not_transposed(recipe):
    own_loss(recipe, lambda logits, labels: F.cross_entropy(logits[:, :-1].reshape(4, 64, -1), labels[:, 1:]))


@healthy(loss="passed")
def logits_are_transposed(recipe):
    own_loss(recipe, lambda logits, labels: F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]))


@fault("optimizer", None, "nn.ModuleList")
def a_layer_in_a_plain_list(recipe):
    wrap_mlp(recipe, lambda self, hidden: self.more[0](self.inner(hidden))).more = [nn.Linear(32, 32)]


@healthy(optimizer="passed")
def a_frozen_layer_in_a_plain_list(recipe):
    a_layer_in_a_plain_list(recipe)
    recipe.model.get_submodule(MLP).more[0].requires_grad_(False)


@healthy(rows="passed", causal="passed")
def a_random_slope(recipe):
    wrap_mlp(recipe, lambda self, hidden: self.slope(self.inner(hidden))).slope = nn.RReLU()


@fault("causal", MLP)
def a_convolution_reaches_ahead(recipe):
    recipe.lengths = (LENGTH,) * 4
    wrap_mlp(recipe, lambda self, hidden: self.conv(hidden.mT).mT).conv = nn.Conv1d(32, 32, 3, padding=1)


class Small(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, first, second=None):
        return self.function(self.layers, first, second)


def classifier(recipe, function, inputs=lambda batch: [batch["input_ids"]], **layers):
    recipe.model = Small(function, **layers, head=nn.Linear(32, 3))
    recipe.share = lambda model, batch, _: F.cross_entropy(model(*inputs(batch)), torch.tensor([0, 1, 2, 0]))


def pooled(recipe, pool):
    def forward(layers, ids, _):
        hidden = layers.encoder(layers.table(ids), src_key_padding_mask=ids == PAD)
        return layers.head(pool(hidden, (ids != PAD)[..., None]))

    classifier(
        recipe, forward, table=nn.Embedding(64, 32), encoder=nn.TransformerEncoderLayer(32, 4, 32, batch_first=True)
    )


@fault("padding", None, "pooling")
def a_mean_over_padding_that_only_an_inner_mask_shows(recipe):
    pooled(recipe, lambda hidden, _: hidden.mean(1))


@healthy(padding="passed")
def a_mean_over_the_real_tokens(recipe):
    pooled(recipe, lambda hidden, real: (hidden * real).sum(1) / real.sum(1))


@healthy(padding="skipped")
def a_bag_of_words(recipe):
    classifier(
        recipe, lambda layers, ids, _: layers.head(layers.table(ids).sum(1) / 16), table=nn.Embedding(64, 32, PAD)
    )


@healthy(rows="skipped")
def a_graph(recipe):
    classifier(
        recipe, lambda layers, x, links: layers.head(links @ x), lambda _: [torch.randn(4, 32), torch.rand(4, 4) / 4]
    )


def _run(program, loop):
    if loop == "on_a_gpu":
        torch.set_default_device("cuda")
    recipe = Recipe()
    program(recipe)
    recipe.under_the_trainer() if loop == "under_the_trainer" else recipe.in_a_loop()


LOOPS = "in_a_loop", "under_the_trainer", "on_a_gpu"
PROGRAMS = {
    f"{name} {loop}": functools.partial(_run, program, loop)
    for name, (program, *_) in (FAULTS | HEALTHY).items()
    for loop in LOOPS
}
