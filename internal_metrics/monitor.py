"""`Monitor`: one model's metrics, step by step."""

import atexit
import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .adapters.training import Training
from .alerts import RuleFunction, check_rules
from .config import MetricsConfig, resolve_config
from .distributed.reduction import Reduced
from .hooks.cuda_graphs import before_each_capture, is_capturing
from .hooks.discovery.layers import find_layers
from .hooks.events import LossEvent
from .hooks.tracer import Tracer
from .metrics.custom import Metric, check_metrics
from .record import Alert, Sink, StepRecord
from .runtime.collector import Collector
from .runtime.logged import Logbook, as_number, check_name, checked_number
from .runtime.recorder import Recorder
from .runtime.replays import ReplayCheck
from .runtime.side_files import SideFiles
from .runtime.startup import check_layers, start_line
from .sinks.group import SinkGroup, check_sinks

STATE_FORMAT = 1
ConfigSource = MetricsConfig | str | os.PathLike[str] | Mapping[str, Any] | None


class Monitor:
    """Reads a model's own forward and backward passes, and gives a `StepRecord` for each sampled step.

    It attaches when it is built, and detaches on `close()` or at the end of `with`. In a distributed run, build
    it and take its steps on every rank; only rank 0 writes to the sinks.

    Args:
        model: The model, bare or wrapped. Build the monitor after PEFT, sharding and any other change to its modules.
        config: A `MetricsConfig`, a mapping of its fields, or the path of a YAML, TOML or JSON file.
        optimizer: The optimizer or a list of them. They tell Adam's epsilon, and which gradients are already unscaled.
        scaler: The `GradScaler`, if there is one. Without it, gradients are reported with the loss scale in them.
        mesh: A named `DeviceMesh` over all ranks, for parallelism that the parameters do not show: context, pipeline,
            or tensor and expert parallelism without DTensors.
        sinks: Where records go: `JsonlSink`, `TensorBoardSink`, `WandbSink`, or any object with `write` and `close`.
        metrics: Instances of your own `Metric` classes.
        rules: Your own alert rules: functions that take a `Sample` and yield `Finding`s.
        is_last_backward: Called during each backward pass of a sampled step. Where it returns False, the gradients
            are not read. That saves time under gradient accumulation; by default they are read after every pass.
        **fields: Fields of `MetricsConfig`, such as `interval=50`. They override `config`.

    Attributes:
        config: The `MetricsConfig` in use.
        should_stop: Whether an alert has asked to stop, under `on_alert="stop"`. The same on all ranks.
        should_save: Whether an alert of the step that just ended asks for a checkpoint, under `on_alert="save"`.
        stopped_on_nonfinite: Whether it asks to stop after a NaN or Inf, so that a last checkpoint would be useless.

    Example:
        >>> with Monitor(model, optimizer=optimizer, sinks=[TensorBoardSink("runs/a")]) as monitor:
        ...     for batch in loader:
        ...         with monitor.step():
        ...             model(**batch).loss.backward()
        ...             optimizer.step()
        ...             optimizer.zero_grad()
    """

    def __init__(
        self,
        model: nn.Module,
        config: ConfigSource = None,
        *,
        optimizer: Any = None,
        scaler: Any = None,
        mesh: Any = None,
        sinks: Iterable[Sink] = (),
        metrics: Iterable[Metric] = (),
        rules: Iterable[RuleFunction] = (),
        is_last_backward: Callable[[], bool] | None = None,
        **fields: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Monitor takes the model, a torch.nn.Module, first; got {type(model).__name__}.")
        if is_last_backward is not None and not callable(is_last_backward):
            raise TypeError("is_last_backward takes a function without arguments, such as lambda: micro_batch == 7.")
        self.config = config = resolve_config(config, fields)
        self.should_stop = self.should_save = self.stopped_on_nonfinite = False
        sinks, metrics, rules = check_sinks(sinks), check_metrics(metrics), check_rules(rules)
        training = Training(model, optimizer, scaler, is_last_backward)
        topology, layers = training.topology(mesh), find_layers(model)
        check_layers(layers, config, topology)
        self._side_files = SideFiles(sinks, topology.rank, config.save_rows)
        self._collector = Collector(
            layers, config, topology, training, metrics, self._side_files.recent_rows, [rule.__name__ for rule in rules]
        )
        catalog, is_main_rank = self._collector.catalog, topology.rank == 0
        group = SinkGroup(sinks if is_main_rank else [], strict=config.strict, catalog=catalog)
        self._recorder = Recorder(config, group, is_main_rank, catalog, rules, self._side_files.save_rows)
        self._logbook = Logbook(catalog.trainer_names)
        self._advised: set[str] = set()
        self._tracer = Tracer(layers, self._collector.interests(), self._collector, self._advise, config.adjust_dynamo)
        self._replays = ReplayCheck(self._tracer.channel, self._collector)
        self._step, self._closed, self._saw_nonfinite = 0, False, False
        self._sample_next, self._raised, self._clock_restarted = True, False, False
        self._root, self._module_count = layers.root, len(list(layers.root.modules()))
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(before_each_capture(self._recorder.collect))
        atexit.register(self.close)
        if is_main_rank:
            print(start_line(layers, self.config, group), file=sys.stderr)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(error=error_type is not None)

    @contextlib.contextmanager
    def step(self, *, last: bool = False) -> Iterator[None]:
        """One optimizer step, with any number of micro-batches. A step that raises is not counted.

        Args:
            last: Whether this is the run's last step, which is then sampled whatever the interval.
        """
        self.begin_step(last=last)
        try:
            yield
        except BaseException:
            self._abandon_step()
            raise
        self.end_step()

    def begin_step(self, *, last: bool = False) -> None:
        """The first half of `step()`: call it before the step's first forward pass.

        Args:
            last: Whether this is the run's last step, which is then sampled whatever the interval.
        """
        if self._closed:
            raise RuntimeError("This Monitor is closed. Build a new one, or take steps inside its `with` block.")
        if is_capturing():
            self._advise("a step inside a CUDA graph's capture is ignored. Put monitor.step() around graph.replay()")
            return
        if self._tracer.channel.in_step:
            warnings.warn("internal-metrics: begin_step() without end_step(); that step is dropped.", stacklevel=2)
            self._abandon_step()
        step = self._step + 1
        sampled = last or self._sample_next or step % self.config.interval == 0
        self.should_save = self._raised = False
        if self._tracer.channel.saw_evaluation and not self._clock_restarted:
            self._collector.context.clock.skip_wait()
        if sampled and self._module_count != len(list(self._root.modules())):
            self._advise(
                "the model's modules have changed, so values may be wrong. Build the monitor after PEFT and wrappers"
            )
        self._collector.begin_step(step, sampled)
        self._tracer.begin_step(sampled)

    def end_step(self) -> None:
        """The second half of `step()`: call it after the optimizer's step."""
        if is_capturing():
            return
        if not self._tracer.channel.in_step:
            raise RuntimeError("end_step() needs a begin_step() before it.")
        try:
            self._tracer.flush_probes()
            self._tracer.count_batches()
            self._replays.check_step()
        finally:
            self._tracer.end_step()
        self._step, self._sample_next, self._clock_restarted = self._step + 1, False, False
        reduced = self._collector.end_step(self._logbook.take(self._collector.reducer.device))
        if reduced is not None:
            self._recorder.submit(functools.partial(self._publish, self._step, reduced))
            if self.config.on_alert != "warn":  # the one case in which training waits for the device
                self._recorder.collect()
                self._act()

    @torch.compiler.disable
    def log(self, name: str, value: Tensor | float) -> None:
        """Add a number to this step's history. It never waits for the device.

        Several calls under one name in a step give their mean. "loss" is also averaged over ranks, and takes the
        place of the loss that the model returned. Under any other name, the history has rank 0's value.

        Args:
            name: Its column in the history. Trackers get it as `step/<name>`.
            value: A number, or a tensor with one element.

        Example:
            >>> with monitor.step():
            ...     monitor.log("loss", loss)
        """
        check_name(name)
        if is_capturing():
            return
        if not self._tracer.channel.in_step:
            raise RuntimeError(
                f"log({name!r}, ...) belongs inside a step. Call it within `with monitor.step():`, or in a trainer's "
                "code that evaluation runs too, under `if model.training:`."
            )
        number = checked_number(name, value)
        if name == "loss":
            self._collector.observe(LossEvent("", number, "log"))
        else:
            self._logbook.add(name, number)

    def log_from_trainer(self, values: Mapping[str, Any]) -> None:
        """For a trainer's callback: add the trainer's own numbers to this step, or after it to the step that ended.

        Args:
            values: By name. Inside a step, "loss" takes the place of any other loss. Further names go to the history,
                and not to the trackers, which have them. Names that the history already has are passed over, and so
                is whatever is not one number.
        """
        in_step, window = self._tracer.channel.in_step, self._collector.context.window
        if in_step and (loss := as_number(values.get("loss"))) is not None:
            self._collector.observe(LossEvent("", loss, "trainer"))
        numbers = self._logbook.from_trainer(values)
        if numbers and not self._closed and not window.log(numbers, None if in_step else self._step):
            self._recorder.submit(functools.partial(self._recorder.amend, self._step, numbers))

    def restart_clock(self) -> None:
        """Leave the time since the last step out of the throughput. Call it after evaluating or saving."""
        if not self._tracer.channel.in_step:
            self._collector.context.clock.restart()
            self._clock_restarted = True

    def read_gradients(self) -> None:
        """Take this step's gradients now. Needed only where a loop scales or reduces them itself after backward."""
        if not is_capturing():
            self._collector.gradients_final()

    def latest(self) -> StepRecord | None:
        """The last sampled step's record, or None before the first. Waits for pending work."""
        self._recorder.collect()
        if not self._closed:
            self._recorder.sinks.flush(timeout=5)
            self._recorder.sinks.raise_pending()
        return self._recorder.latest

    def coverage(self) -> dict[str, str | None]:
        """For each tag that the flags ask of this model: None if the last sampled step has it, else the reason."""
        self._recorder.collect()
        record = self._recorder.latest
        reasons = {self.config.tag_prefix + tag: reason for tag, reason in self._collector.reasons().items()}
        if record is None:
            return dict.fromkeys(reasons, "no step has been sampled yet")
        return reasons | dict.fromkeys([*record["scalars"], *record["vectors"]])

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, as plain JSON values. Call it on all ranks: it may make collectives."""
        self._recorder.collect()
        if not self._closed and (reduced := self._collector.reduce_window(over_ranks=True)):
            self._recorder.hold(self._collector.read_steps(reduced.read()[1]))  # so that a resume loses no history
        self._collector.context.clock.skip_wait()
        return {
            "format": STATE_FORMAT,
            "step": self._step,
            **self._collector.state_dict(),
            "alerts": self._recorder.alerts.state_dict(),
            "sinks": self._recorder.sinks.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on after a checkpoint.

        Args:
            state: What `state_dict()` returned. For a checkpoint saved without a monitor, `{"step": steps_done}`.
        """
        if not isinstance(state, Mapping) or not isinstance(state.get("step"), int) or state["step"] < 0:
            raise ValueError("load_state_dict takes what state_dict() returned, or {'step': <steps done so far>}.")
        if state.get("format", STATE_FORMAT) > STATE_FORMAT:
            raise ValueError(
                f"This checkpoint's metrics state has format {state['format']}, and this version of "
                f"internal-metrics reads up to {STATE_FORMAT}. Upgrade internal-metrics."
            )
        self._recorder.collect()
        self._step, self._sample_next, self._raised = state["step"], True, False
        self.should_stop = self.should_save = self.stopped_on_nonfinite = self._saw_nonfinite = False
        self._recorder.forget()
        self._collector.load_state_dict(state)
        if "alerts" in state:
            self._recorder.alerts.load_state_dict(state["alerts"])
        else:
            self._recorder.alerts.reset()
        self._recorder.sinks.resume(self._step, state.get("sinks"))

    def close(self, *, error: bool = False) -> None:
        """Detach from the model, write what is pending, and close the sinks. It makes no collective.

        Args:
            error: Whether the run ends with an exception. `with` says so by itself.
        """
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        try:
            if self._tracer.channel.in_step:
                self._abandon_step()
            self._recorder.collect()
            alerts = self._finish(error or self._raised)
        finally:
            self._collector.close()
            self._tracer.close()
            self._patches.close()
            self._recorder.close()
        for alert in alerts if callable(self.config.on_alert) else ():
            self.config.on_alert(alert)  # type: ignore[operator]

    def _publish(self, step: int, reduced: Reduced) -> None:
        self._recorder.publish(*self._collector.assemble(step, reduced, self._recorder.unrecorded))

    def _finish(self, error: bool) -> list[Alert]:
        """Judge and write the steps since the last sample, from what this rank knows."""
        collector, topology = self._collector, self._collector.context.topology
        try:
            completed = len(collector.context.window)
            if self._raised:
                collector.keep_unfinished_step()
            reduced = collector.reduce_window(over_ranks=False)
            steps = collector.read_steps(reduced.read()[1]) if reduced else []
            facts = collector.step_facts([step.as_seen_by_one_of(topology.stage_ranks) for step in steps])
            alerts, last = self._recorder.finish(
                self._step, facts, completed=completed, alone=topology.world > 1, error=error
            )
        except Exception as failure:  # after a CUDA error, say, which must not hide the run's own exception
            if self.config.strict and not error:
                raise
            self._advise(f"the last steps were lost ({type(failure).__name__}: {failure})")
            return []
        if topology.rank and steps:
            self._side_files.save_window(last)
        return alerts

    def _advise(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._advised:
            self._advised.add(topic or message)
            warnings.warn(f"internal-metrics: {message}.", stacklevel=3)

    def _abandon_step(self) -> None:
        try:
            self._tracer.flush_probes()  # if the run ends here, they may show why
        finally:
            self._tracer.end_step()
            self._collector.release()
            self._logbook.take(self._collector.reducer.device)
            self._raised = True

    def _act(self) -> None:
        record, action = self._recorder.latest, self.config.on_alert
        alerts: list[Alert] = record["alerts"] if record and record["step"] == self._step else []
        self._saw_nonfinite |= any(alert["kind"] == "nonfinite" for alert in alerts)
        self.should_save = bool(alerts) and action == "save" and not self._saw_nonfinite
        self.should_stop |= bool(alerts) and action == "stop"
        self.stopped_on_nonfinite = self.should_stop and self._saw_nonfinite
        for alert in alerts if callable(action) else ():
            action(alert)  # type: ignore[operator]
