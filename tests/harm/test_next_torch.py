"""A torch that lacks one of the private names that we use trains as it would without us."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SOME = "_current_graph_task_id|_push_on_torch_function_stack|_foreach_norm|_is_checkpoint_valid|_will_engine"


def outcomes(pattern, folder):
    command = [sys.executable, "-m", f"{__package__}.private_names", pattern, str(folder / "found")]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads((folder / "found").read_text())
    assert not {name: result for name, (finished, result) in found.items() if not (finished and result["same"])}
    return {name.rpartition(".")[2]: result for name, (_, result) in found.items()}


@pytest.mark.slow
def test_only_what_needs_the_name_is_lost_and_the_version_is_named(tmp_path):
    found = outcomes(SOME, tmp_path)
    for name, has_gradients, has_attention in [
        ("_current_graph_task_id", False, False),
        ("_push_on_torch_function_stack", True, False),
    ]:
        tags, said = found[name]["tags"], found[name]["said"]
        assert ("grad_norm/total" in tags, "summary/attn_max_lse" in tags) == (has_gradients, has_attention), name
        assert not any("did not run" in text for text in said), name
        assert any(name in text and f"torch {torch.__version__}" in text for text in said), name


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["_dynamo|_inductor", "^(?!.*(_dynamo|_inductor))"], ids=["compiler", "others"])
def test_each_name_in_turn(pattern, tmp_path):
    assert len(outcomes(pattern, tmp_path)) > 15
