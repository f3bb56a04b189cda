import json
import sys

import pytest

from internal_metrics.cli import main
from internal_metrics.cli.loading import load_model, load_tokenizer
from tests import zoo


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["internal-metrics", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        output = capsys.readouterr()
        return stopped.value.code, output.out, output.err

    return run


@pytest.fixture
def saved(tmp_path):
    def saved(name, **overrides):
        zoo.build(name, **overrides).bfloat16().save_pretrained(tmp_path / name)
        return tmp_path / name

    return saved


@pytest.mark.parametrize("name", ["llama", "t5", "bert"])
def test_each_kind_of_model_loads_profiles_and_compares(name, saved, run):
    folder = saved(name)
    model = load_model(folder)
    assert (type(model), str(model.dtype)) == (type(zoo.build(name)), "torch.float32")
    status, output, _ = run("profile", folder, "--max-new-tokens", 2, "--json")
    result = json.loads(output)
    assert (status, result["params"]) == (0, model.num_parameters())
    assert result["phases"]["forward" if name == "bert" else "prefill"]["flops"] > 0
    status, output, _ = run("compare", folder, folder, "--candidate-dtype", "bfloat16", "--json")
    assert (status, "Infinity" in output) == (0, False)
    assert 0 < json.loads(output)["kl"] < 0.01


def test_check_cache_tells_its_result_by_its_status(saved, run):
    status, output, _ = run("check-cache", saved("gemma2"), "--static")
    assert (status, "The cache is correct" in output) == (0, True)
    status, output, _ = run("check-cache", saved("llama"), "--tolerance", 1e-12, "--json")
    assert (status, json.loads(output)["ok"]) == (1, False)


def test_bad_input_ends_with_a_message(saved, run, tmp_path):
    for arguments, message in [
        (["profile", tmp_path / "nowhere"], "is not a folder"),
        (["profile", tmp_path], "Cannot load a model"),
        (["profile", saved("gpt2"), "--prompt", "Hello"], "tokenizer.save_pretrained()"),
        (["profile", saved("gpt2"), "--device", "abacus"], "Try --device cpu"),
        (["check-cache", saved("bert")], "cannot generate"),
        (["check-cache", saved("t5"), "--static"], "decoder-only"),
    ]:
        status, _, error = run(*arguments)
        assert (status, message in error) == (2, True), error


@pytest.mark.pretrained
def test_prompts_of_different_lengths_on_gpt2(run):
    name, prompts = "openai-community/gpt2", ["Hello", "The house is wonderful."]
    status, output, _ = run("compare", name, name, "--prompt", prompts[0], "--prompt", prompts[1], "--json")
    result = json.loads(output)
    assert (status, result["kl"], result["tokens"]) == (0, 0, sum(map(len, load_tokenizer(name)(prompts).input_ids)))


def save_adapter(base, folder, added_tokens=0):
    peft = pytest.importorskip("peft")
    model = load_model(base)
    if added_tokens:
        model.resize_token_embeddings(zoo.VOCAB + added_tokens, mean_resizing=False)
    config = peft.LoraConfig(target_modules=["v_proj"], layers_to_transform=[1], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(folder, save_embedding_layers=bool(added_tokens))
    return model.eval()


@pytest.mark.parametrize("added_tokens", [0, 3])
def test_a_lora_checkpoint_gives_the_trained_model(saved, tmp_path, monkeypatch, added_tokens):
    monkeypatch.chdir(saved("llama").parent)
    trained, ids = save_adapter("llama", "out/checkpoint-1", added_tokens), zoo.batch("llama")["input_ids"]
    monkeypatch.chdir("out")  # the base model's path was relative
    assert load_model("checkpoint-1")(ids).logits.equal(trained(ids).logits)


def test_every_command_takes_a_lora_checkpoint(saved, run, tmp_path):
    base, adapter, layer = saved("llama"), tmp_path / "adapter", "model.layers.1.self_attn.v_proj"
    save_adapter(base, adapter)
    for pair in ((base, adapter), (adapter, base)):
        result = json.loads(run("compare", *pair, "--json")[1])
        assert (result["worst_layer"], result["skipped"]) == (layer, {})
    before, after = (json.loads(run("inspect", name, "--json")[1])["scalars"] for name in (base, adapter))
    assert [before[f"act_rms/model.layers.{n}"] == after[f"act_rms/model.layers.{n}"] for n in (0, 1)] == [True, False]
    assert (run("check-cache", adapter)[0], run("profile", adapter, "--max-new-tokens", 1)[0]) == (0, 0)
    base.rename(tmp_path / "moved")
    status, _, error = run("inspect", adapter)
    assert (status, "base_model_name_or_path" in error) == (2, True)
