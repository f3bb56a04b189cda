import json

import pytest
import torch

from internal_metrics import watch_compiles
from internal_metrics.compat import patching
from internal_metrics.diagnostics.compiles.watch import CompileEvent, summarize_calls
from internal_metrics.diagnostics.generation import Generation
from tests import zoo

X = torch.ones(2, 3)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(input_ids, factor=2, extras=(1,), mask=None):
    return input_ids * factor + len(extras) + (mask is None)


@pytest.mark.parametrize(
    ("arguments", "guard", "words"),
    [
        ({"input_ids": torch.ones(2, 7)[:, :3]}, "stride mismatch", "the stride of input_ids changed from 3 to 7"),
        ({"input_ids": torch.ones(2, 5)}, "size mismatch", "the size of input_ids changed from 3 to 5 in dimension 1"),
        ({"input_ids": X.double()}, "dtype mismatch", "the dtype of input_ids changed from Float to Double"),
        ({"input_ids": X[0]}, "rank mismatch", "input_ids went from 2 to 1 dimensions"),
        ({"input_ids": X.clone().requires_grad_()}, "requires_grad", "requires_grad of input_ids changed"),
        ({"input_ids": X.to("meta")}, "dispatch key", "input_ids changed its device"),
        ({"input_ids": X, "factor": 3}, "factor == 2", "factor is no longer 2"),
        ({"input_ids": X, "extras": (1, 1)}, "len(extras)", "the length of extras is no longer 1"),
        ({"input_ids": X, "mask": X}, "mask", "mask is no longer None"),
    ],
)
def test_the_failed_guard_is_named(arguments, guard, words):
    compiled = torch.compile(step, backend="eager")
    with watch_compiles() as compiles:
        compiled(X), compiled(X), compiled(**arguments)
    first, second = compiles.events
    assert (first.function, first.guard, first.reason) == ("step", None, "first compilation")
    assert guard in second.guard
    assert words in second.reason
    assert json.loads(json.dumps(compiles.to_dict()))["events"][1]["seconds"] == second.seconds > 0


def test_grad_mode_and_the_recompile_limit():
    compiled = torch.compile(step, backend="eager", dynamic=False)
    compiled(X)
    with watch_compiles() as compiles, torch.no_grad(), torch._dynamo.config.patch(recompile_limit=2):
        compiled(X), compiled(X, 3)
    assert "a global setting changed: grad_mode" in str(compiles)
    assert compiles.events[1].reason.endswith("the recompile limit was hit")


def test_a_recompile_is_attributed_to_its_generate_call():
    model, prompts = zoo.build("mistral", num_hidden_layers=1).eval(), zoo.batch("mistral")["input_ids"]
    model.lm_head.forward = torch.compile(model.lm_head.forward, backend="eager")
    with watch_compiles() as compiles:
        for rows in (2, 2, 1):
            model.generate(prompts[:rows, :1], max_new_tokens=3, eos_token_id=None)
    assert [(call.new_tokens, call.compilations, call.warm_up) for call in compiles.calls] == [
        (6, 1, True),
        (6, 0, False),
        (3, 1, False),
    ]
    assert compiles.calls[2].tokens_per_second == 3 / compiles.calls[2].seconds
    assert [event.call for event in compiles.events] == [0, 2]


def test_slow_calls_are_flagged_but_not_the_warm_up():
    calls = [Generation(0, 1, seconds, 100) for seconds in (40, 1, 30, 1.5, 4)]
    events = [CompileEvent("f", "", None, "", 39, 0), CompileEvent("f", "", "guard", "", 29, 2)]
    assert [call.slow for call in summarize_calls(calls, events)] == [False, False, True, False, True]
    assert summarize_calls(calls[2:3], [CompileEvent("f", "", "guard", "", 29, 0)])[0].slow


def test_an_exception_passes_through_and_leaves_nothing_patched():
    class Broken:
        def generate(self):
            raise KeyError("its own")

    broken = Broken()
    with pytest.raises(KeyError, match="its own"), watch_compiles(broken) as compiles:
        broken.generate()
    assert (compiles.calls[0].tokens_per_second, patching._PATCHED) == (None, {})
    assert "Nothing was compiled" in str(compiles)
    with pytest.raises(TypeError, match="no generate"), watch_compiles(torch.nn.ReLU()):
        pass
