"""Steps that run without Python, as from a CUDA graph, and the hooks on optimizers."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from internal_metrics import Monitor
from tests.support import training_of

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics. (found no attention|.*replay)")
CLIPS = {
    "none": lambda parameters: None,
    "norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 1.0),
    "value": lambda parameters: nn.utils.clip_grad_value_(parameters, 1.0),
    "given norm": lambda parameters: nn.utils.clip_grads_with_norm_(parameters, 1.0, torch.tensor(5.0)),
}


@pytest.fixture
def model():
    return nn.Linear(2, 1, bias=False)


@pytest.fixture
def cuda(monkeypatch):
    """CUDA's state, as far as Python can see it. A graph is a function."""
    state = {"capturing": False}

    def replay(graph):
        graph()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state["capturing"])
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    return state


def set_gradient(model):
    model.weight.grad = torch.tensor([[3.0, 4.0]])


def listener(on_final):
    return mock.Mock(gradients_final=on_final, put_off_gradients=lambda: False, parameters=list)


def norm(monitor):
    return monitor.latest()["scalars"].get("grad_norm/total")


@pytest.mark.parametrize("clip", CLIPS)
def test_gradients_that_no_backward_pass_made_are_read_before_clipping(model, clip):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Monitor(model, optimizer=optimizer, interval=1, strict=True) as monitor:
        for _ in range(2):
            with monitor.step():
                set_gradient(model)
                CLIPS[clip]([model.weight])
                optimizer.step()
                optimizer.zero_grad()
            assert norm(monitor) == pytest.approx(5)
        with monitor.step():
            pass
    clipping = nn.utils.clip_grad_norm_
    assert [cell.cell_contents for cell in clipping.__closure__] == [clipping.__wrapped__]


def test_compiled_clipping_keeps_one_graph_and_is_never_reported_as_the_gradient(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    is_traceable = torch.__version__ >= "2.10"  # in 2.9, torch's own function breaks the graph
    clip = torch.compile(CLIPS["norm"], backend="eager", fullgraph=is_traceable)
    with Monitor(model, optimizer=optimizer, interval=3, strict=True) as monitor:
        with monitor.step():  # so that it is first compiled in a step that is not sampled
            set_gradient(model)
        norms = {}
        for _ in range(5):
            with monitor.step():
                set_gradient(model)
                clip([model.weight])
                optimizer.step()
            assert model.weight.grad.norm().item() == pytest.approx(1)
            norms[monitor.latest()["step"]] = norm(monitor)
    assert {step: norms[step] for step in (3, 6)} == dict.fromkeys((3, 6), None if is_traceable else pytest.approx(5))


def test_a_replay_inside_a_compiled_function(model, cuda):
    def step(x):
        torch.cuda.CUDAGraph.replay(list)
        return x + 1

    training = training_of(model)
    training.begin_step()
    assert torch.compile(step, backend="eager")(torch.ones(1)) == 2
    assert training.replayed_graph
    training.close()


@pytest.mark.parametrize("by_hand", [False, True])
def test_gradients_are_not_read_again_after_a_clipping_of_the_users_own(model, by_hand):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Monitor(model, optimizer=optimizer, is_last_backward=lambda: not by_hand) as monitor, monitor.step():
        model(torch.tensor([[3.0, 4.0]])).sum().backward()
        if by_hand:
            monitor.read_gradients()
        model.weight.grad /= 5
        optimizer.step()
    assert norm(monitor) == pytest.approx(5)


def test_a_replay_after_an_eager_micro_batch_adds_to_the_gradients(model, cuda):
    seen, training = [], training_of(model)
    training.begin_step()
    training.watch_gradients(listener(lambda: seen.append(model.weight.grad.norm().item())))
    training.model_returned([output := model(torch.tensor([[3.0, 4.0]]))], [])
    output.sum().backward()
    torch.cuda.CUDAGraph.replay(lambda: model.weight.grad.mul_(2))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
    training.close()
    assert seen == pytest.approx([5, 10])


@pytest.mark.parametrize(("caller", "counts"), [("train", True), ("torch._inductor.cudagraph_trees", False)])
def test_only_the_users_replays_count(model, cuda, caller, counts):
    trainings, code, ran = [training_of(model) for _ in range(2)], torch.cuda.CUDAGraph.replay.__code__, []
    for training in trainings:
        training.begin_step()
    exec("replay(graph)", {"__name__": caller, "replay": torch.cuda.CUDAGraph.replay, "graph": lambda: ran.append(1)})
    for training in trainings:
        assert training.replayed_graph == counts
        training.close()
        assert not training.replayed_graph
    assert (ran, torch.cuda.CUDAGraph.replay.__code__) == ([1], code)


def test_replay_is_left_alone_until_cuda_is_initialized(model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    training, code = training_of(model), torch.cuda.CUDAGraph.replay.__code__
    training.begin_step()
    assert torch.cuda.CUDAGraph.replay.__code__ is code
    training.close()


def test_nothing_is_read_during_a_capture(model, cuda):
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    training = training_of(model, optimizer)
    training.begin_step()
    training.watch_gradients(listener(lambda: seen.append("read")))
    cuda["capturing"] = True
    training.model_returned([output := model(torch.ones(1, 2))], [])
    output.sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
    optimizer.step()
    assert (seen, training.optimizer_stepped) == ([], False)
    cuda["capturing"] = False
    optimizer.step()
    assert (seen, training.optimizer_stepped) == (["read"], True)
    training.close()


@pytest.mark.parametrize("closure", [False, True])
def test_an_optimizer_has_stepped_only_with_a_gradient(model, closure):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    training = training_of(model, optimizer)
    for prepare, expected in [(set_gradient, True), (nn.Module.zero_grad, False)]:
        training.begin_step()
        if closure:
            optimizer.step(lambda: prepare(model))  # noqa: B023
        else:
            prepare(model)
            optimizer.step()
        assert training.optimizer_stepped == expected
        training.release()
    training.close()


class Whole(torch.optim.SGD):
    """Pickles its hooks too, and compiles without a graph break."""

    def __getstate__(self):
        return vars(self)

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad)


@pytest.mark.parametrize("cls", [torch.optim.AdamW, Whole])
def test_the_optimizer_can_be_copied_and_is_left_without_hooks(model, cls):
    optimizer = cls(model.parameters())
    with Monitor(model, optimizer=optimizer) as monitor, monitor.step():
        for other in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
            other.param_groups[0]["params"][0].grad = torch.ones(1, 2)
            other.step()
        assert b"internal_metrics" not in pickle.dumps(optimizer)
        assert not monitor._run.parts.collector.context.training.optimizer_stepped
        assert optimizer._optimizer_step_pre_hooks
    assert not optimizer._optimizer_step_pre_hooks | optimizer._optimizer_step_post_hooks


@pytest.mark.parametrize("cls", [torch.optim.AdamW, Whole])
def test_a_compiled_optimizer_step_keeps_its_graphs(cls):
    def run(watched):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, counter = nn.Linear(2, 1, bias=False), CompileCounter()
        optimizer = cls(model.parameters())
        training = training_of(model, optimizer if watched else None)
        step = torch.compile(lambda: optimizer.step(), backend=counter, fullgraph=cls is Whole)
        for _ in range(3):
            training.begin_step()
            set_gradient(model)
            step()
            assert training.optimizer_stepped == watched
            training.release()
        training.close()
        return counter.frame_count, counter.op_count, model.weight.tolist()

    assert run(True) == run(False)
