"""One monitored run: takes the hooks, the collector and the recorder through each step, and contains their failures."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..alerts import RuleFunction
from ..compat.tree import ModuleTree
from ..config import MetricsConfig
from ..engines.topology import Topology
from ..engines.training import Training
from ..hooks.cuda_graphs import before_each_capture
from ..hooks.discovery.layers import Layers, find_layers
from ..hooks.events import LossEvent
from ..hooks.faults import reraise_if_users
from ..hooks.tracer import Tracer
from ..metrics.custom import Metric, catalog_of
from ..record import Alert, Sink
from ..signals.exchange import Exchange, Label
from ..signals.reduction import Reduced
from ..sinks.group import SinkGroup
from .assembler import Assembler
from .collector import Collector
from .coverage import Coverage
from .description import Description
from .guards import contained, essential
from .health import Health, described
from .logged import Logbook, as_number
from .publisher import Publisher
from .recorder import Recorder
from .replays import ReplayCheck
from .side_files import SideFiles
from .startup import check_layers
from .step_count import StepCount


class Run:
    """What a `Monitor` does once its arguments are checked. Building it is a collective.

    A failure in a step's own machinery costs that step's values. `Health` has those that cost the whole run.
    """

    def __init__(
        self,
        model: nn.Module,
        config: MetricsConfig,
        training: Training,
        topology: Topology,
        sinks: Sequence[Sink],
        metrics: Sequence[Metric],
        rules: Sequence[RuleFunction],
    ) -> None:
        self._model, self._config, self._training, self._topology = model, config, training, topology
        self.count, self.is_main_rank = StepCount(config.interval), topology.rank == 0
        self._failure: str | None = None  # of the open step
        self._clock_restarted = self._saw_forward = False
        self._exchange = Exchange()
        self._health = health = Health(self._exchange, topology, self.count, self._detach, strict=config.strict)
        self.advise, self.report = health.advise, health.report
        self._exchange.connect()
        if self.disabled:  # set up as one rank, so that no collective is tried
            topology = Topology()
        layers, self._tree = find_layers(model), ModuleTree(model)
        names_of_all_stages = check_layers(layers, config, topology)
        side_files = SideFiles(sinks, self._topology.rank, config.save_rows)
        rows, names = side_files.recent_rows, [rule.__name__ for rule in rules]
        self.collector = Collector(
            layers, config, topology, training, self._exchange, self.advise, metrics, rows, names
        )
        catalog = catalog_of(metrics, config.tag_prefix)
        assembler = Assembler(self.collector, catalog, self.advise)
        # A pipeline's trainer may keep its loggers on the last stage. Every rank makes the same records.
        written = [sink for sink in sinks if self.is_main_rank or getattr(sink, "on_any_rank", False)]
        group = SinkGroup(written, strict=config.strict, catalog=catalog)
        self.recorder = Recorder(config, group, self.is_main_rank, catalog, rules, side_files.save_rows)
        self.coverage = Coverage(assembler, group, config.tag_prefix)
        self._description = Description(self.collector, group, names_of_all_stages)
        self._publisher = Publisher(
            self.collector,
            assembler,
            self.recorder,
            self.coverage,
            side_files,
            self._exchange,
            self._topology,
            self.count,
            health,
        )
        self._logbook = Logbook(catalog.trainer_names)
        self._hook(layers)
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(before_each_capture(lambda: self.finish_pending(flush=False)))
        training.on_update_outside = self._count_raised_step
        self._detach_if_disabled()

    @property
    def disabled(self) -> str | None:
        """Why nothing more is measured in this run."""
        return self._exchange.failure

    @essential
    def begin_step(self, last: bool) -> None:
        """Before the step's first forward pass."""
        self._count_raised_step()
        self.count.begin(last=last, updated_since=self._training.has_updated)
        self._failure = None
        try:
            if not self._detach_if_disabled():
                self._begin_step()
        except BaseException as error:
            self._lose_step(error)

    @essential
    def end_step(self) -> None:
        """After the optimizer."""
        try:
            if not self._failure and not self.disabled:
                self._end_step()
        except BaseException as error:
            self._lose_step(error)
        self._count_step()

    @essential
    def abandon_step(self) -> None:
        """The user's code has raised."""
        self.count.abandon()
        if self._topology.world > 1 and self._training.has_updated:  # the others have completed it, and may be waiting
            self.end_step()
            return
        self._flush_probes()  # if the run ends here, they may show why
        self._release()

    @contained
    def log(self, name: str, value: Tensor | float) -> None:
        """A number of the user's, inside a step."""
        number = as_number(value)
        assert number is not None
        if name != "loss":
            self._logbook.add(name, number)
        elif self.tracer.channel.in_step:
            self.collector.observe(LossEvent("", number, "log"))

    @contained
    def log_from_trainer(self, values: Mapping[str, Any]) -> None:
        """A trainer's numbers, for the open step or else for the one that ended."""
        in_step, window = self.count.is_open, self.collector.context.window
        if self.tracer.channel.in_step and (loss := as_number(values.get("loss"))) is not None:
            self.collector.observe(LossEvent("", loss, "trainer"))
        if not self._health.is_open or self.disabled:
            return
        if self.is_main_rank and (norm := as_number(values.get("grad_norm"))) is not None:
            self.recorder.submit(functools.partial(self._publisher.norms.add_theirs, self.count.done + in_step, norm))
        numbers = self._logbook.from_trainer(values)
        if numbers and not window.log(numbers, None if in_step else self.count.done):
            self.recorder.submit(functools.partial(self.recorder.amend, self.count.done, numbers))
        self.recorder.keep_up()

    @contained
    def log_checkpoint(self, step: int, path: str | None) -> None:
        """A checkpoint of the training has been saved. Any thread may say so."""
        if self._health.is_open:
            self._try(self._description.give_once)
            self.recorder.sinks.write_checkpoint(step, path)

    @contained
    def restart_clock(self) -> None:
        """Leave the time since the last step out of the next one's."""
        if not self.count.is_open:
            self.collector.context.clock.restart()
            self._clock_restarted = True

    @contained
    def read_gradients(self) -> None:
        """The user says that they are final."""
        self.collector.gradients_final()

    @contained
    def finish_pending(self, *, flush: bool) -> None:
        """Wait for the records, and with `flush` for a while for the sinks."""
        self._count_raised_step()
        self.recorder.collect()
        if flush:
            self.recorder.sinks.flush(timeout=5)
            self.recorder.sinks.raise_pending()

    @contained
    def take_alerts(self) -> list[Alert]:
        """Wait for the record, and give the alerts that all ranks can act on now."""
        self.recorder.collect()
        return self._publisher.take_alerts()

    @contained
    def state_dict(self) -> dict[str, Any]:
        """The state of the metrics, the rules and the sinks."""
        with self._health.in_step_with_others("state_dict()"):
            self._count_raised_step()
            self.recorder.collect()
            if self._health.is_open:
                self._publisher.hold_window()  # so that a resume loses no history
            self.collector.context.clock.skip_wait()
            metrics = self.collector.state_dict()
        self._health.warn_if_disabled()
        return {**metrics, "alerts": self.recorder.alerts.state_dict(), "sinks": self.recorder.sinks.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state whose step and format have been checked."""
        self.recorder.collect()
        self.count.restart(state["step"])
        self._training.forget_update()
        self._publisher.forget()
        self.collector.load_state_dict(state)
        if "alerts" in state:
            self.recorder.alerts.load_state_dict(state["alerts"])
        else:
            self.recorder.alerts.reset()
        self._try(self._description.give)
        self._write_coverage()
        self.recorder.sinks.resume(state["step"], state.get("sinks"))

    @contained
    def close(self, error: bool) -> list[Alert]:
        """Detach and write what is pending, without a collective. Gives the alerts that are left for `on_alert`."""
        self._health.is_open, self._training.on_update_outside = False, None
        with contextlib.ExitStack() as stack:  # runs them all, last first, whichever raises
            for action in (self.recorder.close, self._exchange.close, self._patches.close, self._detach):
                stack.callback(self._try, action)
            if self.count.is_open:
                self.abandon_step()
            self._try(self.recorder.collect)
            self._write_coverage()
            return self._publisher.finish(error or self.count.raised)

    @contained
    def _write_coverage(self) -> None:
        self.coverage.write(self.recorder.latest, self.disabled)

    def _hook(self, layers: Layers) -> None:
        self.tracer = Tracer(
            layers, self.collector.interests(), self.collector, self.advise, self._config.adjust_dynamo
        )
        self._replays = ReplayCheck(self.tracer.channel, self.collector)
        self._is_hooked = True

    def _detach(self) -> None:
        if self._is_hooked:
            self._is_hooked = False
            self._try(self.collector.release)
            self._try(self._training.close)
            self._try(self.tracer.close)

    def _detach_if_disabled(self) -> bool:
        if self.disabled:
            self._detach()
            self._health.warn_if_disabled()
        return bool(self.disabled)

    def _begin_step(self) -> None:
        if self.tracer.channel.saw_evaluation and not self._clock_restarted:
            self.collector.context.clock.skip_wait()
        if self._tree.has_changed():
            self._follow_model()
        if not self._detach_if_disabled():
            self.collector.begin_step(self.count.done + 1, self.count.sampled)
            self._try(self._description.give_once)
            self.tracer.begin_step(self.count.sampled)

    def _follow_model(self) -> None:
        if self._topology.pipeline.size > 1:
            self._exchange.fail(
                "a pipeline stage's modules have changed, which the other stages cannot be told. Close the monitor "
                "before the change, and build another after it"
            )
            return
        try:
            self.recorder.collect()
            before, layers = self.collector.context.layers, find_layers(self._model)
            self.collector.follow(layers, self._publisher.hold_window)
            if layers != before:
                self.tracer.close()
                self._hook(layers)
            self._tree = ModuleTree(self._model)
        except Exception as error:
            reraise_if_users(error)
            self._exchange.fail(f"the model's modules have changed, and could not be followed ({described(error)})")

    def _end_step(self) -> None:
        try:
            self.tracer.flush_probes()
            self.tracer.count_batches()
            self._replays.check_step()
            self._saw_forward = self.tracer.channel.saw_forward
        finally:
            self.tracer.end_step()
        self.collector.end_step(self._logbook.take(self.collector.context.stats.device))

    def _lose_step(self, error: BaseException) -> None:
        """The step goes on without us. An exception that must pass leaves it as one that raised."""
        self._failure = f"the monitor failed in this step ({described(error)})"
        try:
            if not isinstance(error, Exception):
                raise error
            self.report(error)
        except BaseException:
            self.count.abandon()
            raise
        finally:
            self._release()

    def _release(self) -> None:
        self._try(self.tracer.end_step)
        self._try(self.collector.release)
        self._try(self._logbook.clear)

    @contained
    def _flush_probes(self) -> None:
        self.tracer.flush_probes()

    @contained
    def _try(self, action: Callable[[], object]) -> None:
        action()

    @essential
    def _count_raised_step(self) -> None:
        """If this rank's optimizer ran although its step raised, the other ranks have completed that step."""
        if self.count.raised and self._topology.world > 1 and self._training.has_updated and self._health.is_open:
            self._failure = "the step raised on this rank"
            self._count_step()

    def _count_step(self) -> None:
        """Every rank that counts a sampled step takes part in its exchange, or else hangs up."""
        label = self.count.end(updated=self._training.has_updated)
        self.collector.context.steps_done, self._clock_restarted = label.step, False
        self._training.forget_update()
        reduced = None if self.disabled else self._reduce(label)
        if self.count.sampled and not self.disabled:
            ran_the_model = not self._failure and (self.collector.trained or self._saw_forward)
            self._publisher.submit(label, reduced, ran_the_model=ran_the_model)
            self._try(self.recorder.keep_up)

    @contained
    def _reduce(self, label: Label) -> Reduced | None:
        if self._failure:
            self.collector.skip_step(label.step, self.count.sampled, self._failure, trained=not label.late)
        return self.collector.reduce(label) if self.count.sampled else None
