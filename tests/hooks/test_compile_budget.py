"""Under `torch.compile`, the hooks cost the user neither a limit, nor a recompilation, nor the run."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch._dynamo import config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import FailOnRecompileLimitHit, RecompileError
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from internal_metrics import Monitor
from internal_metrics.hooks import blocks
from internal_metrics.hooks.attention import handwritten
from tests.reference import mismatches
from tests.support import ListSink, measure, values
from tests.toys import Mixer, Nano, tokens

LSE = "attn_max_lse/transformer.h.0.mix"

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def small(**options):
    """Quick to trace: it has blocks, and no attention."""
    model = nn.Sequential(nn.Embedding(128, 4), nn.Linear(4, 128))
    return model, torch.compile(lambda x: model(x), backend="eager", dynamic=False, fullgraph=True, **options)


def steps(monitor, run, *lengths):
    for length in lengths:
        with monitor.step():
            run(tokens(1, length)).sum().backward()


pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics.* nothing")


@pytest.mark.parametrize(("limit", "adjust"), [("recompile_limit", False), ("accumulated_recompile_limit", True)])
def test_limits_and_counts_are_those_of_the_bare_run(limit, adjust):
    (model, run), sink = small(), ListSink()
    with contextlib.ExitStack() as stack:
        monitor = stack.enter_context(Monitor(model, interval=3, sinks=[sink], adjust_dynamo=adjust))
        stack.enter_context(config.patch({limit: 2}))
        steps(monitor, run, 4, 4, 4, 5, 4, 5)  # each length on both kinds of step
        with pytest.raises(FailOnRecompileLimitHit):
            steps(monitor, run, 6)
    assert [record["scalars"]["throughput/recompiles"] for record in sink.records] == [0, 0, 1]
    with config.patch({limit: 1}):  # the graphs with hooks have gone
        run(tokens(1, 4))


def test_error_on_recompile():
    model, run = small()
    with config.patch(error_on_recompile=True), Monitor(model) as monitor:
        steps(monitor, run, 4, 4)
        with pytest.raises(RecompileError):
            steps(monitor, run, 5)


@pytest.mark.parametrize("stance", [{"stance": "fail_on_recompile"}, {"skip_guard_eval_unsafe": True}])
def test_a_stance_taken_after_warm_up(stance):
    model, run = small()
    run(tokens(1, 4))
    with torch.compiler.set_stance(**stance), Monitor(model, interval=3) as monitor:
        steps(monitor, run, 4, 4, 4)
        assert monitor.latest()["scalars"]["tokens/total"] == 12
        if "stance" in stance:
            with pytest.raises(RuntimeError, match="fail_on_recompile"):
                steps(monitor, run, 5)


def test_the_model_still_runs_after_close_under_a_stance():
    model, run = small()
    run(tokens(1, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        with Monitor(model) as monitor:
            steps(monitor, run, 4, 4)
        assert torch.equal(run(tokens(1, 4)), model(tokens(1, 4)))
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            run(tokens(1, 5))


def checkpointed():
    model = Nano(layers=1)
    block, forward = model.transformer.h[0], model.transformer.h[0].forward
    block.forward = lambda x: checkpoint(forward, x, use_reentrant=False)
    return model


def test_a_checkpoint_under_the_default_partitioner():
    model, backend = checkpointed(), aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph))
    expected = values(measure(Nano(layers=1), tokens())[0])
    assert not mismatches(measure(torch.compile(model, fullgraph=True, backend=backend), tokens())[0], expected)


@pytest.mark.skipif(not hasattr(config, "skip_fwd_side_effects_in_bwd_under_checkpoint"), reason="nothing is lost")
def test_with_the_users_settings_attention_in_a_checkpoint_is_absent():
    model, settings = checkpointed(), config.get_config_copy()
    run = torch.compile(model, fullgraph=True, backend="eager")
    with Monitor(run, adjust_dynamo=False) as monitor:
        with pytest.warns(UserWarning, match="could not trace"):
            steps(monitor, run, 4)
        assert config.get_config_copy() == settings
        assert monitor.latest()["scalars"]["tokens/step"] == 4
        assert "could not trace" in monitor.coverage()[LSE]


@pytest.mark.filterwarnings("ignore:internal-metrics")
@pytest.mark.parametrize(
    ("holder", "name", "fault", "lost"),
    [
        (handwritten.SoftmaxFinder, "see", lambda *_: torch._dynamo.graph_break(), LSE),
        (blocks, "first_float", lambda *_: [][0], "act_rms/transformer.h.0"),
    ],
)
def test_hooks_that_cannot_be_traced_are_left_out(holder, name, fault, lost, monkeypatch):
    model, bare = Nano(layers=1), Nano(layers=1)
    monkeypatch.setattr(holder, name, fault)
    record, coverage = measure(torch.compile(model, fullgraph=True, backend="eager"), tokens(), strict=False)
    bare(tokens()).square().mean().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in bare.parameters()])
    assert lost not in record["scalars"]
    assert "could not trace" in coverage[lost]


def test_what_the_user_cannot_compile_is_their_error():
    model, _ = small()
    run = torch.compile(lambda x: (model(x), torch._dynamo.graph_break())[0], backend="eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"), Monitor(model) as monitor:
        steps(monitor, run, 4)


def test_flex_attention_inside_a_compiled_block(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # it refuses a backward pass on a CPU
    mask = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8, device="cpu")

    class Flex(Mixer):
        def forward(self, x):
            return self.proj(flex.flex_attention(*self.split(x), block_mask=mask).transpose(1, 2).flatten(2))

    expected = {tag: value for tag, value in values(measure(Nano(1, 32), tokens())[0]).items() if "attn" in tag}
    model = Nano(1, 32, mixer=Flex)
    model.transformer.h[0].compile(backend="aot_eager", fullgraph=True)
    assert LSE in expected
    assert not mismatches(measure(model, tokens())[0], expected)


@pytest.mark.parametrize("compiled_forward", [True, False])
def test_compiled_autograd(compiled_forward):
    model, _ = small()
    bare = copy.deepcopy(model)
    with config.patch(compiled_autograd=True), Monitor(model) as monitor:
        if compiled_forward:
            run = torch.compile(lambda: model(tokens()).sum().backward(), backend="eager")
        else:
            backward = torch.compile(lambda loss: loss.backward(), backend="eager")
            run = lambda: backward(model(tokens()).sum())  # noqa: E731
        for _ in range(2):
            with monitor.step():
                run()
            bare(tokens()).sum().backward()
        assert monitor.latest()["scalars"]["tokens/step"] == 16
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in bare.parameters()])


def test_hooks_made_anew_in_mid_run_are_no_recompilation():
    model, run = small()
    with config.patch(error_on_recompile=True), Monitor(model, interval=1) as monitor:
        steps(monitor, run, 4)
        model[1] = nn.Linear(4, 128)
        steps(monitor, run, 4)
        scalars = monitor.latest()["scalars"]
    assert (scalars["tokens/total"], scalars["throughput/recompiles"]) == (8, 0)
    assert "act_rms/1" in scalars


def test_a_property_of_dynamos_own_is_neither_replaced_nor_deleted(monkeypatch):
    proxy = type("SideEffectsProxyDict", (), {"side_effects": property(lambda self: "torch's")})
    monkeypatch.setattr(torch._dynamo.variables.dicts, "SideEffectsProxyDict", proxy, raising=False)
    with Monitor(Nano(layers=1)):
        assert proxy().side_effects == "torch's"
    assert proxy().side_effects == "torch's"
