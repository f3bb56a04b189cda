"""The table of patches: what is patched when, and what a failed probe or a failed set-up costs."""

import threading
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo import cache_size, convert_frame
from torch.nn.utils import clip_grad, prune

from internal_metrics import Monitor
from internal_metrics.compat import frames, patching, recompilations
from internal_metrics.hooks import tracer
from internal_metrics.metrics.weights import Weights
from internal_metrics.state import Phase

from ..support import ListSink
from ..test_injection import Loop
from ..toys import HAS_TORCHSCRIPT, Nano, tokens
from .support import traces_of_us

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics.*(gives nothing|found no attention)")
LSE = "attn_max_lse/transformer.h.0.mix"


def norm_of(model):
    return torch.cat([p.grad.double().flatten() for p in model.parameters() if p.grad is not None]).norm().item()


def is_dynamo_patched():
    return any("_dynamo" in getattr(function, "__module__", "") for function in patching._PATCHED)


@pytest.mark.usefixtures("nothing_has_compiled")
@pytest.mark.parametrize("when", ["between steps", "in a step"])
def test_dynamo_is_patched_only_once_something_compiles(when):
    model, settings = Nano(layers=1), torch._dynamo.config.get_config_copy()
    with Monitor(model, interval=1, strict=True) as monitor:
        with monitor.step():
            model(tokens()).sum().backward()
        assert not is_dynamo_patched()
        compiled = torch.compile(model, backend="eager", fullgraph=True) if when == "between steps" else None
        with monitor.step():
            compiled = torch.compile(model, backend="eager", fullgraph=True) if compiled is None else compiled
            compiled(tokens()).sum().backward()
        assert is_dynamo_patched()
        assert LSE in monitor.latest()["scalars"]
        assert torch._dynamo.config.get_config_copy() == settings
    assert not patching._PATCHED


def test_a_changed_function_of_dynamo_costs_only_the_layers_inside_graphs(monkeypatch):
    torch.compiler.reset()
    original = cache_size.exceeds_recompile_limit
    for module in (cache_size, convert_frame):
        monkeypatch.setattr(module, "exceeds_recompile_limit", lambda size, number: original(size, number))
    model = Nano()
    model.transformer.h[1].compile(backend="eager", fullgraph=True)
    with warnings.catch_warnings(record=True) as said, Monitor(model, interval=2) as monitor:
        warnings.simplefilter("always")
        for _ in range(4):
            with monitor.step():
                model.zero_grad()
                model(tokens()).sum().backward()
    assert monitor.latest()["scalars"]["grad_norm/total"] == pytest.approx(norm_of(model), rel=1e-5)
    assert monitor.coverage()["act_rms/lm_head"] is None
    assert f"torch {torch.__version__}" in monitor.coverage()[LSE.replace("0", "1")]
    assert any("exceeds_recompile_limit" in str(w.message) and torch.__version__ in str(w.message) for w in said)
    assert (recompilations.extra_compilations(0), patching._PATCHED) == (0, {})


@pytest.mark.parametrize("is_backward_seen", [True, False])
def test_without_the_patch_on_clipping_a_clipped_norm_is_never_reported(is_backward_seen, monkeypatch):
    clip, model = clip_grad.clip_grad_norm_, Nano(layers=1)
    monkeypatch.setattr(clip_grad, "clip_grad_norm_", lambda *args: clip(*args))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(UserWarning, match="clip_grad_norm_ cannot be wrapped under torch"):  # noqa: PT031
        with Monitor(model, optimizer=optimizer, is_last_backward=lambda: is_backward_seen) as monitor, monitor.step():
            model(tokens()).sum().backward()
            norm = clip_grad.clip_grad_norm_(model.parameters(), 0.1).item()
            optimizer.step()
        scalars = monitor.latest()["scalars"]
    assert scalars.get("grad_norm/total") == (pytest.approx(norm, rel=1e-5) if is_backward_seen else None)
    assert LSE in scalars


def test_a_wrapper_around_the_public_name_of_clipping_changes_nothing(monkeypatch):
    clip, loop = nn.utils.clip_grad_norm_, Loop()
    monkeypatch.setattr(nn.utils, "clip_grad_norm_", lambda *args: clip(*args))
    with loop.monitor(strict=True, is_last_backward=lambda: False) as monitor:
        loop.step(monitor)
    assert monitor.latest()["scalars"]["grad_norm/total"] > 0.1


