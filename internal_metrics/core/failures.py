"""Which metrics have failed on which layers, why, and when each is tried again."""

from collections import Counter
from collections.abc import Callable

from ..guard import described, is_transient
from ..metrics.base import BaseMetric

Place = tuple[BaseMetric, str]
"""A metric and a layer, or "" for all its layers."""


class Failures:
    """A fault that may pass, such as running out of memory, disables a metric for a while. Any other does for good."""

    def __init__(self, advise: Callable[[str, str], None]) -> None:
        self._advise = advise
        self.disabled: dict[Place, str] = {}
        self.unreadable: dict[Place, str] = {}
        """Since the last sampled step began. That is no fault of ours, and gives no warning."""
        self._retry_at: dict[Place, int] = {}
        self._in_a_row: Counter[Place] = Counter()
        self._paused: dict[Place, str] = {}  # the reasons of those that were disabled in the last sampled step

    def begin_step(self, step: int, sampled: bool) -> None:
        """Enable those whose pause is over."""
        for place, due in list(self._retry_at.items()):
            if due <= step and place in self.disabled:
                self._paused[place] = self.disabled.pop(place)
            elif due <= step and sampled and place not in self._paused:
                del self._retry_at[place], self._in_a_row[place]
        if sampled:
            self.unreadable, self._paused = {}, {}

    def reason(self, metric: BaseMetric, layer: str) -> str | None:
        """Why the last sampled step has nothing of a metric for a layer, if it failed."""
        known = (self.disabled, self._paused, self.unreadable)
        return next(filter(None, (each.get((metric, place)) for place in (layer, "") for each in known)), None)

    def for_good(self) -> list[Place]:
        """Those that will not be tried again."""
        return [place for place in list(self.disabled) if place not in self._retry_at]

    def has_warned_of(self, metric: BaseMetric) -> bool:
        """Whether a metric has failed somewhere, so that its missing values need no further warning."""
        return any(failed is metric for failed, _ in (*self.disabled, *self._paused))

    def disable(self, metrics: list[BaseMetric], layer: str, error: BaseException, step: int) -> None:
        """Note a failure, and warn of it once."""
        cause, passing = described(error), is_transient(error)
        outcome = "will be tried again" if passing else "was disabled"
        for metric in metrics:
            place = metric, "" if metric.fails_as_a_whole else layer
            if passing and place not in self.disabled:
                self._retry_at[place] = step + 2 ** self._in_a_row[place]
                self._in_a_row[place] += 1
            elif not passing:
                self._retry_at.pop(place, None)
            self.disabled[place] = f"it failed at step {step} and {outcome} ({cause})"
        if metrics:
            names = ", ".join(dict.fromkeys(name for m in metrics for name in m.enabled_flags or [m.name]))
            self._advise(
                f"{names} failed{f' on {layer}' if layer else ''} ({cause}) and {outcome.replace('was', 'is')}. "
                "Training goes on; coverage() lists what is missing, and strict=True raises instead",
                f"{metrics[0].name} {type(error)}",
            )
