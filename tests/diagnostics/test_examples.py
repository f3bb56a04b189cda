import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.pretrained, pytest.mark.slow]
EXAMPLES = Path(__file__).parents[2] / "examples" / "generation"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_memory_costs(run):
    output = run("memory_costs.py", "--filler", "6")
    assert "'Das Haus ist wunderbar.', in 948,633,600 FLOPs" in output
    assert "71432" not in re.search("window only: (.*)", output)[1]
    assert "71432" in re.search("with memory: (.*)", output)[1]
    assert re.search(r"^ memory +[1-9][\d.]* [kM]", output, re.MULTILINE)


def test_quantized_model(run):
    broken, fixed = run("quantized_model.py", "--layers", "4", "--tokens", "2").split("== Writing")
    assert "Did not write (4)" in broken
    assert "The cache is correct" in fixed
    before, after = map(float, re.findall(r"KL ([\d.]+) nats", fixed))
    assert after < before / 4


@pytest.mark.slow
def test_slow_after_reset(run):
    view, clone = run("slow_after_reset.py", "--layers", "2", "--backend", "eager").split("== Passing a contiguous")
    assert re.search(r"^ 2 +next_token .* the stride of input_ids changed", view, re.MULTILINE)
    assert set(re.findall(r"^ (\d) +next_token", clone, re.MULTILINE)) == {"0"}
    assert "The same tokens both ways: True" in clone


@pytest.mark.slow
def test_forced_tokens(run):
    _, shortcut, aligned = run("forced_tokens.py", "--rounds", "1").split("== Skipping")
    assert "Different:" in shortcut
    assert "Likely cause: mask misaligned" in shortcut
    assert "The same:" in aligned
    assert "The cache is correct" in aligned
    assert "Calls: 28 -> 3" in aligned
