"""One test for each use of private API, so that a change in torch is named by the test that fails.

The uses that need several ranks (FSDP, pipelining, DeepSpeed, transformers' mesh) each have a scenario in
`tests/distributed/engines.py`, and `flex_modifiers` has `attention/backends/test_flex.py`.
"""

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint

from internal_metrics.compat import autograd, dispatch, dynamo, modules, patching

aten = torch.ops.aten


class Recorder(dispatch.OperatorMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(dispatch.operator_name(operator))
        return dispatch.entry_point(operator)(*args, **(kwargs or {}))


def test_the_mode_sees_operators_except_those_run_unseen():
    x = torch.ones(2)
    with Recorder() as outer:
        assert outer.unseen(torch.neg, x).tolist() == [-1, -1]
        x.sin()
        with Recorder() as inner:
            assert inner.unseen(torch.neg, x) is NotImplemented
    assert outer.seen == ["aten::sin"]


def test_a_backward_pass_tells_its_node_and_its_end():
    x, seen = torch.ones(2, requires_grad=True), []
    number = autograd.next_node_number()
    y = x.sum()

    def look(gradients):
        seen.append((autograd.node_number(autograd.running_node()), autograd.backward_id() >= 0))
        autograd.after_backward(lambda: seen.append(x.grad is not None))

    y.grad_fn.register_prehook(look)
    y.backward()
    assert seen == [(number, True), True]
    assert (autograd.running_node(), autograd.backward_id()) == (None, -1)


def test_operators_tell_their_names_and_arguments():
    assert dispatch.operator_name(aten.add.Tensor) == "aten::add"
    assert dispatch.operator_name(torch.ops.higher_order.cond) == "higher_order::cond"
    assert dispatch.bind_operator(aten.add.Tensor, (1, 2), {"alpha": 3}) == {"self": 1, "other": 2, "alpha": 3}


def test_only_composite_operators_are_taken_apart():
    assert dispatch.composite_kernel(aten.mm.default) is None
    assert dispatch.composite_kernel(aten.silu_backward.default) is None  # it has a fused kernel too
    x = torch.ones(2)
    with Recorder() as mode:
        dispatch.composite_kernel(aten.square.default)(x)
    assert mode.seen == ["aten::pow"]


def test_compilations_are_reported_even_after_a_reset():
    def halve(x):
        return x / 2

    seen = []
    with dynamo.on_compilation(lambda *event: seen.append(event)):
        torch.compiler.reset()
        for dtype in (torch.float32, torch.float64):
            torch.compile(halve, backend="eager")(torch.ones(2, dtype=dtype))
    (name, location, first, seconds, failure), (_, _, second, _, _) = seen
    assert (name, location, first, failure) == ("halve", f"{__file__}:{halve.__code__.co_firstlineno}", [], None)
    assert seconds > 0
    assert "dtype mismatch" in second[0]


def test_hooks_under_our_own_key():
    module, calls = nn.Identity(), []
    modules.add_hooks(module, -7, lambda *given: calls.append(len(given)), lambda *given: calls.append(len(given)))
    module.register_forward_hook(lambda *_: calls.append("user"))
    modules.run_hook_last(module, -7)
    module(1)
    with pytest.raises(TypeError):
        module()
    modules.remove_hooks(module, -7)
    module(1)
    assert calls == [3, "user", 4, 3, 4, "user"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_in_backward(reentrant):
    seen = []

    def function(x):
        seen.append(autograd.in_backward())
        return x.exp()

    checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == [False, True]


def test_our_callback_runs_after_those_queued_later():
    x, order = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: autograd.after_backward(lambda: order.append("ours")))
    x.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(lambda: order.append("DDP")))
    y.backward()
    assert order == ["DDP", "ours"]


def test_the_loss_scale_until_it_is_taken_off():
    x, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(x.sum()).backward()
    assert autograd.loss_scale(scaler) == (8, set())
    scaler.unscale_(optimizer := torch.optim.SGD([x], 0.1))
    assert autograd.loss_scale(scaler) == (8, {id(optimizer)})


def test_inside_vmap():
    assert not autograd.in_functorch()
    assert torch.vmap(lambda x: x + autograd.in_functorch())(torch.zeros(1)) == 1


def test_foreach_norm():
    norms = autograd.foreach_norm([torch.full((4,), 6e4, dtype=torch.float16)], torch.float32)
    assert norms[0].item() == 12e4


def test_unobserved_work():
    x = torch.ones(2, 2, requires_grad=True)
    with Recorder() as mode, torch.autocast("cpu"), torch.device("meta"), dispatch.unobserved():
        y = x @ torch.ones(2, 2)
    assert (mode.seen, y.dtype, y.requires_grad) == ([], torch.float32, False)


def test_a_mode_is_removed_from_under_another():
    lower = BaseTorchFunctionMode().__enter__()
    with BaseTorchFunctionMode() as upper:
        dispatch.remove_modes(lambda mode: mode is lower)
        assert torch.overrides._get_current_function_mode_stack() == [upper]


def test_a_function_is_traced_only_inside_a_caller():
    @patching.never_compiled_alone
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    def outer(x):
        return inner(x)

    assert [torch.compile(function, backend="eager")(torch.zeros(1)).item() for function in (inner, outer)] == [0, 1]


def test_recompilations_are_counted():
    torch.compiler.reset()
    double = torch.compile(lambda x: x * 2, backend="eager")
    for count, dtype in enumerate([torch.float32, torch.float64, torch.int64]):
        double(torch.ones(1, dtype=dtype))
        assert dynamo.recompilations() == count
