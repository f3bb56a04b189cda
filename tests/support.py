"""Small helpers that many tests share."""

import warnings

import pytest
import torch
from transformers import CONFIG_MAPPING

from internal_metrics import Monitor
from internal_metrics.engines.training import Training
from internal_metrics.notices import Notices
from internal_metrics.state import Phase, StepState

from . import zoo


def build(model_type, *args, **overrides):
    """A zoo model; the test is skipped on a transformers that does not have it."""
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    return zoo.build(model_type, *args, **overrides)


def loss_of(output):
    return output.loss if hasattr(output, "loss") else output.float().square().mean()


def measure(model, *batches, backward=True, **fields):
    """One monitored step. Gives its record and the coverage."""
    with Monitor(model, **{"preset": "full", "strict": True, **fields}) as monitor:
        with monitor.step():
            for batch in batches:
                output = model(**batch) if isinstance(batch, dict) else model(batch)
                if backward:
                    loss_of(output).backward()
        return monitor.latest(), monitor.coverage()


def absent(coverage):
    """The tags that `measure` lacks, apart from those that need an optimizer's step."""
    needs_optimizer = ("lost_updates/", "adam_staleness/", "checks/")
    return [tag for tag, reason in coverage.items() if reason and not tag.startswith(needs_optimizer)]


def padded(lengths, side="right", width=None, seed=0):
    """A batch whose rows have these many real tokens."""
    width = width or max(lengths)
    input_ids = torch.randint(3, zoo.VOCAB, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": input_ids * mask, "attention_mask": mask.long(), "labels": input_ids.masked_fill(~mask, -100)}


def packed(lengths, seed=0):
    """One row of several documents, told apart by their positions."""
    batch = padded([sum(lengths)], seed=seed)
    del batch["attention_mask"]
    return batch | {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None], "use_cache": False}


def checkpointed(model, reentrant):
    model.config.use_cache = False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # its successor does not exist in older versions
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def values(record, *, without=("throughput/", "alerts/")):
    """A record's tags that do not depend on time."""
    return {tag: value for tag, value in (record["scalars"] | record["vectors"]).items() if not tag.startswith(without)}


def hook_count(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


class ListSink:
    def __init__(self):
        self.records, self.closed = [], False

    def write(self, record):
        self.records.append(record)

    def close(self):
        self.closed = True


def training_of(model, optimizer=None):
    """A `Training` by itself, in a step that is open."""
    state = StepState()
    state.enter(Phase.PASSES)
    return Training(model, optimizer, None, None, state, Notices())
