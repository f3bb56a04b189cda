"""Copies of a parameter that differ between ranks."""

from collections.abc import Iterator

from ...steps.parameters import Copies, Replicas
from ..finding import Diagnosis, DiagnosisNote, Finding
from ..parameters import listed
from ..rule import check
from ..sample import BuiltinSample

_LIMIT = 1e-6
_ADVICE = {
    "updates": "Their gradients do not differ, so the ranks began with other weights or update them differently: check "
    "the seed or the broadcast, what each rank loaded, and that rates, clipping and skipped steps are the same on all.",
    "gradients": "Their gradients are not averaged: call the DDP wrapper and not its .module, wrap the model after "
    "adding or unfreezing parameters, and all-reduce what it leaves out.",
    "local": "That is normal between the averagings of local SGD or DiLoCo. Otherwise wrap the model in DDP or "
    "all-reduce its gradients, and run the last micro-batch outside no_sync().",
}


@check(evidence="change_ratio")
def replica_drift(sample: BuiltinSample) -> Iterator[Finding]:
    """Check that every gradient is averaged over the ranks, and that all began with the same weights.

    Fires on the second sample in a row. Where nothing shows that the ranks mean to stay in step, it is a note.
    """
    if (replicas := sample.fact(Replicas)) is None:
        return
    memory = sample.memory
    # Ranks may hold different experts or slices under one name. Those were never alike, unless they were all zeros.
    alike = {one.named.name for one in replicas.parameters if one.may_be_split and _is_alike(one) and not one.is_zero}
    memory["were_alike"] = sorted(alike := alike.union(memory.get("were_alike", ())))
    apart = [
        one for one in replicas.parameters if not _is_alike(one) and (one.named.name in alike or not one.may_be_split)
    ]
    if not apart:
        memory["were_rejoined"] = memory.pop("since", None) is not None or memory.get("were_rejoined", False)
        memory["in_step"] = 0
        memory.pop("began_in_update", None)
        return
    means_to = not replicas.paused and (replicas.promised or any(one.same_gradient for one in replicas.parameters))
    memory["in_step"] = memory.get("in_step", 0) + 1 if means_to else 0
    if "since" not in memory and all(one.same_gradient for one in apart):
        memory["began_in_update"] = True  # later, other weights give other gradients too
    # Gradients that are not averaged make all others drift too, if they are clipped together.
    unaveraged = [] if memory.get("began_in_update") else [one for one in apart if one.own_gradient]
    apart = unaveraged or apart
    since, worst = memory.setdefault("since", sample.step), max(apart, key=lambda one: one.difference)
    text = f"the ranks' copies of {listed(one.named for one in apart)} differ, by about {worst.difference:.2g} of "
    text += f"the norm in {worst.named.name}"
    if memory["in_step"] >= 2:
        kind, cause = Diagnosis, "gradients" if unaveraged else "updates"
    elif not means_to and since < sample.step and not memory.get("were_rejoined"):
        kind, cause = DiagnosisNote, "local"
    else:
        return
    place, rank = worst.named.place, replicas.odd_rank
    yield kind(place, worst.difference, _LIMIT, text, since=since, rank=rank, cause=cause, advice=_ADVICE[cause])


def _is_alike(one: Copies) -> bool:
    return one.difference <= _LIMIT
