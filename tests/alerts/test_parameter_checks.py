"""Parameters that learn nothing, and what people do on purpose that looks the same."""

import copy
import json
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from internal_metrics import Monitor

from ..support import ListSink
from ..toys import BareMoe, Nano, tokens

KINDS = ("no_gradient", "not_optimized", "stalled_weights", "stale_gradients", "optimizer_reset", "replica_drift")


class Run:
    """A plain loop, whose parts a test replaces."""

    def __init__(self, model=None, optimizer=None, rate=1e-3, **fields):
        self.model = model or Nano(layers=3)
        self.optimizer = optimizer or torch.optim.AdamW(self.model.parameters(), rate)
        self.fields = {"optimizer": self.optimizer, "strict": True, "preset": "light", "checks": True}
        self.fields |= {"activations": True, "gradients": True, "alerts": True, **fields}
        self.before = lambda step: None

    def loss(self, step):
        ids = tokens(seed=step)
        loss = F.cross_entropy(self.model(ids).flatten(0, 1).float(), ids.flatten())
        self.monitor.log("loss", loss)
        return loss

    def train(self, step):
        self.loss(step).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def go(self, steps=30, state=None):
        sink = ListSink()
        with Monitor(self.model, sinks=[sink], **self.fields) as monitor:
            self.monitor = monitor
            if state:
                monitor.load_state_dict(state)
            first = state["step"] + 1 if state else 1
            for step in range(first, first + steps):
                self.before(step)
                with monitor.step():
                    self.train(step)
            self.state, self.coverage = json.loads(json.dumps(monitor.state_dict())), monitor.coverage()
        self.alerts = [alert for record in sink.records for alert in record["alerts"] if alert["kind"] != "slowdown"]
        self.notes = [note for record in sink.records for note in record["notes"] if note["kind"] in KINDS]
        return self

    def set_rate(self, rate):
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def only(self, kind, layer, since, *words):
        assert [(alert["kind"], alert["layer"], alert["since"]) for alert in self.alerts] == [(kind, layer, since)]
        assert self.alerts[0]["step"] - since < 30
        assert all(word in self.alerts[0]["message"] for word in words), self.alerts[0]["message"]

    def quiet(self, notes=()):
        assert [alert["message"] for alert in self.alerts] == []
        assert [note["kind"] for note in self.notes] == list(notes)


