"""Take the metrics through the phases of a step, and pack their statistics for the reduction over ranks."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..compat.dispatch import run_unobserved
from ..config import MetricsConfig
from ..engines.topology import Topology
from ..engines.training import Training
from ..hooks import events
from ..hooks.discovery.layers import Layers
from ..hooks.faults import reraise_if_users
from ..hooks.tracer import Interests
from ..hooks.types import NoSoftmax, Unreadable, Wanted
from ..metrics.base import BaseMetric, Context
from ..metrics.custom import Metric
from ..parameters.gradients import StepGradients
from ..parameters.table import Parameters
from ..signals.exchange import Exchange, Label
from ..signals.reduction import Reduced, Reducer
from ..signals.statistics import Stats
from ..signals.table import DETAILED_STEPS, Packed, Window
from .metric_set import GAP, HANDLERS, MetricSet
from .saved_rows import RecentRows

Method = TypeVar("Method", bound=Callable[..., Any])


def _unobserved(method: Method) -> Method:
    """A method that computes out of sight of autograd, autocast and all modes."""
    return cast(Method, functools.wraps(method)(lambda *args: run_unobserved(method, *args)))


class Collector:
    """The observer of the hooks, on the training thread. Building it is a collective."""

    def __init__(
        self,
        layers: Layers,
        config: MetricsConfig,
        topology: Topology,
        training: Training,
        exchange: Exchange,
        advise: Callable[[str, str], None],
        own_metrics: Sequence[Metric] = (),
        recent_rows: RecentRows | None = None,
        rule_names: Sequence[str] = (),
    ) -> None:
        self._exchange, self._own_metrics, self._recent_rows = exchange, own_metrics, recent_rows
        parameters = Parameters(training, layers, topology, config)
        stats, window = Stats(parameters.device), Window([], parameters.device)  # until the metrics declare columns
        gradients = StepGradients(parameters, training, topology.tensor.size)
        self.context = Context(
            config, layers, topology, parameters, training, stats, self._guard, window, gradients, advise
        )
        self.metrics = MetricSet(self.context, own_metrics)
        self.context.window = window = Window(self.metrics.columns, stats.device)
        self._reducer = Reducer(topology, exchange, self.metrics.sizes)
        judging = sorted(rule_names), config.alerts, config.mute, repr(config.thresholds)
        acting = config.on_alert in ("save", "stop") and judging
        settings = config.interval, config.on_alert == "warn", window.columns, acting
        self._reducer.check_agreement(settings, window.maxima_in(min(config.interval, DETAILED_STEPS)))
        self.trained = False
        """Whether the last sampled step had gradients or an update."""
        self._in_step = False
        self._attention_seen: set[str] = set()

    def follow(self, layers: Layers, empty_window: Callable[[], None]) -> None:
        """Between two steps, with no record pending: build the metrics anew for a model whose modules have changed."""
        context, old = self.context, {metric.name: metric for metric in self.metrics.all}
        same_blocks, context.layers = list(layers.blocks) == list(context.layers.blocks), layers
        context.parameters = Parameters(context.training, layers, context.topology, context.config)
        context.gradients = StepGradients(context.parameters, context.training, context.topology.tensor.size)
        context.gradients.device = context.stats.device
        metrics = MetricSet(context, self._own_metrics)
        if not same_blocks or metrics.columns != self.metrics.columns:
            empty_window()
            context.window = Window(metrics.columns, context.stats.device)
        for metric in metrics.all:
            run_unobserved(metric.take_over, old[metric.name])
        self.metrics, self._reducer = metrics, Reducer(context.topology, self._exchange, metrics.sizes)

    def interests(self) -> Interests:
        """What the hooks must capture for these metrics."""

        def wanted(layer: str) -> Wanted | None:
            wishes = [metric.wanted for metric in self.metrics.listening(events.AttentionEvent, layer)]
            return Wanted(*map(any, zip(*wishes, strict=True))) if wishes else None

        def any_gets(kind: type) -> bool:
            return bool(self.metrics.listening(kind, ""))

        return Interests(
            attention=wanted,
            routers=any_gets(events.RouterEvent) or any_gets(events.ExpertsEvent),
            experts=lambda layer: bool(self.metrics.listening(events.ExpertsEvent, layer)),
            blocks=any_gets(events.BlockEvent),
            probes=any_gets(events.ProbesEvent),
            calls=any_gets(events.CallsEvent),
        )

    @_unobserved
    def begin_step(self, step: int, sampled: bool) -> None:
        """Before the step's first forward pass."""
        context, metrics = self.context, self.metrics
        context.step, context.sampled, self._in_step = step, sampled, True
        context.window.begin(step)
        metrics.failures.begin_step(step, sampled)
        context.training.begin_step()
        if sampled:
            context.parameters.refresh()
            context.stats, self._attention_seen = Stats(context.stats.device), set()
        if context.parameters.device != context.stats.device:
            self._move_to(context.parameters.device)
        context.clock.begin_step(context.stats.device)
        for metric in metrics.running(metrics.all):
            metrics.guard(metric, "", metric.begin_step)
        if metrics.running(metrics.gradient_readers):
            self._for_gradients(context.gradients.begin_step, sampled)
            self._for_gradients(context.training.watch_gradients, self)

    def observe(self, event: events.Event) -> None:
        """During forward and backward: pass an event of the hooks to the metrics that handle it."""
        metrics = self.metrics
        if isinstance(event, events.OutputEvent):
            self._for_gradients(self.context.training.model_returned, event.outputs, self.context.parameters.tensors)
        elif isinstance(event, events.AttentionEvent):
            self._attention_seen.add(event.layer)
        elif self._recent_rows is not None and isinstance(event, events.MicroBatchEvent):
            self._recent_rows.keep(self.context.step, event)
        for metric in metrics.running(metrics.listening(type(event), event.layer)):
            metrics.guard(metric, event.layer, getattr(metric, HANDLERS[type(event)]), event)

    def fail(self, lost: tuple[type, ...], layer: str, error: Exception) -> None:
        """A hook could not read a layer, so events of these types are missing for it."""
        metrics = dict.fromkeys(metric for kind in lost for metric in self.metrics.listening(kind, layer))
        affected = [metric for metric in metrics if metric.needs_softmax or not isinstance(error, NoSoftmax)]
        self.metrics.note_failure(affected, layer, error)

    def parameters(self) -> list[Tensor]:
        """What the model's modules hold."""
        return self.context.parameters.tensors

    @_unobserved
    def gradients_final(self) -> None:
        """Backward has ended, and neither clipping nor the optimizer has run."""
        self.context.training.gradients_were_read()
        readers = self.metrics.running(self.metrics.gradient_readers) if self._in_step else []
        if readers and self._for_gradients(self.context.gradients.read):
            for metric in readers:
                self.metrics.guard(metric, "", metric.gradients_final)

    @_unobserved
    def put_off_gradients(self) -> bool:
        """A backward pass has ended. Whether the gradients can be read later."""
        return self.context.gradients.put_off()

    @_unobserved
    def optimizer_steps_in_backward(self, optimizer: Any) -> None:
        """Its gradients will be gone when the backward pass ends."""
        self.context.gradients.read_in_backward(optimizer)

    def optimizer_has_stepped(self, optimizer: Any) -> None:
        """Later backward passes of this step do not change what it applied."""
        self.context.gradients.applied_by(optimizer)

    def lose_gradients(self, error: Exception) -> None:
        """This step's gradients could not be read."""
        self.context.gradients.was_read = False
        self.metrics.note_failure(self.metrics.running(self.metrics.gradient_readers), "", error)

    @_unobserved
    def end_step(self, logged: Mapping[str, Tensor | float]) -> None:
        """After the optimizer."""
        context, gradients = self.context, self.context.gradients
        if gradients.is_waiting:  # neither clipping nor an optimizer came, or they are compiled
            self.gradients_final()
        context.training.follow_optimizers()
        if context.sampled:
            self.trained = context.training.optimizer_stepped or (gradients.was_read and any(gradients.found()))
        for metric in self.metrics.running(self.metrics.all):
            self.metrics.guard(metric, "", metric.end_step)
        self.release()
        rate = context.training.learning_rate
        context.window.log({**({} if rate is None else {"lr": rate}), **logged})
        self.commit_row()

    def skip_step(self, step: int, sampled: bool, reason: str, *, trained: bool) -> None:
        """In place of `end_step`: this rank has nothing of the step, so no rank will report it."""
        context, metrics = self.context, self.metrics
        context.step, context.sampled = step, sampled
        context.window.begin(step)
        context.clock.skip_wait()
        if sampled:
            context.stats = Stats(context.stats.device)
            metrics.failures.unreadable = {(metric, ""): reason for metric in metrics.all}
        for metric in metrics.all:
            metrics.mark_gap(metric, "")
            if trained:
                metric.lost_events()
        self.commit_row(metrics.with_columns)

    @_unobserved
    def commit_row(self, incomplete: Iterable[BaseMetric] = ()) -> None:
        """Add what is known of the step to the window."""
        disabled = self.metrics.failures.disabled
        failed = [metric for metric in self.metrics.with_columns if (metric, "") in disabled] if disabled else []
        for metric in (*incomplete, *failed):
            self.context.window.put(f"{metric.name}/{GAP}", 1)
        self.context.window.commit()

    @_unobserved
    def reduce(self, label: Label) -> Reduced:
        """A sampled step's statistics, and the window. Every rank makes the same collectives, whatever has failed."""
        for metric, layer in list(self.metrics.failures.disabled):
            self.metrics.mark_gap(metric, layer)
        self._drop_oversized()
        return self._reducer.reduce(self.context.stats, self._take_window(), label)

    @_unobserved
    def reduce_window(self, label: Label | None) -> Reduced:
        """The steps since the last reduction: between samples, or with no `label` for this rank alone."""
        return self._reducer.reduce(None, self._take_window(), label)

    def release(self) -> None:
        """The step is over or abandoned."""
        self._in_step = False
        self.context.training.release()
        self.context.gradients.release()
        for metric in self.metrics.all:
            try:
                metric.release()
            except Exception as error:
                self.metrics.note_failure([metric], "", error)

    @_unobserved
    def state_dict(self) -> dict[str, Any]:
        """The metrics' entries in the monitor's state."""
        state: dict[str, Any] = {}
        for metric in self.metrics.all:
            try:
                state |= metric.state_dict(self._reducer.total)
            except Exception as error:
                reraise_if_users(error)
                self.metrics.disable([metric], "", error, self.context.step)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the monitor's state."""
        self.context.steps_done = state["step"]
        self.context.window.clear()
        self.context.clock.skip_wait()
        for metric in self.metrics.all:
            metric.load_state_dict(state)

    def silent_attention_layers(self) -> list[str]:
        """On a sampled step, those that some metric listens to, and that have neither sent an event nor failed."""
        failures = self.metrics.failures
        heard = self._attention_seen | {layer for _, layer in (*failures.unreadable, *failures.disabled)}
        layers = self.context.layers.attentions if self.context.sampled else ()
        return [name for name in layers if name not in heard and self.metrics.listening(events.AttentionEvent, name)]

    def _guard(self, *args: Any) -> None:
        self.metrics.guard(*args)

    def _move_to(self, device: torch.device) -> None:
        context = self.context
        context.parameters.refresh(force=True)  # so that each metric plans anew
        context.stats, context.gradients.device = Stats(device), device
        context.window.move_to(device)

    def _for_gradients(self, function: Callable[..., None], *args: Any) -> bool:
        """Call a function that all readers of the gradients depend on. False if it failed."""
        try:
            function(*args)
        except Exception as error:
            self.lose_gradients(error)
            return False
        return True

    def _take_window(self) -> Packed:
        # To act together, all ranks need the same step times, and such a step waits for its record anyway.
        return self.context.window.take(wait=self.context.config.on_alert != "warn")

    def _drop_oversized(self) -> None:
        """The ranks agreed on each statistic's room at set-up, so a longer one cannot be sent."""
        stats, by_name = self.context.stats, {metric.name: metric for metric in self.metrics.all}
        for key, size in stats.sizes().items():
            if not self._reducer.fits(key, size):
                stats.drop(key)
                reason = "it has more heads, experts or parameters than its modules stated at set-up"
                self.metrics.note_failure([by_name[key.metric]], key.layer, Unreadable(reason))