@pytest.mark.parametrize("error", [AttributeError("planted"), TypeError("planted"), KeyboardInterrupt()], ids=repr)
def test_a_set_up_that_fails_at_its_end_leaves_nothing(error, monkeypatch):
    def attach_and_fail(client, attach=frames.attach):
        attach(client)
        raise error

    monkeypatch.setattr(tracer.frames, "attach", attach_and_fail)
    loop, bare, sink, threads = Loop(), Loop(), ListSink(), set(threading.enumerate())
    is_ours = isinstance(error, Exception)
    with pytest.warns(UserWarning, match="could not be set up.*planted") if is_ours else pytest.raises(type(error)):
        monitor = loop.monitor(sinks=[sink])
    assert (traces_of_us(loop, threads), sink.closed) == ([], True)
    if is_ours:
        loop.step(monitor), bare.step()
        assert loop.has_the_weights_of(bare)
        assert (monitor.latest(), monitor.coverage(), monitor.state_dict()) == (None, {}, {"format": 1, "step": 1})
        with pytest.raises(type(error)):
            loop.monitor(strict=True)


@pytest.mark.filterwarnings("error")
def test_where_warnings_are_errors_a_notice_is_printed_once(notices_as_errors):
    model = nn.Linear(2, 2)
    with Monitor(model, interval=1) as monitor:
        for _ in range(3):
            monitor.begin_step()
            model(torch.ones(2)).sum().backward()
    assert sum("without end_step" in text for text in notices_as_errors) == 1
    notices_as_errors.clear()


def test_a_step_has_a_phase_between_clipping_and_the_update(monkeypatch):
    loop, seen = Loop(), []

    def look(metric, optimizer):
        seen.append((metric.context.state.phase, norm_of(loop.model), loop.has_the_weights_of(Loop())))

    monkeypatch.setattr(Weights, "before_update", look)
    with loop.monitor(strict=True) as monitor:
        loop.optimizer.register_step_post_hook(lambda *_: seen.append(monitor._run.state.phase))
        loop.step(monitor)
    assert seen[0] == (Phase.BEFORE_UPDATE, pytest.approx(0.1, rel=1e-4), True)
    assert (len(seen), monitor._run.state.phase) == (2, Phase.CLOSED)


def test_our_thread_makes_a_record_without_the_training_threads_context():
    loop, go_on = Loop(), threading.Event()
    with loop.monitor(strict=True) as monitor:
        monitor._run.parts.ranks.worker.submit(lambda: go_on.wait(30))
        monitor._run.parts.publisher.coverage._unjudged = []  # the reasons for absent tags do look at the model
        loop.step(monitor)
        metrics = monitor._run.parts.collector.metrics.all
        contexts = [vars(metric).pop("context") for metric in metrics]
        go_on.set()
        assert LSE in monitor.latest()["scalars"]
        for metric, context in zip(metrics, contexts, strict=True):
            metric.context = context


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["pruned", "jacobian", "vmap", "lazy", "scripted", "traced", "retried"])
def test_ordinary_uses_of_torch_are_measured(kind):
    if kind in ("scripted", "traced") and not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    first = nn.LazyLinear(16) if kind == "lazy" else nn.Linear(8, 16)
    model = nn.Sequential(first, nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    model = torch.jit.script(model) if kind == "scripted" else model
    model = torch.jit.trace(model, torch.ones(2, 8)) if kind == "traced" else model
    optimizer, sink, norms = torch.optim.Adam(model.parameters()), ListSink(), []
    with Monitor(model, optimizer=optimizer, interval=3, sinks=[sink], strict=True) as monitor:
        for step in range(1, 7):
            if kind == "pruned" and step in (2, 5):
                prune.l1_unstructured(model[4], "weight", 0.3) if step == 2 else prune.remove(model[4], "weight")
            with monitor.step():
                x, jacobian = torch.randn(2, 8), torch.autograd.functional.jacobian
                y = jacobian(model, x, create_graph=True, vectorize=True) if kind == "jacobian" else model(x)
                if kind == "vmap":
                    torch.vmap(lambda row, y=y: torch.autograd.grad(y, model[0].weight, row, True))(torch.ones(3, 2, 4))
                if kind == "retried":
                    with model[0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                        model(x).sum().backward()
                optimizer.zero_grad()
                y.square().mean().backward()
                norms.append(norm_of(model))
                for parameter in model.parameters() if kind == "retried" else ():
                    parameter.grad.clamp_(-1e-3, 1e-3)
                optimizer.step()
    assert [norm for record in sink.records for norm in record["history"]["grad_norm"]] == pytest.approx(
        norms, rel=1e-5
    )
