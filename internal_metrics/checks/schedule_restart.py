"""`schedule_restart`: the learning rate's schedule begins again at a resume."""

from collections.abc import Iterator

from ..alerts.finding import Finding
from ..alerts.rule import check
from ..alerts.sample import BuiltinSample

_STEPS = 5
_FALL, _ALIKE = 1.5, 1.03


@check(every_step=True, explains=("loss_spike", "grad_spike", "divergence"))
def schedule_restart(sample: BuiltinSample) -> Iterator[Finding]:
    """Restore the scheduler's state with the optimizer's, and go back to {checkpoint}.

    Fires when, just after a resume, the learning rate falls and warms up again, or jumps to the run's first.
    """
    changes, memory = sample.changes, sample.memory
    if (rate := changes.rate) is None:
        return
    first, rates = memory.setdefault("first", rate), [*memory.get("rates", ()), rate][-_STEPS:]
    memory["rates"] = rates
    if len(rates) > 3 and rates[-4] > _FALL * rates[-3] and rates[-3] < rates[-2] < rate:
        old, how = rates[-4], f"fell from {rates[-4]:.3g} to {rates[-3]:.3g}, and is warming up"
    elif len(rates) > 1 and first / _ALIKE < rate < first * _ALIKE and rate > rates[-2] * _ALIKE**2:
        old, how = rates[-2], f"rose from {rates[-2]:.3g} to its first value, {rate:.3g}"
    else:
        return
    if not 0 <= sample.step - changes.resumed_with < _STEPS or not changes.resumed_with:
        memory["is_cyclic"] = True
    elif not memory.get("is_cyclic"):
        text = f"the schedule began again at the resume from step {changes.resumed_with - 1}: the learning rate {how}"
        yield Finding(None, rate, old, text, since=changes.resumed_with)
