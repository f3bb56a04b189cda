"""Whatever fails or interrupts in the hooks, and whoever else runs the model, training is as it would be bare."""

import contextlib
import signal
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils import _python_dispatch

from internal_metrics import Monitor, hooks
from internal_metrics.compat import patching
from internal_metrics.hooks.attention import site as attention_site
from internal_metrics.hooks.site import Watch
from tests.support import hook_count, measure, values
from tests.toys import BareMoe, Mixer, Nano, tokens

HOOKS = hooks.__path__[0]


class Preempted(Exception):
    pass


def places_in_a_step(model, monitor):
    """The functions of `hooks/` that run in a forward and backward pass."""
    found = {}
    with monitor.step():
        sys.setprofile(lambda frame, event, _: event == "call" and found.setdefault(frame.f_code))
        try:
            model(tokens()).sum().backward()
        finally:
            sys.setprofile(None)
    return [code for code in found if code.co_filename.startswith(HOOKS)]


@contextlib.contextmanager
def at_entry(code, action):
    def profile(frame, event, _):
        if event == "call" and frame.f_code is code:
            sys.setprofile(None)
            action()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def state_of_torch():
    return (
        torch.is_grad_enabled(),
        torch._C._is_torch_function_enabled(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        _python_dispatch.is_in_torch_dispatch_mode(),
    )


@pytest.mark.filterwarnings("ignore:internal-metrics")
def test_a_signal_handlers_exception_passes_through_and_leaves_nothing_behind():
    def handler(*_):
        raise Preempted

    model, before, patched = Nano(layers=1, mlp=BareMoe), state_of_torch(), set(patching._PATCHED)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with Monitor(model, preset="full", interval=1) as monitor:
            places = [code for code in places_in_a_step(model, monitor) if not code.co_name.startswith("<")]
            reached = 0
            for code in places:
                fired = []

                def interrupt(fired=fired):
                    fired.append(True)
                    handler(signal.SIGUSR1, None)

                try:
                    with monitor.step(), at_entry(code, interrupt):
                        model(tokens()).sum().backward()
                    assert not fired, code
                except Preempted:
                    reached += 1
                    assert state_of_torch() == before, code
            assert reached > 50
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert set(patching._PATCHED) == patched
    assert hook_count(model) == 0
    clipping = nn.utils.clip_grad_norm_
    assert [cell.cell_contents for cell in clipping.__closure__] == [clipping.__wrapped__]


@pytest.mark.filterwarnings("ignore:internal-metrics")
@pytest.mark.parametrize("method", ["before_call", "after_call"])
def test_the_models_call_runs_once_though_the_watch_fails(method, monkeypatch):
    class Counting(Mixer):
        def forward(self, x):
            self.calls.add_(1)
            return super().forward(x)

    model = Nano(layers=1, mixer=Counting)
    model.transformer.h[0].mix.calls = calls = torch.zeros(())
    monkeypatch.setattr(attention_site._AttentionWatch, method, lambda *_: 1 / 0)
    _, coverage = measure(model, tokens(), strict=False)
    assert calls == 1
    assert "ZeroDivisionError" in coverage["attn_max_lse/transformer.h.0.mix"]


def test_the_models_own_exception_passes_through_a_watch():
    model, before = Nano(layers=1), state_of_torch()
    model.transformer.h[0].mix.split = lambda x: (x[:, None], x[:, None, :, :3], x[:, None])
    with pytest.raises(RuntimeError, match=r"size|shape"):
        measure(model, tokens(), strict=False)
    assert state_of_torch() == before


@pytest.mark.parametrize("gradients", [False, True])
def test_another_thread_is_not_measured_and_keeps_no_mode(gradients):
    """It is inside attention as the step ends."""
    model, inside, go_on, modes = Nano(layers=1), threading.Event(), threading.Event(), []
    expected = values(measure(Nano(layers=1), tokens())[0])

    def pause(*_):
        if threading.current_thread() is actor:
            modes.append(torch._C._len_torch_function_stack())
            inside.set()
            go_on.wait(30)

    def act():
        with torch.set_grad_enabled(gradients):
            model(tokens(3, 5))
        modes.append(torch._C._len_torch_function_stack())

    actor = threading.Thread(target=act)
    model.transformer.h[0].mix.proj.register_forward_hook(pause)
    with Monitor(model, preset="full", strict=True) as monitor:
        with monitor.step():
            actor.start()
            assert inside.wait(30)
            model(tokens()).square().mean().backward()
        go_on.set()
        actor.join()
        assert values(monitor.latest()) == expected
    assert modes == [0, 0]


def test_a_step_whose_model_ran_only_elsewhere_says_so_unless_it_was_a_replica():
    model = Nano(layers=1)
    for module, is_replica in ((model, False), (model._replicate_for_data_parallel, True)):
        with warnings.catch_warnings(record=True) as said, Monitor(model, interval=1) as monitor:
            warnings.simplefilter("always")
            for expected in (16 * is_replica, 16):
                with monitor.step():
                    thread = threading.Thread(target=module() if is_replica else module, args=(tokens(),))
                    thread.start()
                    thread.join()
                assert monitor.latest()["scalars"].get("tokens/step", 0) == expected
        assert any("another thread" in str(warning.message) for warning in said) != is_replica


class Attention(nn.Module):
    """It attends to what a frozen layer of torch's own makes of its input."""

    def __init__(self, width, heads):
        super().__init__()
        self.inner = Mixer(width, heads)
        self.num_heads, self.tower = heads, nn.TransformerEncoderLayer(width, heads, 32, batch_first=True)

    def forward(self, x):
        with torch.no_grad():
            memory = self.tower(x)
        return self.inner(x + memory)


@pytest.mark.filterwarnings("ignore:internal-metrics")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_frozen_layer_of_torchs_own_keeps_its_fused_path(compiled, monkeypatch):
    model, fused, graphs = Nano(layers=1, mixer=Attention), [], []
    tower = model.transformer.h[0].mix.tower.eval()
    if compiled:
        torch._dynamo.reset()
        model.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    else:
        kernel = torch._transformer_encoder_layer_fwd
        monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *args: fused.append(1) or kernel(*args))
    bare = model(tokens())
    with Monitor(model, interval=3) as monitor:
        for _ in range(2):
            with monitor.step():
                assert torch.equal(model(tokens()), bare)
        assert torch.equal(model(tokens()), bare)
        assert list(tower.modules()) == [part for _, part in tower.named_modules()]
    assert "modules" not in vars(tower)
    assert len(graphs) == 3 * compiled
    assert all("_transformer_encoder_layer_fwd" in code for code in graphs) if compiled else len(fused) == 4


def test_a_watch_is_closed_though_its_hook_fails(monkeypatch):
    monkeypatch.setattr(attention_site.AttentionSite, "after", lambda *_: 1 / 0)
    model = Nano(layers=1)
    with Monitor(model) as monitor, monitor.step():
        with pytest.warns(UserWarning, match="ZeroDivisionError"):
            model(tokens())
        assert not any(isinstance(mode, Watch) for mode in torch.overrides._get_current_function_mode_stack())
