"""`schedule_restart`: the learning rate's schedule begins again at a resume."""

from collections.abc import Iterator

from ..alerts.finding import Finding, Note
from ..alerts.rule import check
from ..alerts.sample import BuiltinSample

_STEPS = 6
_FALL, _ALIKE, _FLATTER, _ENDED = 1.5, 1.03, 5, 0.02


@check(every_step=True, explains=("loss_spike", "grad_spike", "divergence"))
def schedule_restart(sample: BuiltinSample) -> Iterator[Finding]:
    """Restore the scheduler's state with the optimizer's, and go back to {checkpoint}.

    Fires when, just after a resume, the learning rate does what it does at a schedule's start.
    """
    changes, memory = sample.changes, sample.memory
    if (rate := changes.rate) is None:
        return
    rates = memory["rates"] = [*memory.get("rates", ()), rate][-_STEPS:]
    peak = memory.get("peak", rate)
    memory["peak"] = max(peak, rate)
    if len(rates) < _STEPS or (how := _as_at_a_start(rates, peak)) is None:
        return
    if not 0 <= sample.step - changes.resumed_with < _STEPS or not changes.resumed_with:
        memory["is_cyclic"] = memory.get("said_at", -_STEPS) + 2 * _STEPS < sample.step
    elif not memory.get("is_cyclic") and memory.get("said_at") != changes.resumed_with:
        memory["said_at"] = changes.resumed_with
        text = f"the schedule began again at the resume from step {changes.resumed_with - 1}: the learning rate {how}"
        had_ended = rates[1] < _ENDED * peak  # then a new cycle may be due
        yield (Note if had_ended else Finding)(None, rate, rates[1], text, since=changes.resumed_with)


def _as_at_a_start(rates: list[float], peak: float) -> str | None:
    first, second, before, low, last, rate = rates
    if before > _FALL * low and low < last < rate:
        return f"fell from {before:.3g} to {low:.3g}, and is warming up"
    if peak / _ALIKE < rate < peak * _ALIKE and rate > last * _ALIKE**2:
        return f"is back at its peak, {rate:.3g}"
    # torch's cosine goes on from the rate that the optimizer has loaded, with the slope of its own first steps.
    if first > second >= before >= low > last > rate and _FLATTER * (low - rate) < first - second < first / _FLATTER:
        return f"has all but stopped falling, at {rate:.3g}"
    return None
