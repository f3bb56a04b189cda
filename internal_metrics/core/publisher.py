"""Take reduced steps through the exchange and the assembler to the recorder, and keep the alerts for `on_alert`."""

import functools
from collections.abc import Callable, Mapping

import torch

from ..engines.topology import Topology
from ..hooks.faults import reraise_if_users
from ..record import Alert, StepRecord
from ..signals.exchange import HISTORY, Exchange, Label, Mismatch, OutOfStep
from ..signals.reduction import Reduced
from ..signals.statistics import Key
from ..signals.table import Row
from .assembler import Assembler
from .collector import Collector
from .coverage import Coverage
from .failures import Place
from .guards import contained
from .health import Health, described
from .norm_check import NormCheck
from .recorder import Recorder
from .side_files import SideFiles
from .step_count import StepCount


class Publisher:
    """Its public methods belong to the training thread. All but `submit` need the recorder to have nothing pending."""

    def __init__(
        self,
        collector: Collector,
        assembler: Assembler,
        recorder: Recorder,
        coverage: Coverage,
        side_files: SideFiles,
        exchange: Exchange,
        topology: Topology,
        count: StepCount,
        health: Health,
    ) -> None:
        self._collector, self._assembler, self._recorder, self._coverage = collector, assembler, recorder, coverage
        self._side_files, self._exchange, self._topology, self._count = side_files, exchange, topology, count
        self._config, self._health, self.report = collector.context.config, health, health.report
        self.norms = NormCheck(health.advise)
        self._alerts: list[Alert] = []  # that `on_alert` has yet to hear of
        self._may_act = True

    def submit(self, label: Label, reduced: Reduced | None, *, ran_the_model: bool) -> None:
        """Have a sampled step's record made on the recorder's thread."""
        unreadable = dict(self._collector.metrics.failures.unreadable)  # the next step may begin before the record
        judged = ran_the_model and self._topology.rank == 0
        warn = self._assembler.absence_warner(unreadable, trained=self._collector.trained) if judged else None
        self._recorder.submit(functools.partial(self._publish, label, reduced, unreadable, warn))

    def take_alerts(self) -> list[Alert]:
        """The alerts that all ranks can act on now."""
        alerts, self._alerts = (self._alerts, []) if self._may_act else ([], self._alerts)
        return alerts

    def forget(self) -> None:
        """Drop what is known of the steps so far."""
        self._alerts = []
        self._recorder.forget()

    def hold_window(self) -> None:
        """Reduce and judge the steps since the last sample, on the training thread."""
        if self._collector.context.window and not self._exchange.failure:
            label = Label(HISTORY, self._count.done)
            reduced = self._reduce_window(label)
            if (values := self._read(label, reduced)) is not None:
                steps = self._assembler.read_steps(values[1])
                self.norms.add_ours(steps)
                self._recorder.hold(steps)

    def finish(self, error: bool) -> list[Alert]:
        """Judge and write the steps since the last sample, from what this rank knows. Gives the alerts left."""
        collector, topology = self._collector, self._topology
        try:
            completed = len(collector.context.window)
            if self._count.raised and not self._exchange.failure:
                collector.commit_row()
            steps = self._assembler.read_steps(
                collector.reduce_window(None).read()[1] if collector.context.window else []
            )
            facts = self._assembler.step_facts([step.as_seen_by_one_of(topology.stage_ranks) for step in steps])
            found, last = self._recorder.finish(
                self._count.done, facts, completed=completed, alone=topology.world > 1, error=error
            )
            if topology.rank and steps:
                self._side_files.save_window(last)
        except Exception as failure:  # after a CUDA error, say, which must not hide the run's own exception
            reraise_if_users(failure)
            if self._config.strict and not error:
                raise
            self._health.advise(f"the last steps were lost ({described(failure)})")
            return self._alerts
        return [*self._alerts, *found]

    def _publish(
        self,
        label: Label,
        reduced: Reduced | None,
        unreadable: Mapping[Place, str],
        warn: Callable[[StepRecord], None] | None,
    ) -> None:
        """On the recorder's thread. `warn` is for the flags that gave nothing."""
        self._may_act = False
        with self._health.in_step_with_others(f"step {label.step}"):
            values = self._read(label, reduced)
        if values is not None and reduced is not None:
            steps = [*self._recorder.unrecorded, *self._assembler.read_steps(values[1])]
            record, facts = self._assembler.assemble(label.step, values[0], steps)
            self.norms.add_ours(facts.steps)
            self._recorder.publish(record, facts, functools.partial(self._follow_coverage, unreadable))
            if self._config.on_alert != "warn" and self._recorder.latest is not None:
                self._alerts, self._may_act = [*self._alerts, *self._recorder.latest["alerts"]], not reduced.is_late
            if warn is not None:
                warn(record)

    def _read(self, label: Label, reduced: Reduced | None) -> tuple[dict[Key, list[float]], list[Row]] | None:
        """Exchange with the other ranks. Without `reduced`, tell them that we have nothing."""
        try:
            if reduced is not None:
                return reduced.read()
            self._exchange.reduce(label, *torch.zeros(2, 0, dtype=torch.float64, device="cpu"))
        except OutOfStep:
            self._health.warn_if_disabled()
        except Mismatch as mismatch:
            self.report(mismatch)
        return None

    @contained
    def _reduce_window(self, label: Label) -> Reduced:
        return self._collector.reduce_window(label)

    @contained
    def _follow_coverage(self, unreadable: Mapping[Place, str], record: StepRecord) -> None:
        self._coverage.follow(record, unreadable)
