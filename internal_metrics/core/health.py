"""Whether a run is still monitored, and what a failure of our own leads to."""

import contextlib
from collections.abc import Callable, Iterator

from ..engines.topology import Topology
from ..hooks.faults import reraise_if_users
from ..signals.exchange import Exchange
from .advice import Advice
from .step_count import StepCount


class Health:
    """A failure that would put the ranks out of step disables the run: a number from some ranks would be wrong."""

    def __init__(
        self, exchange: Exchange, topology: Topology, count: StepCount, detach: Callable[[], None], *, strict: bool
    ) -> None:
        self._exchange, self._topology, self._count = exchange, topology, count
        self._detach, self._strict = detach, strict
        self.advise = Advice()
        self.is_open = True
        """Until the monitor is closed."""

    def report(self, error: Exception, *, disable: bool = False) -> None:
        """Warn of a failure of our own, or raise it if it is the user's or the run is strict."""
        reraise_if_users(error)
        if self._strict:
            raise error
        if disable:
            self._exchange.fail(f"the monitor failed on rank {self._topology.rank} ({described(error)})")
            self._detach()
        self.advise(
            f"the monitor failed near step {self._count.done + self._count.is_open} ({described(error)}), so some "
            "values are missing. Training goes on; strict=True raises instead",
            f"failure {type(error)}",
        )

    def warn_if_disabled(self) -> None:
        """Say once why the monitor has stopped, or raise in a strict run."""
        if self._exchange.failure and self._strict and self.is_open:
            raise RuntimeError(f"internal-metrics: {self._exchange.failure}.")
        if self._exchange.failure:
            self.advise(f"{self._exchange.failure}. The monitor has stopped, and training goes on", "disabled")

    @contextlib.contextmanager
    def in_step_with_others(self, where: str) -> Iterator[None]:
        """For work that the other ranks may be waiting on. If it fails we hang up, which ends their wait."""
        try:
            yield
        except BaseException as error:
            if self._topology.world > 1:
                self._exchange.fail(f"rank {self._topology.rank} failed at {where} ({described(error)})")
            raise


def described(error: BaseException) -> str:
    """An exception's type and message."""
    return f"{type(error).__name__}: {error}"
