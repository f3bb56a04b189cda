"""A model, a clock and a fault for the tests of the checks. Ranks import this, so it leaves transformers out."""

from torch import nn
from torch.nn import functional as F

from ..toys import Nano


class Labelled(Nano):
    """It takes its loss itself: the mean over the labels, or with `summed`, as a trainer does, a share of their sum."""

    def __init__(self, summed=False, **options):
        super().__init__(**options)
        self.summed, self.lm_head = summed, nn.Sequential(nn.LayerNorm(16), self.lm_head)

    def forward(self, idx, labels):
        logits = super().forward(idx).flatten(0, 1).float()
        loss = F.cross_entropy(logits, labels.flatten(), reduction="sum" if self.summed else "mean")
        return loss / labels.numel() if self.summed else loss


class Time:
    now = 0.0

    @classmethod
    def perf_counter(cls):
        return cls.now

    @classmethod
    def sleep(cls, seconds):
        cls.now += seconds


def nan_in_backward(module, args, output):
    return output + (output - output).square().sum(-1, keepdim=True).sqrt()
