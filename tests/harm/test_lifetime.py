"""A monitor beside other threads and processes, and after its end."""

import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils import _python_dispatch

from internal_metrics import Monitor, load_history, load_run
from internal_metrics.sinks import JsonlSink

from ..support import ListSink, build, padded
from ..test_injection import Loop
from ..toys import Nano, tokens
from .support import in_a_fork, traces_of_us, without_cycle_collection

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics.*gives nothing")


@pytest.mark.parametrize("ending", ["closed", "abandoned", "raised", "changed"])
@pytest.mark.parametrize("kind", ["toy", "mixtral"])
def test_the_model_is_freed_at_once(kind, ending, tmp_path):
    def fold():
        model = Loop().model if kind == "toy" else build("mixtral", num_hidden_layers=2, use_cache=False)
        optimizer = torch.optim.AdamW(model.parameters())
        monitor = Monitor(model, optimizer=optimizer, preset="full", interval=2, sinks=[JsonlSink(tmp_path)])
        for step in range(3):
            if ending == "changed":
                model.add_module(f"extra{step}", torch.nn.Linear(2, 2))
            monitor.begin_step()
            (model(tokens()).sum() if kind == "toy" else model(**padded([5, 3])).loss).backward()
            if ending == "raised" and step == 2:
                break
            optimizer.step()
            monitor.end_step()
        if ending != "abandoned":
            monitor.close()
        references = [weakref.ref(held) for held in (optimizer, *model.parameters(), *model.modules())]
        return references, None if ending == "abandoned" else monitor

    fold()  # whatever is imported on first use
    with without_cycle_collection():
        references, monitor = fold()
        assert not [type(held()).__name__ for held in references if held() is not None]
    assert load_history(tmp_path)["step"] == [1, 2, 3][: 3 - (ending == "raised")]
    if monitor:
        assert monitor.coverage()["grad_norm/total"] is None
        assert (monitor.latest()["step"], monitor.state_dict()["step"]) == (2, 3 - (ending == "raised"))


def test_a_monitor_that_nothing_refers_to_closes_itself():
    loop, sink, threads = Loop(), ListSink(), set(threading.enumerate())
    loop.step(loop.monitor(sinks=[sink]))
    assert (len(sink.records), sink.closed, traces_of_us(loop, threads)) == (1, True, [])


def test_a_forked_child_may_train_save_and_close_without_touching_its_parents_run(tmp_path):
    loop, go_on = Loop(), threading.Event()

    def child():
        for _ in range(3):
            loop.step(monitor)
        state = monitor.state_dict()
        monitor.latest(), monitor.coverage(), monitor.close()
        return state["step"], state["sinks"]["JsonlSink"]["file"]

    with loop.monitor(interval=1, sinks=[JsonlSink(tmp_path)]) as monitor:
        loop.step(monitor), monitor.latest()
        monitor._run.parts.ranks.worker.submit(lambda: go_on.wait(30))  # so that a record is pending
        loop.step(monitor)
        step, file = in_a_fork(child)
        go_on.set()
        loop.step(monitor)
    assert (step, [path.name for path in tmp_path.iterdir()]) == (5, [file])
    assert [record["step"] for record in load_run(tmp_path)] == [1, 2, 3]


EXITING_CHILD = """
import os, signal, sys, torch
from internal_metrics import Monitor
from internal_metrics.sinks import JsonlSink
model = torch.nn.Linear(2, 2)
with Monitor(model, interval=1, sinks=[JsonlSink(".")]) as monitor:
    for _ in range(2):
        with monitor.step():
            model(torch.ones(2)).sum().backward()
        if not (child := os.fork()):
            signal.alarm(20)
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
assert "torch._dynamo" not in sys.modules
"""


