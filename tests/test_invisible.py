"""Promise 1: the model cannot tell that it is monitored."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from internal_metrics import Monitor

from .reference import mismatches
from .support import build, checkpointed, hook_count, measure, padded, values
from .toys import HAS_TORCHSCRIPT, Nano, tokens


def train(model, monitored, steps=20):
    torch.manual_seed(1)
    optimizer, losses, calls = torch.optim.AdamW(model.parameters(), 1e-2), [], []
    model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    monitor = Monitor(model, optimizer=optimizer, preset="full", interval=2, strict=True) if monitored else None
    for step in range(steps):
        monitor and monitor.begin_step()
        losses.append(model(**padded([10, 6], seed=step)).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        monitor and monitor.end_step()
    monitor and monitor.close()
    return [torch.stack(losses), torch.tensor(len(calls)), torch.get_rng_state(), *model.state_dict().values()]


@pytest.mark.parametrize(
    ("name", "backend", "reentrant", "overrides"),
    [
        ("gpt2", "sdpa", None, {}),
        ("llama", "eager", True, {"attention_dropout": 0.1}),
        ("mixtral", "sdpa", False, {"attention_dropout": 0.1, "router_jitter_noise": 0.1}),
        ("qwen3_moe", "sdpa", None, {}),
    ],
)
def test_twenty_steps_are_bit_identical(name, backend, reentrant, overrides):
    model = build(name, backend, num_hidden_layers=2, **overrides)
    if reentrant is not None:
        checkpointed(model, reentrant)
    config = model.config.to_dict()
    bare, monitored = train(copy.deepcopy(model), False), train(model, True)
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(monitored, bare, strict=True))
    assert model.config.to_dict() == config  # output_router_logits above all, which would add a loss


def test_selective_checkpointing_never_sees_our_work():
    def policy(context, operator, *args, **kwargs):
        return (
            CheckpointPolicy.MUST_SAVE
            if "mm" in str(operator) or "attention" in str(operator)
            else CheckpointPolicy.PREFER_RECOMPUTE
        )

    model = Nano()
    bare, contexts = copy.deepcopy(model), functools.partial(create_selective_checkpoint_contexts, policy)
    for block in model.transformer.h:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
    assert not mismatches(measure(model, tokens())[0], values(measure(bare, tokens())[0]))
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), bare.parameters(), strict=True))


def test_no_activation_outlives_its_forward():
    model, seen = checkpointed(build("mixtral"), False), []
    for module in (model.model.layers[1].self_attn.q_proj, model.model.layers[1].self_attn.o_proj, model.lm_head):
        module.register_forward_hook(
            lambda _, args, out: seen.extend(weakref.ref(t.untyped_storage()) for t in (args[0], out))
        )
    gc.disable()
    try:
        with Monitor(model, preset="full") as monitor, monitor.step():
            model(**padded([8, 5])).loss.backward()
            assert seen
            assert not any(reference() for reference in seen)
    finally:
        gc.enable()


def test_close_leaves_nothing():
    model = build("mixtral")
    before = [(hook_count(module), set(vars(module))) for module in model.modules()]
    settings = torch._dynamo.config.get_config_copy()
    measure(model, padded([8, 5]))
    assert [(hook_count(module), set(vars(module))) for module in model.modules()] == before
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
    assert torch._dynamo.config.get_config_copy() == settings


def test_saving_copying_and_evaluating_touch_no_number():
    model, batch = build("qwen3_moe"), padded([8])
    expected = values(measure(copy.deepcopy(model), batch)[0])
    with Monitor(model, preset="full", strict=True) as monitor, monitor.step():
        model(**batch).loss.backward()
        torch.save(model, saved := io.BytesIO())
        loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        logits = [other(**batch).logits for other in (loaded, copy.deepcopy(model))]
        with torch.no_grad():
            assert all(torch.equal(other, model(**batch).logits) for other in logits)
        model.generate(batch["input_ids"], max_new_tokens=2)
        model.eval()(**padded([100]))
        model.train()
    assert not mismatches(monitor.latest(), expected, 0)
    assert sum(monitor.latest()["vectors"]["expert_load/model.layers.0.mlp.gate"]) == 16


def test_two_monitors_coexist():
    model, batch = build("mixtral"), padded([8, 3])
    expected = values(measure(copy.deepcopy(model), batch)[0])
    first, second = (Monitor(model, preset="full", strict=True) for _ in range(2))
    with first.step(), second.step():
        model(**batch).loss.backward()
    first.close()
    assert not mismatches(first.latest(), expected, 0)
    assert not mismatches(second.latest(), expected, 0)
    with second, second.step(last=True):
        model(**batch).loss.backward()
    assert second.latest()["scalars"]["tokens/total"] == 22


class Bigram(torch.nn.Module):
    """No `Sequential`: torch 2.9 cannot export that strictly if it and a part of it have hooks, whoever's."""

    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(128, 4), torch.nn.Linear(4, 128)

    def forward(self, ids):
        return self.head(self.table(ids))


@pytest.mark.filterwarnings("ignore")
def test_a_model_is_scripted_exported_and_saved_without_our_hooks():
    model = Bigram()
    ids, stored = torch.ones(2, 3, dtype=torch.long), io.BytesIO()
    with Monitor(model, interval=1, strict=True) as monitor:
        with monitor.step():
            model(ids).sum().backward()
        if HAS_TORCHSCRIPT:
            assert torch.equal(torch.jit.script(model)(ids), model(ids))
        assert "internal_metrics" not in str(torch.export.export(model, (ids,), strict=True).graph)
        torch.save({"model": model}, stored)
        with monitor.step():
            model(ids).sum().backward()
    assert b"internal_metrics" not in stored.getvalue()
    assert monitor.latest()["scalars"]["tokens/total"] == 12
