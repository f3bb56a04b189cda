"""What the training thread asks of the other ranks, and how long it waits for them.

Our own thread does the waiting, without a limit. The training thread joins that wait only for seconds, so what one rank
does alone never holds up a job. It waits longer only where all ranks are known to come: in a trainer's callback, and in
a pipeline's set-up.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from ..compat.process_groups import default_timeout
from ..engines.topology import Topology
from ..guard import described
from ..signals.exchange import SET_UP, Exchange, Label, Mismatch, OutOfStep
from .publisher import Publisher
from .worker import Worker

BRIEF_SECONDS = 2.0
"""For what can be done without the others, or later: the set-up, and the steps since the last sample."""
RECORD_SECONDS = 5.0
"""For a sampled step's record."""
_AGAIN_SECONDS = 0.2  # in place of the first, after they did not come
_UNCONNECTED_SECONDS = 60.0
_CLOSING_SECONDS = 30.0  # for the last record, which would be lost
_LONGEST_SECONDS = 300.0
_MOST_PENDING = 64
_DIFFERENT = (
    "The ranks differ in their layers or their metrics settings. Give every rank the same settings, metrics and "
    "rules; for pipeline parallelism, pass mesh= with a dimension named 'pp'"
)


class Ranks:
    """The exchange, and the thread that makes it. With one rank, no wait is cut short."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.worker = exchange, Worker(exchange)
        self.step_seconds = 0.0
        """How long the latest step took. Ranks may be that far apart, as a pipeline's stages are."""
        self.all_come = False
        """Set while a caller knows that all ranks are doing the same."""
        self._was_alone, self._longest = False, _LONGEST_SECONDS

    def connect(self, name: str, topology: Topology) -> Topology:
        """Begin to connect in the background. Gives the topology with a way to hear from other pipeline stages."""
        if self.exchange.world == 1:
            return topology
        self._longest = min(_LONGEST_SECONDS, default_timeout().total_seconds() / 2)
        is_pipeline = topology.pipeline.size > 1
        self.exchange.prepare("pipeline" if is_pipeline else name)
        self._submit_step_of_set_up(self.exchange.connect, 0.0)
        return dataclasses.replace(topology, gather=self._gather) if is_pipeline else topology

    def check_agreement(self, layout: int) -> None:
        """Refuse ranks whose layouts or settings differ. If they come late, that stops the monitor instead."""

        def compare() -> None:
            try:
                self.exchange.reduce(
                    Label(SET_UP, layout=layout), *torch.zeros(2, 0, dtype=torch.float64, device="cpu")
                )
            except Mismatch:
                self.exchange.fail(_DIFFERENT)

        if self.exchange.world > 1:
            self._submit_step_of_set_up(compare, BRIEF_SECONDS)
            self.worker.wait()
            if self.exchange.failure == _DIFFERENT and len(self.exchange.lines) == 1:  # else one may be a rank's own
                raise ValueError(f"{_DIFFERENT}.")

    def submit_sample(self, task: Callable[[], None]) -> None:
        """Queue a sampled step's exchange. Wait only if our thread is far behind."""
        self.exchange.has_stepped = True
        self.worker.submit(task, max(RECORD_SECONDS, self.step_seconds), is_sample=True)
        caught_up, samples = self.worker.wait(_MOST_PENDING), self.worker.samples()
        is_overdue = samples and time.monotonic() - samples[0].submitted > _UNCONNECTED_SECONDS
        if (is_overdue and not self.exchange.is_connected) or (not caught_up and len(samples) >= _MOST_PENDING):
            self.give_up()

    def ask_all(self, task: Callable[[], None], has_succeeded: Callable[[], bool]) -> bool:
        """Make an exchange that the others may decline."""
        self.worker.submit(task, _AGAIN_SECONDS if self._was_alone else max(BRIEF_SECONDS, self.step_seconds))
        self.worker.wait(at_least=self._longest * self.all_come)
        self._was_alone = not has_succeeded()
        return not self._was_alone

    def wait(self, *, closing: bool = False) -> bool:
        """For our thread. False if a record is still to come, because other ranks have not ended its step."""
        is_worth_more = self.exchange.is_connected and self.worker.samples()
        longer = self._longest if self.all_come else min(_CLOSING_SECONDS, self._longest) * closing
        if self.worker.wait(at_least=longer if is_worth_more else 0.0) or not self.worker.samples():
            return True
        if not self.exchange.is_connected:
            self.give_up()
        return False

    def agree_to_act(self, step: int, publisher: Publisher) -> int:
        """As a sampled step ends: the latest record on whose alerts all ranks act now, or 0.

        If the step's own record does not come in time, that is an earlier one.
        """
        has_record = self.wait()
        if self.exchange.failure or (has_record and not (publisher.has_alerts and publisher.may_act_on == step)):
            return 0
        agreed = self.exchange.agree(step, publisher.may_act_on)
        if agreed > publisher.may_act_on:  # some rank has that record, so it is on its way
            self.worker.wait(len(self.worker.samples()) - 1 if agreed < step else 0, at_least=self._longest)
        return agreed

    def give_up(self) -> None:
        """Stop, since the others do not come."""
        self.exchange.fail(self.exchange.reason_if_alone())
        self.worker.wait()

    def close(self) -> None:
        """Hang up, and end our thread."""
        try:
            self.exchange.hang_up()
            self.worker.close()
        finally:
            self.exchange.close()

    def _submit_step_of_set_up(self, action: Callable[[], object], patience: float) -> None:
        def task() -> None:
            try:
                with contextlib.suppress(OutOfStep):
                    if not self.exchange.failure:
                        action()
            except BaseException as error:
                self.exchange.fail(f"rank {self.exchange.rank} failed at set-up ({described(error)})")

        self.worker.submit(task, patience)

    def _gather(self, stage: int, items: Any) -> dict[int, Any]:
        found: dict[int, Any] = {}
        gather = functools.partial(self.exchange.gather, stage, items)
        self._submit_step_of_set_up(lambda: found.update(gather()), self._longest)
        if not self.worker.wait():
            self.give_up()
        if self.exchange.failure:
            raise OutOfStep(self.exchange.failure)
        return found
