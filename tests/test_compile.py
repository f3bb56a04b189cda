"""`torch.compile`: no graph break, a second graph for sampled steps, and the eager values."""

import copy
import functools

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from internal_metrics import Monitor
from internal_metrics.hooks.attention import softmax

from . import flash_double
from .reference import mismatches
from .support import build, checkpointed, loss_of, measure, padded, values
from .toys import Mixer, Nano, tokens


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


def compiled(model, how, backend):
    options = {"fullgraph": True, "backend": backend}
    if how == "whole":
        return torch.compile(model, **options)
    if how == "caller":
        return torch.compile(lambda **batch: model(**batch), **options)
    for number, layer in enumerate(model.model.layers):
        if how == "blocks":
            layer.compile(**options)
        else:
            model.model.layers[number] = torch.compile(layer, **options)
    return model


def check(model, batch, how="whole", backend="aot_eager", eager=None):
    eager = eager or copy.deepcopy(model)
    expected, _ = measure(eager, batch)
    run, graphs = compiled(model, how, backend), []
    with Monitor(model if how == "caller" else run, preset="full", interval=5, strict=True) as monitor:
        for _ in range(10):
            model.zero_grad()
            with monitor.step():
                loss_of(run(**batch)).backward()
            graphs.append(counters["stats"]["unique_graphs"])
    record = monitor.latest()
    assert graphs == [1] + [2] * 9
    assert not counters["graph_break"]
    assert record["scalars"]["throughput/recompiles"] == 0
    totals = {  # over the three sampled steps
        tag: [3 * load for load in loads] for tag, loads in expected["vectors"].items() if "expert_load_total/" in tag
    }
    totals["tokens/total"] = 10 * expected["scalars"]["tokens/step"]
    assert not mismatches(record, values(expected) | totals)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])


@pytest.mark.parametrize(
    ("name", "attention", "how", "checkpointing"),
    [
        ("llama", "sdpa", "whole", True),
        pytest.param("llama", "eager", "caller", False, marks=pytest.mark.slow),
        ("llama", "sdpa", "wrapped blocks", False),
        pytest.param("qwen3_moe", "sdpa", "whole", True, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "sdpa", "blocks", True, marks=pytest.mark.slow),
        pytest.param("gpt_oss", "eager", "whole", False, marks=pytest.mark.slow),
    ],
)
def test_compiled_models(name, attention, how, checkpointing):
    layers = {"layer_types": ["sliding_attention", "full_attention"]} if name == "gpt_oss" else {}
    model = build(name, attention, num_hidden_layers=3 if "blocks" in how else 2, use_cache=False, **layers)
    if name != "llama" and not hasattr(model.config, "_experts_implementation"):
        pytest.skip("looped experts do not compile as one graph")
    check(checkpointed(model, False) if checkpointing else model, padded([9, 4]), how)


@pytest.mark.slow
def test_inductor():
    model = Nano(layers=1)
    block = model.transformer.h[0]
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    check(model, {"idx": tokens()}, "caller", "inductor", eager=Nano(layers=1))


def test_flash_inside_a_graph():
    flash_double.package(2)

    class Flash(Mixer):
        def forward(self, x):
            q, k, v = (t.transpose(1, 2).detach() for t in self.split(x))
            out = torch.ops.flash_attn._flash_attn_forward(q, k, v, 0.0, 0.3, True, 3, -1, 0.0, None, False)[0]
            return self.proj(out.flatten(2)) + self.qkv(x).sum() * 1e-3

    model = Nano(mixer=Flash)
    expected = {
        tag: value for tag, value in values(measure(model, tokens(), backward=False)[0]).items() if "attn" in tag
    }
    assert expected
    assert not mismatches(
        measure(torch.compile(model, fullgraph=True, backend="aot_eager"), tokens(), backward=False)[0], expected
    )


def test_compile_run_then_attach():
    model = Nano()
    expected = values(measure(copy.deepcopy(model), tokens())[0])
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    run(tokens())
    assert not mismatches(measure(run, tokens())[0], expected)
    torch.testing.assert_close(run(tokens()), model(tokens()))


@pytest.mark.slow
def test_changing_shapes_evaluation_and_a_nan():
    model = Nano()
    run = torch.compile(lambda idx: model(idx), fullgraph=True, backend="aot_eager")
    with Monitor(model, interval=2, strict=True) as monitor:
        for step, length in enumerate([8, 8, 8, 8, 11, 13], 1):
            if step == 5:
                model.transformer.h[1].norm.weight.data[0] = torch.nan
            with monitor.step():
                run(tokens(1, length)).sum().backward()
                if step == 6:
                    with torch.no_grad():
                        run(tokens(1, 30))
    record = monitor.latest()
    assert (record["scalars"]["tokens/step"], record["scalars"]["tokens/total"]) == (13, 56)
    assert record["scalars"]["throughput/recompiles"] >= 1
    assert ("nonfinite", 5, "transformer.h.1") in [(a["kind"], a["step"], a["layer"]) for a in record["alerts"]]


def test_a_graph_break_inside_attention():
    class Breaking(Mixer):
        def split(self, x):
            torch._dynamo.graph_break()
            return super().split(x)

    model = Nano(mixer=Breaking)
    expected = values(measure(copy.deepcopy(model), tokens())[0])
    assert not mismatches(measure(torch.compile(model, backend="aot_eager"), tokens())[0], expected)
    assert not torch._C._len_torch_function_stack()


def test_what_a_gpu_does_inside_a_graph(monkeypatch):
    model = Nano()
    expected = values(measure(copy.deepcopy(model), tokens())[0])
    monkeypatch.setattr(softmax, "prefers_tiles", lambda q: False)
    assert not mismatches(measure(torch.compile(model, fullgraph=True, backend="aot_eager"), tokens())[0], expected)


@pytest.mark.slow
def test_the_graph_of_other_steps_need_not_be_split_for_cuda_graphs():
    """Inductor leaves our operator out of a CUDA graph. It can do so at the graph's two ends, and keep the rest whole,
    if no operation of the model waits for ours, and ours keeps no activation alive."""
    model, graphs = build("llama", num_hidden_layers=3, use_cache=False), []
    run, batch = compiled(model, "caller", lambda graph, _: graphs.append(graph.graph) or graph), padded([9, 4])
    with Monitor(model, strict=True) as monitor:
        for _ in range(2):
            with monitor.step():
                run(**batch).loss.backward()
    ours = [node for node in graphs[1].nodes if "internal_metrics.emit" in str(node.target)]
    assert len(ours) == 2 + 5 + 1  # the batch, at two depths; each block's norms; the loss
    for node in ours:
        assert all(user in ours or user.op == "output" for user in node.users)
        assert all(t.meta["example_value"].numel() <= 2 * 9 for t in node.args[3])
