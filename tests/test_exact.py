"""Promise 2: a value describes the real tokens of the whole step, however they are laid out."""

import copy

import pytest
import torch
import transformers

from . import zoo
from .reference import Reference, mismatches, without_noise
from .support import absent, build, checkpointed, measure, packed, padded, values

QUIET = {"gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}}
LAYOUTS = {
    "right": lambda: [padded([12, 7, 3])],
    "left": lambda: [padded([12, 7, 3], "left")],
    "packed": lambda: [packed([5, 9, 4])],
    "uneven": lambda: [padded([11, 4]), padded([6], seed=1), padded([3, 9, 2], "left", seed=2)],
}


def sharp(name, *args, **overrides):
    """Larger weights than the usual initialisation, so that attention and routing are far from uniform."""
    return build(name, *args, initializer_range=0.1, **QUIET.get(name, {}), **overrides)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize(
    ("layout", "backend", "reentrant"),
    [
        *((layout, backend, None) for layout in LAYOUTS for backend in ("sdpa", "eager")),
        *((layout, "sdpa", reentrant) for layout in ("uneven", "packed") for reentrant in (True, False)),
    ],
)
def test_values_match_float64(name, layout, backend, reentrant):
    model, batches = sharp(name, backend), LAYOUTS[layout]()
    if layout in ("left", "uneven"):  # no loss on what a pad predicts, which differs between backends
        for batch in batches:
            batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = -100
    reference = Reference(model)
    for batch in batches:
        reference.run(batch, backward=True)
    if reentrant is not None:
        checkpointed(model, reentrant)
    record, coverage = measure(model, *batches)

    stack = "transformer.h" if name == "gpt2" else "model.layers"
    embeddings = ["transformer.wte", "transformer.wpe"] if name == "gpt2" else ["model.embed_tokens"]
    blocks = [*embeddings, *(f"{stack}.{n}" for n in range(4)), "lm_head"]
    mlp = next(path for path, _ in model.named_modules() if path in (f"{stack}.3.mlp", f"{stack}.3.block_sparse_moe"))
    expected = reference.tags() | reference.block_tags(blocks, "lm_head")
    expected |= reference.parameter_tags([*blocks, *reference.attention, *reference.routing, mlp])
    expected["tokens/step"] = sum(int(batch.get("attention_mask", batch["input_ids"] >= 0).sum()) for batch in batches)
    assert len(reference.attention) == 4
    assert not mismatches(record, expected)
    assert absent(coverage) == ["throughput/mfu"]


def test_the_reference_can_fail():
    model, batch = sharp("mixtral"), padded([12, 3])
    record, _ = measure(model, batch)
    unmasked = Reference(model).run({"input_ids": batch["input_ids"]}).tags()
    assert {"attn_entropy", "expert_load", "router_z"} <= {tag.split("/")[0] for tag in mismatches(record, unmasked)}


def test_padding_and_packing_change_nothing():
    model, row = sharp("qwen3_moe"), packed([5, 9])
    documents = [{"input_ids": ids} for ids in row["input_ids"].split([5, 9], 1)]
    del row["labels"]
    apart, _ = measure(model, *documents, backward=False)
    together, _ = measure(model, row, backward=False)
    assert not mismatches(together, values(apart))
    flops = [r["scalars"]["throughput/tflops"] * r["scalars"]["throughput/step_seconds"] for r in (apart, together)]
    assert flops[0] == pytest.approx(flops[1])


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize("own_mask", [False, True])
def test_cross_attention_uses_its_queries_own_padding(name, own_mask):
    model, target = without_noise(build(name)), padded([3, 10], seed=1)
    batch = padded([10, 4]) | {"labels": target["labels"]}
    if own_mask:
        batch["decoder_attention_mask"] = padded([5, 10])["attention_mask"]
    reference = Reference(model).run(batch)
    expected = reference.tags() | reference.block_tags(["lm_head"], "lm_head")
    expected |= {"tokens/step": 14 + (15 if own_mask else 13), "tokens/labelled": 13}
    assert not mismatches(measure(model, batch)[0], expected)


def test_soft_capping_and_windows_with_large_scores():
    model, batch = build("gemma2", "eager", initializer_range=0.5, attn_logit_softcapping=5.0), padded([24, 13])
    record, _ = measure(model, batch)
    assert 4 < record["scalars"]["summary/attn_max_logits"] <= 5
    assert not mismatches(record, Reference(model).run(batch).tags())


@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_both_towers_of_a_vision_language_model(name):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 4}
    if name == "llava":
        config = transformers.LlavaConfig(vision_config=vision, text_config=zoo.config("llama"), image_token_index=2)
    else:
        sizes = {"mm_tokens_per_image": 16, "image_token_index": 2}
        config = transformers.Gemma3Config(vision_config=vision, text_config=zoo.config("gemma3_text"), **sizes)
    model = transformers.AutoModelForImageTextToText.from_config(config).train()
    batch = padded([17, 16]) if name == "llava" else padded([20, 17])  # llava: as many tokens as a tower has
    batch["input_ids"][:, :16] = 2
    batch |= {"pixel_values": torch.randn(2, 3, 16, 16), "token_type_ids": (batch["input_ids"] == 2).long()}
    expected = Reference(model).run(batch).tags()
    expected = {tag: value for tag, value in expected.items() if ".head." not in tag}  # SigLIP's pooling
    assert sum("vision_tower" in tag for tag in expected) == 14
    assert not mismatches(measure(model, batch)[0], expected | {"tokens/step": batch["attention_mask"].sum().item()})


def test_inputs_embeds_and_a_four_dimensional_mask():
    model, batch = sharp("mixtral"), padded([9, 4])
    expected = values(measure(model, batch, backward=False)[0])
    real = batch["attention_mask"].bool()
    square = batch | {"attention_mask": (torch.ones(9, 9).tril().bool() & real[:, None, :])[:, None]}
    assert not mismatches(measure(model, square, backward=False)[0], expected)
    embeds = {**batch, "input_ids": None, "inputs_embeds": model.get_input_embeddings()(batch["input_ids"])}
    record, coverage = measure(model, embeds, backward=False)
    assert coverage["act_rms/model.embed_tokens"]
    assert not mismatches(record, {tag: v for tag, v in expected.items() if "act_" not in tag or "layers" in tag})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_autocast(dtype, backend):
    model, batch = sharp("llama", backend), padded([12, 5], "left")
    bare, expected = copy.deepcopy(model), Reference(model).run(batch).tags()
    with torch.autocast("cpu", dtype):
        record, _ = measure(model, batch)
        bare(**batch).loss.backward()
    assert not mismatches(record, expected, tolerance=8 * torch.finfo(dtype).eps)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), bare.parameters(), strict=True))


def test_summaries_hold_the_worst_layer():
    scalars = measure(sharp("qwen3_moe"), padded([12, 5]))[0]["scalars"]
    for family, worst in [("attn_max_lse", max), ("grad_norm", max), ("router_entropy", min), ("grad_rms", min)]:
        layers = [value for tag, value in scalars.items() if tag.startswith(f"{family}/") and "total" not in tag]
        assert scalars[f"summary/{family}"] == worst(layers)
    assert scalars["maxvio/total"] == pytest.approx(
        sum(scalars[f"maxvio/model.layers.{n}.mlp.gate"] for n in range(4)) / 4
    )