class Adapted(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear, self.enabled = linear, True
        self.lora_A, self.lora_B = nn.Linear(linear.in_features, 2, False), nn.Linear(2, linear.out_features, False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.linear(x) + (self.lora_B(self.lora_A(x)) if self.enabled else 0)


def with_adapters():
    model = Nano(layers=3).requires_grad_(False)
    for block in model.transformer.h:
        block.mix.proj = Adapted(block.mix.proj)
    return model


def detach(module):
    module.register_forward_hook(lambda _, args, output: output.detach())


def test_a_detached_block():
    run = Run()
    run.optimizer.zero_grad = lambda: run.model.zero_grad(set_to_none=False)  # zeros, which do not count as vanishing
    run.before = lambda step: step == 13 and detach(run.model.transformer.h[1])
    run.go(40).only("no_gradient", "transformer.h.1", 13, "detach()", "transformer.wte.weight")
    assert [run.coverage[f"checks/{kind}"] for kind in KINDS[:-1]] == [None] * 5
    assert "checks/replica_drift" not in run.coverage


def test_a_detached_attention_layer_whose_gradients_are_kept_as_zeros():
    run = Run()
    run.optimizer.zero_grad = lambda: run.model.zero_grad(set_to_none=False)
    run.before = lambda step: step == 5 and detach(run.model.transformer.h[2].mix)
    run.go().only("no_gradient", "transformer.h.2.mix", 5, "exactly 0")


def test_an_adapter_that_is_bypassed():
    run = Run(with_adapters())
    run.model.transformer.h[1].mix.proj.enabled = False
    run.go().only("no_gradient", "transformer.h.1.mix", 1, "h.1.mix.proj.lora_A.weight", "adapter")


def test_an_adapter_whose_factors_both_start_at_zero():
    run = Run(with_adapters())
    for block in run.model.transformer.h:
        nn.init.zeros_(block.mix.proj.lora_A.weight)
    assert [alert["kind"] for alert in run.go().alerts] == ["no_gradient"]


def test_a_head_that_is_in_no_optimizer():
    run = Run()
    run.model.lm_head = nn.Linear(16, 128)
    run.go().only("not_optimized", "lm_head", 1, "lm_head.weight", "add_param_group")


def test_an_optimizer_of_another_copy_of_the_model():
    run = Run(optimizer=torch.optim.AdamW(Nano(layers=3).parameters()))
    assert [alert["kind"] for alert in run.go().alerts] == ["not_optimized"]


def test_a_rate_that_falls_to_zero():
    run = Run()
    run.before = lambda step: step == 12 and run.set_rate(0.0)
    run.go(40).only("stalled_weights", None, 12, "the learning rate is 0")


def test_a_loop_without_step_or_zero_grad():
    run = Run()
    run.train = lambda step: Run.train(run, step) if step < 8 else run.loss(step).backward()
    run.go().only("stalled_weights", None, 8, "step()")


def test_gains_that_bfloat16_rounds_back():
    run = Run(Nano(layers=3).bfloat16(), rate=3e-4).go(50)
    assert all((block.norm.weight == 1).all() for block in run.model.transformer.h)
    run.only("stalled_weights", "transformer.h.0", 1, "transformer.h.*.norm.weight", "gains", "bfloat16")


@pytest.mark.parametrize("compiled", [False, True])
def test_a_missing_zero_grad(compiled):
    run = Run()
    if compiled:
        run.model = torch.compile(run.model, backend="aot_eager")
    run.before = lambda step: step == 7 and setattr(run.optimizer, "zero_grad", lambda: None)
    run.go().only("stale_gradients", None, 8, "AdamW", "zero_grad()")


def test_a_head_whose_gradient_is_never_cleared():
    run = Run()
    run.optimizer.zero_grad = run.model.transformer.zero_grad
    run.go(20).only("stale_gradients", "lm_head", 2, "lm_head.weight")


def test_a_block_that_is_unfrozen_but_not_added():
    model = Nano()
    block = model.transformer.h[0].requires_grad_(False)
    run = Run(model, torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad))
    run.before = lambda step: step == 13 and block.requires_grad_(True)
    run.go().only("not_optimized", "transformer.h.0", 13)


def test_a_second_optimizer_without_zero_grad():
    model = Nano()
    head = torch.optim.SGD(model.lm_head.parameters(), 1e-3)
    run = Run(model, torch.optim.AdamW(model.transformer.parameters()))
    run.fields["optimizer"] = [run.optimizer, head]
    run.train = lambda step: (Run.train(run, step), head.step())
    run.go().only("stale_gradients", None, 2, "SGD")


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize("how", ["restored", "fresh", "zeroed", "sgd"])
def test_a_resume(how, is_bare):
    kind = torch.optim.SGD if how == "sgd" else torch.optim.AdamW
    model = Nano()
    first = Run(model, kind(model.parameters(), 1e-3)).go(3)
    second = Run(model, kind(model.parameters(), 1e-3))
    if how in ("restored", "zeroed"):
        second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    for state in second.optimizer.state.values() if how == "zeroed" else ():
        torch._foreach_zero_([state["exp_avg"], state["exp_avg_sq"]])
    second.go(17, {"step": 3} if is_bare else first.state)
    if how in ("restored", "sgd"):
        second.quiet()
    else:
        second.only("optimizer_reset", None, 4, "AdamW", "load_state_dict")
        assert second.alerts[0]["step"] == 4


def warm_up_and_decay(run):
    run.before = lambda step: run.set_rate(1e-3 * min((step - 1) / 10, max(0, 35 - step) / 24))


def gradual_unfreezing(run):
    blocks = run.model.transformer.h.requires_grad_(False)
    run.before = lambda step: step % 13 == 0 and blocks[3 - step // 13].requires_grad_(True)


def unused_pooler(run):
    run.model.pooler = nn.Linear(16, 16)
    run.optimizer.add_param_group({"params": run.model.pooler.parameters()})


def layer_drop(run):
    coin, whole = random.Random(0), list(run.model.transformer.h)

    def forward(idx):
        x = run.model.transformer.wte(idx) + run.model.transformer.wpe.weight[0]
        for block, keep in zip(whole, (1, 0.5, 0.05), strict=True):
            x = block(x) if coin.random() < keep else x
        return run.model.lm_head(x)

    run.model.forward = forward


def idle_vision_tower(run):
    run.model.vision, run.model.projector = copy.deepcopy(run.model.transformer.h), nn.Linear(16, 16)
    run.optimizer.add_param_group({"params": [*run.model.vision.parameters(), *run.model.projector.parameters()]})


def tied_rewards(run):
    run.loss = lambda step: run.model(tokens(seed=step)).square().mean() * (step < 5 or step > 35)


def tied_weights(run):
    run.model.lm_head.weight = run.model.transformer.wte.weight


def cleared_at_the_start(run):
    run.train = lambda step: (run.optimizer.zero_grad(), run.loss(step).backward(), run.optimizer.step())


def zeroed_between_forward_and_backward(run):
    def train(step):
        loss = run.loss(step)
        run.optimizer.zero_grad(set_to_none=False)
        loss.backward()
        run.loss(-step).backward()
        run.optimizer.step()

    run.train = train


def a_step_for_each_micro_batch(run):
    run.train = lambda step: run.loss(step).backward() if step % 4 else Run.train(run, step)


def sparse_embedding_with_an_optimizer_that_was_not_given(run):
    table = run.model.transformer.wte
    table.sparse, sparse = True, torch.optim.SparseAdam([table.weight])
    del run.optimizer.param_groups[0]["params"][0]
    run.train = lambda step: (Run.train(run, step), sparse.step(), sparse.zero_grad())


def a_second_optimizer_that_accumulates(run):
    head = torch.optim.SGD([run.optimizer.param_groups[0]["params"].pop()], 1e-2)
    run.fields["optimizer"] = [run.optimizer, head]
    run.train = lambda step: (Run.train(run, step), step % 5 or (head.step(), head.zero_grad()))


def masters_kept_by_hand(run):
    masters = [parameter.detach().clone().requires_grad_() for parameter in run.model.parameters()]
    run.model.bfloat16()
    run.optimizer = run.fields["optimizer"] = torch.optim.AdamW(masters, 5e-5)

    def train(step):
        run.loss(step).backward()
        for master, parameter in zip(masters, run.model.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad.float(), None
        run.optimizer.step()
        for master, parameter in zip(masters, run.model.parameters(), strict=True):
            parameter.data.copy_(master)

    run.train = train


def bfloat16_whose_gains_stop_only_as_the_rate_decays(run):
    run.model.bfloat16()
    run.before = lambda step: run.set_rate(1e-2 if step <= 12 else 1e-4)


@pytest.mark.filterwarnings("ignore:internal-metrics")
@pytest.mark.parametrize(
    "arrange",
    [
        warm_up_and_decay,
        gradual_unfreezing,
        unused_pooler,
        layer_drop,
        idle_vision_tower,
        tied_rewards,
        tied_weights,
        cleared_at_the_start,
        zeroed_between_forward_and_backward,
        a_step_for_each_micro_batch,
        sparse_embedding_with_an_optimizer_that_was_not_given,
        a_second_optimizer_that_accumulates,
        masters_kept_by_hand,
        bfloat16_whose_gains_stop_only_as_the_rate_decays,
    ],
)
def test_what_people_do_on_purpose(arrange):
    run = Run(alerts=False)
    arrange(run)
    run.go(40).quiet()


def test_lora_in_bfloat16_and_idle_experts():
    Run(with_adapters().bfloat16(), rate=2e-4).go().quiet()
    model = Nano(mlp=BareMoe)
    for block in model.transformer.h:
        block.mlp.correction[3] = -9
    Run(model, alerts=False).go().quiet()


def test_a_group_at_a_rate_of_zero_and_an_unused_head_are_notes():
    model = Nano()
    model.value_head = nn.Linear(16, 1)
    others = [*model.lm_head.parameters(), *model.value_head.parameters()]
    groups = [{"params": model.transformer.parameters(), "lr": 0.0}, {"params": others}]
    Run(model, torch.optim.AdamW(groups)).go().quiet(["no_gradient", "stalled_weights"])


def test_without_an_optimizer_coverage_says_what_is_not_checked():
    run = Run()
    run.fields["optimizer"] = None
    run.go(2).quiet()
    unchecked = [kind for kind in KINDS if "no optimizer" in (run.coverage.get(f"checks/{kind}") or "")]
    assert unchecked == ["not_optimized", "stale_gradients", "optimizer_reset"]
