"""What a run's verdict could not judge."""

from collections.abc import Mapping
from typing import Any

from .attempts import Attempt

LOSS, MONITOR = "loss", "monitor"
"""Without either of these, a run is not called healthy."""
NO_LOSS = "no loss was seen, so the rules on the loss did not run; give it to monitor.log('loss', ...)"
_OFF = {
    "alerts": "alerts were off",
    "checks": "the checks were off",
    "gradients": "gradients were not measured, so their rules did not run",
    "nonfinite": "steps were not searched for a NaN",
}


def unchecked(attempt: Attempt, settings: Mapping[str, Any], *, has_loss: bool) -> dict[str, str]:
    """The reasons by name, with the gravest first. Some the monitor has stated, and some follow from its settings."""
    found = {name: reason for name, reason in attempt.unchecked.items() if name == MONITOR}
    if settings.get("history") and not has_loss and attempt.id is None:  # now the monitor states that
        found[LOSS] = NO_LOSS
    found |= attempt.unchecked
    found |= {name: reason for name, reason in _OFF.items() if settings.get(name) is False}
    if isinstance(muted := settings.get("mute"), list):
        found |= {str(kind): f"{kind} was muted" for kind in muted}
    return found