def test_a_child_that_exits_in_the_usual_way_and_a_run_that_never_imports_dynamo(tmp_path):
    done = subprocess.run([sys.executable, "-c", EXITING_CHILD], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert load_history(tmp_path)["step"] == [1, 2]


@pytest.mark.parametrize("register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
@pytest.mark.parametrize("since", ["before", "after"])
def test_a_monitor_comes_and_goes_while_torch_runs_the_optimizer_hooks(register, since):
    """As it does on another thread. Two hooks of the user's are on either side of that moment, and both stay theirs."""
    loop, other, calls, monitors = Loop(), Loop(), [], []

    def come_or_go(optimizer, *_):
        if optimizer is other.optimizer and monitors:
            monitors.pop().close()
        elif optimizer is other.optimizer:
            monitors.append(loop.monitor())
            loop.step(monitors[0])

    first = loop.monitor() if since == "after" else None
    if first:
        loop.step(first)
    handles = [register(come_or_go), register(lambda optimizer, *_: calls.append(optimizer) and None)]
    if first:
        first.close()
    other.step(), other.step()
    assert calls.count(other.optimizer) == 2
    for handle in handles:
        handle.remove()
    other.step()
    assert calls.count(other.optimizer) == 2
    with loop.monitor() as last:
        loop.step(last)
    assert not traces_of_us(loop)


def test_trials_on_threads_get_their_own_numbers():
    def trial(seed, found):
        for _ in range(4):
            loop = loops[seed]
            with loop.monitor(interval=1, strict=True) as monitor:
                loop.step(monitor, seed), loop.step(monitor, seed)
            found.append(monitor.latest()["history"]["grad_norm"])

    alone, together, loops = [[], [], []], [[], [], []], [Loop() for _ in range(3)]
    for seed in range(3):
        trial(seed, alone[seed])
    loops, interval = [Loop() for _ in range(3)], sys.getswitchinterval()
    threads = [threading.Thread(target=trial, args=(seed, together[seed])) for seed in range(3)]
    sys.setswitchinterval(1e-5)
    try:
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert together == alone
    assert not traces_of_us(loops[0])
    assert not _python_dispatch.is_in_torch_dispatch_mode()


def test_clipping_on_another_thread_is_not_taken_for_this_models():
    model, other = Nano(layers=1), torch.ones(1, requires_grad=True)
    other.grad = torch.ones(1)
    with Monitor(model, is_last_backward=lambda: False, strict=True) as monitor, monitor.step():
        model(tokens()).sum().backward()
        thread = threading.Thread(target=torch.nn.utils.clip_grad_norm_, args=([other], 1.0))
        thread.start(), thread.join()
        model(tokens()).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert monitor.latest()["scalars"]["grad_norm/total"] == pytest.approx(norm.item(), rel=1e-5)


@pytest.mark.parametrize("what", ["a function", "the model"])
def test_steps_go_on_while_another_thread_compiles(what):
    """The compilation lasts over sampled steps and others."""
    torch.compiler.reset()
    model, sink, inside, go_on, done = Nano(layers=1), ListSink(), threading.Event(), threading.Event(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def slow_backend(graph, _):
        inside.set(), go_on.wait(30)
        return graph

    def train(steps):
        for _ in range(steps):
            with monitor.step():
                model(tokens()).mean().backward()
                optimizer.step()
                optimizer.zero_grad()

    compiled = torch.compile(model if what == "the model" else lambda x: x + 1, backend=slow_backend, fullgraph=True)
    thread = threading.Thread(target=torch.no_grad()(lambda: done.append(compiled(tokens()))))
    with Monitor(model, optimizer=optimizer, interval=2, sinks=[sink], strict=True) as monitor:
        train(1)
        thread.start(), inside.wait(30)
        train(2)
        with monitor.step():
            go_on.set(), thread.join()
            model(tokens()).mean().backward()
    assert len(done) == 1
    assert [len(record["history"]["grad_norm"]) for record in sink.records] == [1, 1, 2]
    assert all(record["scalars"]["grad_norm/total"] > 0 for record in sink.records)


def test_one_idle_step_does_not_let_another_threads_passes_in():
    model = Nano(layers=1)
    with Monitor(model, interval=1) as monitor:
        for is_idle in (False, True, False):
            with monitor.step():
                thread = threading.Thread(target=model, args=(tokens(5),))
                thread.start(), thread.join()
                is_idle or model(tokens()).sum().backward()
    assert monitor.latest()["scalars"]["tokens/step"] == 16
