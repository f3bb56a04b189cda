"""A small regression that learns within tens of steps, and ways to look at its state."""

import contextlib
import copy
import math

import torch
from torch import nn

from internal_metrics import Monitor

from ..support import ListSink

QUIET = {"checks": False, "throughput": False}
OPTIMIZERS = {
    "adamw": lambda own: torch.optim.AdamW(own, 1e-2),
    "foreach": lambda own: torch.optim.AdamW(own, 1e-2, foreach=True),
    "fused": lambda own: torch.optim.AdamW(own, 1e-2, fused=True),
    "fused sgd": lambda own: torch.optim.SGD(own, 1e-2, momentum=0.9, fused=True),
    "nadam": lambda own: torch.optim.NAdam(own, 1e-2),
    "adagrad": lambda own: torch.optim.Adagrad(own, 1e-1),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))


def batch(seed):
    values = torch.randn(128, 9, generator=torch.Generator().manual_seed(seed))
    return values[:, :8], values[:, :8].sum(1, keepdim=True) / 3 + values[:, 8:] / 2


def state_of(model, optimizer, buffers=False):
    own = [one.detach() for one in (*model.parameters(), *(model.buffers() if buffers else ()))]
    own += [value for one in model.parameters() for value in optimizer.state.get(one, {}).values()]
    return copy.deepcopy([one.full_tensor() if hasattr(one, "full_tensor") else one for one in own])


def are_equal(first, second):
    return len(first) == len(second) and all(
        map(torch.equal, map(torch.as_tensor, first), map(torch.as_tensor, second))
    )


def spoil_gradient(loop, value=math.nan):
    gradient = next(loop.model.parameters()).grad
    getattr(gradient, "_local_tensor", gradient)[0, 0] = value


def spoil_weights(loop, value=math.nan):
    weight = list(loop.model.parameters())[-1].data
    getattr(weight, "_local_tensor", weight).fill_(value)


class Loop:
    """`before` and `after_backward` have a function for some steps. `states` is of the end of each."""

    def __init__(self, optimizer="adamw", wrap=lambda model: model, seed=0, device="cpu"):
        self.model, self.device = wrap(network().to(device)), device
        self.optimizer, self.scaler = OPTIMIZERS[optimizer](self.model.parameters()), None
        self.before, self.after_backward, self.sink, self.seed = {}, {}, ListSink(), seed
        self.step, self.states, self.losses, self.has_closure = 0, {}, {}, False
        self.spoil = lambda x, y: (x, y)

    @property
    def actions(self):
        return [(one["kind"], one["step"]) for record in self.sink.records for one in record["actions"]]

    def monitor(self, sinks=(), **settings):
        settings = QUIET | {"rescue": True, "strict": True, "scaler": self.scaler} | settings
        return Monitor(self.model, optimizer=self.optimizer, sinks=[self.sink, *sinks], **settings)

    def run(self, steps, **settings):
        with self.monitor(**settings) as monitor:
            self.train(steps, monitor)
        return self

    def train(self, steps, monitor=None):
        while self.step < steps and not (monitor and monitor.should_stop):
            self.step += 1
            with monitor.step() if monitor else contextlib.nullcontext():
                self.before.get(self.step, id)(self)
                self._update()
            self.states[self.step] = state_of(self.model, self.optimizer)
        return self

    def _backward(self):
        self.optimizer.zero_grad()
        x, y = self.spoil(*(one.to(self.device) for one in batch(self.step + 10_000 * self.seed)))
        loss = nn.functional.mse_loss(self.model(x), y)
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        self.after_backward.get(self.step, id)(self)
        self.losses[self.step] = loss.item()
        return loss

    def _update(self):
        if self.has_closure:
            self.optimizer.step(self._backward)
            return
        self._backward()
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
