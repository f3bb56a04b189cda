"""The loss of a loop that computes it outside the model, and passes that raise."""

import contextlib

import pytest
import torch
from torch import nn

from internal_metrics import Monitor
from tests.support import ListSink

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics. found no attention")
SCALER = torch.amp.GradScaler("cpu", init_scale=48.0)


def model_and_monitor(**fields):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 8), nn.Linear(8, 16))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, optimizer, Monitor(model, optimizer=optimizer, interval=1, strict=True, **fields)


def token_losses(model, rows=2):
    ids = torch.randint(16, (rows, 5))
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten(), reduction="none")


def in_place(losses):
    loss = losses.mean()
    loss /= 3
    return loss


@pytest.mark.parametrize("preset", ["light", "standard"])
@pytest.mark.parametrize(
    ("parts", "root"),
    [
        (1, lambda losses: losses.mean()),
        (1, lambda losses: losses.sum() / 10),
        (3, lambda losses: losses.mean()),
        (3, lambda losses: losses.mean() / 3),
        (3, lambda losses: (1 / 3) * losses.mean()),
        (3, lambda losses: losses.mean() / 3 / 1),
        (3, in_place),
        (3, lambda losses, total=torch.tensor(30.0): losses.sum() / total),  # noqa: B008
        (3, lambda losses: torch.amp.GradScaler("cpu").scale(losses.mean() / 3)),
    ],
)
@pytest.mark.filterwarnings("error:internal-metrics. the loss")
def test_it_is_the_mean_over_the_micro_batches(preset, parts, root):
    model, optimizer, monitor = model_and_monitor(preset=preset)
    with monitor, monitor.step():
        seen = []
        for _ in range(parts):
            root(losses := token_losses(model)).backward()
            seen.append(losses.double().mean().item())
        optimizer.step()
    assert monitor.latest()["history"]["loss"] == [pytest.approx(sum(seen) / parts, rel=1e-6)]


def test_a_known_scalers_scale_and_an_epochs_last_few_micro_batches():
    scaler = torch.amp.GradScaler("cpu", init_scale=3.0, growth_interval=1)
    model, optimizer, monitor = model_and_monitor(scaler=scaler)
    with monitor:
        for parts in (4, 4, 3, 1):
            with monitor.step():
                losses = []
                for _ in range(parts):
                    losses.append(token_losses(model).mean())
                    scaler.scale(losses[-1] / 4).backward()
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            expected = torch.stack(losses).double().mean().item()
            assert monitor.latest()["history"]["loss"] == [pytest.approx(expected, rel=1e-6)]


@pytest.mark.parametrize(
    ("parts", "root"), [(3, lambda losses: losses.sum() / 10), (1, lambda losses: losses.mean() * 1024)]
)
def test_a_multiple_is_called_one(parts, root):
    model, _, monitor = model_and_monitor()
    with monitor:
        monitor.begin_step()
        for _ in range(parts):
            root(token_losses(model)).backward()
        with pytest.warns(UserWarning, match="may be a multiple"):
            monitor.end_step()


@pytest.mark.parametrize("divisor", ["own count", "copy of the step's count"])
def test_a_divisor_that_is_made_for_each_micro_batch(divisor):
    model, _, monitor = model_and_monitor()
    with monitor:
        monitor.begin_step()
        losses = []
        for rows in (2, 1, 3):
            losses.append(token_losses(model, rows))
            (losses[-1].sum() / torch.tensor(5 * rows if divisor == "own count" else 30).float()).backward()
        with pytest.warns(UserWarning, match="may be a multiple"):
            monitor.end_step()
    means = torch.stack([each.mean() for each in losses]) if divisor == "own count" else torch.cat(losses)
    assert monitor.latest()["history"]["loss"] == [pytest.approx(means.double().mean().item(), rel=1e-6)]


def test_a_pass_whose_gradients_are_thrown_away_is_left_out():
    model, optimizer, monitor = model_and_monitor()
    with monitor, monitor.step():
        (token_losses(model).mean() + 100).backward()  # as for an adversarial example
        optimizer.zero_grad()
        (loss := token_losses(model).mean()).backward()
        optimizer.step()
    assert monitor.latest()["history"]["loss"] == [pytest.approx(loss.item())]


def test_terms_add_up_and_another_models_pass_is_left_out():
    model, optimizer, monitor = model_and_monitor()
    with monitor, monitor.step():
        losses = token_losses(model)
        (nn.Linear(1, 1)(losses.detach()[:, None]).sum() + 1000).backward()
        losses[:4].sum().backward(retain_graph=True)
        torch.autograd.backward([losses[4:7].sum(), losses[7:].sum()])
        optimizer.step()
    assert monitor.latest()["history"]["loss"] == [pytest.approx(losses.double().sum().item(), rel=1e-6)]


def out_of_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(("before", "clears", "tokens"), [(0, False, 10), (2, True, 10), (2, False, None)])
@pytest.mark.filterwarnings("ignore:internal-metrics")
def test_a_pass_that_raises_is_not_counted(where, before, clears, tokens):
    model, optimizer, monitor = model_and_monitor(sinks=[ListSink()])
    with monitor, monitor.step():
        for _ in range(before):
            token_losses(model).mean().backward()
        layer = model[1]
        register = layer.register_forward_hook if where == "forward" else layer.weight.register_hook
        with contextlib.suppress(torch.OutOfMemoryError), register(out_of_memory):
            token_losses(model, rows=64).mean().backward()
        if clears:
            optimizer.zero_grad()
        (loss := token_losses(model).mean()).backward()
        optimizer.step()
    record = monitor.latest()
    assert record["scalars"].get("tokens/step") == tokens
    if tokens:
        assert record["history"]["loss"] == [pytest.approx(loss.item())]
        assert record["scalars"]["tokens/total"] == 10
