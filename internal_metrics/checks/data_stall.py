"""`data_stall`: the steps wait for their data."""

import statistics
from collections.abc import Iterator

from ..alerts.finding import DiagnosisNote, Finding, Ongoing
from ..alerts.rule import Harm, check
from ..alerts.sample import BuiltinSample
from ..steps.inputs import LargestLabel

_STEPS, _MOST, _SOME = 20, 15, 5


@check(harm=Harm.SPEED, every_step=True, explains=("slowdown",))
def data_stall(sample: BuiltinSample) -> Iterator[Finding]:
    """Give the loader more workers and prefetching, or tokenize ahead of time. If that time is other work, call
    monitor.restart_clock() after it.

    Fires when most steps are waited for as long as they take. Pauses on some steps only are a note, and so is a wait
    in a run that may be generating its own data.
    """
    step, memory, limits = sample.current, sample.memory, sample.thresholds
    seconds, wait = step.history.get("seconds"), step.history.get("wait_seconds", 0.0)
    if not seconds:
        return
    recent = memory.setdefault("stalls", [])  # [step, wait, seconds]
    if wait >= max(limits.slowdown_seconds, limits.data_stall * seconds):
        recent.append([step.number, wait, seconds])
    if not recent:
        return
    recent[:] = [stall for stall in recent if stall[0] > step.number - _STEPS]
    if not recent:
        memory.clear()
        return
    wait, seconds = (statistics.median(stall[column] for stall in recent) for column in (1, 2))
    since, share, loss = memory.get("since", recent[0][0]), wait / seconds, step.history.get("loss")
    has_labels = step.fact(LargestLabel) is not None
    if "since" in memory:
        if len(recent) >= _SOME:
            yield Ongoing(None, share, limits.data_stall, "", since=since)
        return
    text = f"{len(recent)} of the last {_STEPS} steps were waited for, {wait:.3g} s each or {share:.0%} of their time"
    if len(recent) >= _MOST and (has_labels or (loss is not None and not sample.is_rl)):
        memory["since"] = since
        yield Finding(None, share, limits.data_stall, text, since=since)
    elif len(recent) >= _SOME and step.number - since >= _STEPS - _SOME and not memory.get("noted"):
        memory["noted"] = True
        advice = "That is normal for rollouts or saving. If it is the loader, give it more workers and prefetching."
        yield DiagnosisNote(None, share, limits.data_stall, text, since=since, cause="either", advice=advice)
