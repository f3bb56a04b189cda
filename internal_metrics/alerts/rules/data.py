"""Rules over the batches."""

import math
from collections import defaultdict
from collections.abc import Iterator

from ...steps import Step
from ...steps.inputs import BatchDigests, LargestLabel
from ..finding import DiagnosisNote, Finding, Ongoing
from ..rule import check
from ..sample import BuiltinSample, StepSample

_IGNORED = -100
_STEPS_WITHOUT_LABELS, _STEPS_OF_A_SHORT_RUN = 10, 3
_RANKS_NAMED = 4


@check(every_step=True, explains=("*",))
def no_labels(sample: StepSample) -> Iterator[Finding]:
    """Print one batch's labels. Usually the mask of the prompt covers the answer too, because the response template
    is not found in the tokens, or `max_length` cuts the answer off.

    Fires when no rank has a label for many steps in a row. A run that has had such steps before needs twice as many.
    """
    step, memory = sample.step, sample.memory
    label = step.fact(LargestLabel)
    if label is not None and (label.value == _IGNORED or (label.value < 0 and not _has_signal(step))):
        memory.setdefault("since", step.number)
        memory["steps"] = memory.get("steps", 0) + 1
    elif label is not None or step.history:  # otherwise nothing is known, as of a distributed run's last steps
        longest = 0 if memory.get("fired") else memory.get("steps", 0)
        sample.memory = {"longest": max(longest, memory.get("longest", 0)), "had_labels": True}
        return
    if "since" not in memory:
        return
    steps, longest = memory["steps"], memory.get("longest", 0)
    limit = 2 * max(_STEPS_WITHOUT_LABELS, longest) if longest else _STEPS_WITHOUT_LABELS
    if sample.is_end and not memory.get("had_labels"):
        limit = _STEPS_OF_A_SHORT_RUN
    if steps >= limit and not memory.get("fired"):
        memory["fired"] = True
        text = f"for {steps} steps every label has been an ignored one, so the labels teach the model nothing"
        yield Finding(None, steps, limit, text, since=memory["since"])
    else:
        yield Ongoing(None, steps, limit, "", since=memory["since"])


def _has_signal(step: Step) -> bool:
    """Then a label such as −1 is a class, and does not mean "ignore"."""
    return all(0 < abs(step.history.get(name, 1.0)) < math.inf for name in ("loss", "grad_norm"))


@check(per_layer=False)
def repeated_data(sample: BuiltinSample) -> Iterator[Finding]:
    """Give each rank its own part of the data: a `DistributedSampler`, a split of an iterable dataset by rank, or a
    seed that includes the global rank. If they share a batch by design, pass mesh= with a 'tp' or 'cp' dimension.

    Fires when ranks have the very same tokens and labels on two samples in a row, or on three if they once differed.
    """
    digests, memory = sample.fact(BatchDigests), sample.memory
    if digests is None or sample.facts.is_split:
        return
    groups = defaultdict(list)
    for rank, digest in digests.by_rank.items():
        groups[digest].append(rank)
    digest, ranks = max(groups.items(), key=lambda group: len(group[1]))
    if len(ranks) == 1:
        sample.memory = {"differed": True}
        return
    since, is_constant = memory.setdefault("since", sample.step), memory.get("digest") == digest
    memory |= {"digest": digest, "samples": memory.get("samples", 0) + 1}
    if memory["samples"] < (3 if memory.get("differed") else 2):
        return
    names = ", ".join(map(str, ranks[:_RANKS_NAMED])) + (", ..." if len(ranks) > _RANKS_NAMED else "")
    total, distinct = len(digests.by_rank), len(groups)
    text = f"ranks {names} get the same tokens, so {total} data-parallel ranks see only {distinct} distinct batch(es)"
    loss = sample.facts.steps[-1].history.get("loss", math.inf)
    if digests.has_media and is_constant:
        advice = "That is fine if their images or sounds differ."
    elif abs(loss) < sample.thresholds.loss_rise and sample.fact(LargestLabel) is None:
        advice = "If they sample answers to shared prompts, give each rank its own seed, or raise the temperature."
    else:
        yield Finding(None, distinct, total, text, since=since, rank=ranks[1])
        return
    yield DiagnosisNote(None, distinct, total, text, since=since, rank=ranks[1], cause="either", advice=advice)
