"""The training examples, the README's code and `inspect`, run as a user would."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from internal_metrics.cli import main

from .integrations import data
from .reference import Reference, mismatches
from .support import build

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("name", "last_words"),
    [
        ("trainer", r"step 30: largest attention logit \d"),
        ("lightning_module", r"lowest attention entropy: \d"),
        ("plain_loop", r"step 30: max LSE \d.*\nabsent: \{'tokens/labelled': [^,]*, 'throughput/mfu'"),
        ("own_router", "200 assignments"),
    ],
)
def test_example(name, last_words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert re.search(last_words, capsys.readouterr().out)


def test_the_readmes_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, rows = data.new_model("llama"), data.examples(24)
    names = {"model": model, "args": data.arguments(tmp_path), "dataset": rows}
    names |= {"optimizer": torch.optim.AdamW(model.parameters()), "loader": torch.utils.data.DataLoader(rows, 2)}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    for block in blocks:
        exec(block, names)
    assert names["monitor"].latest()["step"] == 10
    assert list(tmp_path.glob("internal_metrics/*.jsonl"))


def inspect(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["internal-metrics", "inspect", *map(str, arguments)])
    with pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code, *capsys.readouterr()


def test_inspect_a_folder(tmp_path, monkeypatch, capsys):
    build("mixtral", attention_dropout=0.5).save_pretrained(tmp_path)
    status, out, _ = inspect(monkeypatch, capsys, tmp_path)
    assert status == 0
    assert all(word in out for word in ("model.layers.3.self_attn", "maxvio", "tags measured"))
    first, second = (json.loads(inspect(monkeypatch, capsys, tmp_path, "--json")[1]) for _ in range(2))
    assert first == second  # no dropout
    assert not any(first["coverage"].values())
    (tmp_path / "empty.txt").write_text("\n")
    status, _, err = inspect(monkeypatch, capsys, tmp_path, "--text", tmp_path / "empty.txt")
    assert status == 2
    assert "is empty" in err


@pytest.mark.pretrained
@pytest.mark.slow
def test_inspect_a_pretrained_model(tmp_path, monkeypatch, capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = "openai-community/gpt2", "A loss curve tells too late that a run is going wrong, and never where."
    (tmp_path / "text.txt").write_text(text, encoding="utf-16")
    record = json.loads(inspect(monkeypatch, capsys, name, "--text", tmp_path / "text.txt", "--json")[1])
    reference = Reference(AutoModelForCausalLM.from_pretrained(name))
    expected = reference.run(dict(AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))).tags()
    assert not mismatches(record, expected)
