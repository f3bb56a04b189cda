"""Loops with several optimizers, and loops that lose their gradients on the way to the weights."""

import copy

import pytest
import torch
from torch import distributed, nn

from ..toys import Nano, tokens
from .test_parameter_checks import Run, with_adapters


def with_two_optimizers(is_second, **options):
    model = Nano()
    first, second = ([p for name, p in model.named_parameters() if is_second(name) == flag] for flag in (False, True))
    run = Run(model, torch.optim.AdamW(first))
    run.second = torch.optim.AdamW(second, **options)
    run.fields["optimizer"] = [run.optimizer, run.second]
    return run


@pytest.mark.parametrize("turns", [2, 5])
def test_optimizers_that_take_turns_and_clear_only_their_own_gradients(turns):
    run = with_two_optimizers(lambda name: "lm_head" in name)

    def train(step):
        optimizer = run.optimizer if step % turns else run.second
        optimizer.zero_grad()
        run.loss(step).backward()
        optimizer.step()

    run.train = train
    run.go().quiet()


@pytest.mark.filterwarnings("ignore:internal-metrics")
def test_gradients_that_are_assigned_need_no_clearing():
    run = Run()

    def train(step):
        parameters = list(run.model.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(run.loss(step), parameters), strict=True):
            parameter.grad = gradient
        run.optimizer.step()

    run.train = train
    run.go(20).quiet()


def test_a_fused_second_optimizer_without_zero_grad():
    run = with_two_optimizers(lambda name: "lm_head" in name, fused=True)
    run.train = lambda step: (Run.train(run, step), run.second.step())
    run.go(20).only("stale_gradients", None, 2, "optimizer 1")


@pytest.mark.parametrize("part", ["mlp", "lm_head"])
def test_a_second_optimizer_that_never_steps(part):
    run = with_two_optimizers(lambda name: part in name)
    run.train = lambda step: (Run.train(run, step), run.second.zero_grad())
    if part == "mlp":
        run.go(20).only("stalled_weights", "transformer.h.0", 1, "h.*.mlp", "every optimizer")
    else:
        run.go(20).quiet(["stalled_weights"])


@pytest.mark.parametrize(("to_none", "words"), [(True, "never between"), (False, "weight decay")])
def test_gradients_that_are_cleared_before_the_update(to_none, words):
    run = Run()
    run.train = lambda step: (run.loss(step).backward(), run.optimizer.zero_grad(to_none), run.optimizer.step())
    run.go(20).only("stalled_weights", None, 1, words)


def test_small_updates_beside_a_strong_decay():
    model = Nano()
    Run(model, torch.optim.AdamW(model.parameters(), 1e-7, weight_decay=100)).go(20).quiet()


def test_rounded_gains_hide_no_other_fault():
    run = Run(Nano().bfloat16(), rate=3e-4)
    run.optimizer.zero_grad = lambda: None
    run.before = lambda step: step == 21 and run.set_rate(0.0)
    found = sorted((alert["kind"], alert["since"]) for alert in run.go(40).alerts)
    assert found == [("stale_gradients", 2), ("stalled_weights", 1), ("stalled_weights", 21)]


def test_matrices_that_lose_most_updates_are_named_beside_the_gains():
    Run(Nano().bfloat16(), rate=1e-5).go(20).only("stalled_weights", "transformer.h.0", 1, "typical matrix")


def test_adapters_behind_the_hidden_state_that_the_loss_uses():
    run, hidden = Run(with_adapters()), {}
    run.model.transformer.h[1].register_forward_hook(lambda _, args, output: hidden.update(state=output))
    run.loss = lambda step: (run.model(tokens(seed=step)), hidden["state"].square().mean())[1]
    run.go(20).quiet(["no_gradient"])


def test_a_loss_that_is_cut_off():
    run = Run()
    run.loss = lambda step: Run.loss(run, step).detach().requires_grad_()
    run.go(20).only("no_gradient", "transformer.h.2", 1, "backward() is called")


@pytest.mark.filterwarnings("ignore:internal-metrics")
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_frozen_model_with_a_soft_prompt(is_cut):
    prompt = nn.Parameter(torch.zeros(16))
    run = Run(Nano().requires_grad_(False), torch.optim.AdamW([prompt]))
    run.model.transformer.wte.register_forward_hook(
        lambda _, args, output: output.requires_grad_() + (prompt.detach() if is_cut else prompt)
    )
    if is_cut:
        run.go(20).only("no_gradient", None, 1, "frozen")
    else:
        run.go(20).quiet()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_resume_of_a_zero_redundancy_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = Nano()
        kept, fresh = (ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW) for _ in range(2))
        state = Run(model, kept).go(2).state
        Run(model, kept).go(2, state).quiet()
        Run(model, fresh).go(2, state).only("optimizer_reset", None, 3)
    finally:
        distributed.destroy_process_group()


def test_a_resume_without_the_weights():
    first = Run(rate=3e-2)
    first.loss = lambda step: Run.loss(first, 0)
    second = Run(rate=3e-2)
    second.loss = lambda step: Run.loss(second, 0)
    second.optimizer.load_state_dict(copy.deepcopy(first.go(40).optimizer.state_dict()))
    second.set_rate(1e-4)
    *_, alert = sorted(second.go(10, first.state).alerts, key=lambda alert: alert["kind"])
    assert (alert["kind"], alert["since"]) == ("weights_reset", 41)
    assert (alert["cause"], "checksum differs" in alert["message"]) == ("resume", True)
