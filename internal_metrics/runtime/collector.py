"""Take the metrics through the phases of a step, contain their failures, and reduce their statistics over ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..adapters.training import Training
from ..alerts import StepFacts
from ..catalog import Catalog
from ..config import MetricsConfig
from ..distributed.exchange import Exchange, Label
from ..distributed.reduction import Reduced, Reducer
from ..distributed.statistics import Key, Merge, Stats
from ..distributed.topology import Topology
from ..distributed.window import DETAILED_STEPS, Column, Packed, Row, Window
from ..hooks import events
from ..hooks.compat.dispatch import unobserved
from ..hooks.discovery.layers import Layers
from ..hooks.faults import reraise_if_users
from ..hooks.tracer import Interests
from ..hooks.types import NoSoftmax, Unreadable, Wanted
from ..metrics import builtin_metrics
from ..metrics.base import BaseMetric, Context, Totals
from ..metrics.custom import Metric, catalog_of, wrap_metric
from ..model.gradients import StepGradients
from ..model.parameters import Parameters
from ..record import StepRecord
from ..steps import Step
from .absences import AbsenceCheck
from .failures import Failures
from .saved_rows import RecentRows

HANDLERS: dict[type, str] = {
    events.MicroBatchEvent: "on_micro_batch",
    events.BatchEvent: "on_batch",
    events.LabelsEvent: "on_labels",
    events.AttentionEvent: "on_attention",
    events.FrozenAttentionEvent: "on_frozen_attention",
    events.CallsEvent: "on_calls",
    events.RouterEvent: "on_router",
    events.ExpertsEvent: "on_experts",
    events.BlockEvent: "on_block",
    events.ProbesEvent: "on_probes",
    events.LossEvent: "on_loss",
    events.OutputEvent: "on_output",
}
"""A metric gets the events for which it has a method. Only those that some metric gets are captured."""

_GAP = "(gap)"  # a statistic that marks a layer as incomplete on some rank
_ANY_LAYER = "*"
_ELSEWHERE = "another rank could not measure it; see that rank's coverage()"


class Collector:
    """The observer of the hooks. Building it is a collective."""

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
        self.catalog: Catalog = catalog_of(own_metrics, config.tag_prefix)
        self._exchange, self._own_metrics, self._recent_rows = exchange, own_metrics, recent_rows
        parameters = Parameters(training, layers, topology, config)
        gradients, device = StepGradients(parameters, training, topology.tensor.size), parameters.device
        self.context = Context(
            config,
            layers,
            topology,
            parameters,
            training,
            Stats(device),
            self.guard,
            Window([], device),
            gradients,
            advise,
        )
        self.failures, self._absences = Failures(), AbsenceCheck(self.context)
        self.context.window = window = Window(self._use(self._build_metrics()), device)
        judging = sorted(rule_names), config.alerts, config.mute, repr(config.thresholds)
        acting = config.on_alert in ("save", "stop") and judging
        settings = config.interval, config.on_alert == "warn", window.columns, acting
        self.reducer.check_agreement(settings, window.maxima_in(min(config.interval, DETAILED_STEPS)))
        self._in_step = False
        self._attention_seen: set[str] = set()
        self._trained: dict[int, bool] = {}  # for sampled steps that ran the model: whether they also trained it

    def follow(self, layers: Layers, empty_window: Callable[[], None]) -> None:
        """Between two steps, with no record pending: build the metrics anew for a model whose modules have changed."""
        context, old = self.context, {metric.name: metric for metric in self.metrics}
        same_blocks, context.layers = list(layers.blocks) == list(context.layers.blocks), layers
        context.parameters = Parameters(context.training, layers, context.topology, context.config)
        context.gradients = StepGradients(context.parameters, context.training, context.topology.tensor.size)
        context.gradients.device = context.stats.device
        metrics = self._build_metrics()
        if not same_blocks or set(_columns(metrics)) != set(context.window.columns):
            empty_window()
            context.window = Window(_columns(metrics), context.stats.device)
        for metric in metrics:
            metric.take_over(old[metric.name])
            if (old[metric.name], "") in self.failures.disabled:
                metric.lost_events()
        self._use(metrics)
        self.failures.forget()

    def interests(self) -> Interests:
        """What the hooks must capture for these metrics."""

        def wanted(layer: str) -> Wanted | None:
            wishes = [metric.wanted for metric in self._listening(events.AttentionEvent, layer)]
            return Wanted(*map(any, zip(*wishes, strict=True))) if wishes else None

        def any_gets(kind: type) -> bool:
            return bool(self._listening(kind, ""))

        return Interests(
            attention=wanted,
            routers=any_gets(events.RouterEvent) or any_gets(events.ExpertsEvent),
            experts=lambda layer: bool(self._listening(events.ExpertsEvent, layer)),
            blocks=any_gets(events.BlockEvent),
            probes=any_gets(events.ProbesEvent),
            calls=any_gets(events.CallsEvent),
        )

    def begin_step(self, step: int, sampled: bool) -> None:
        """Before the step's first forward pass."""
        context = self.context
        context.step, context.sampled, self._in_step = step, sampled, True
        context.window.begin(step)
        self.failures.begin_step(step, sampled)
        context.training.begin_step()
        with unobserved():
            if sampled:
                context.parameters.refresh()
            if context.parameters.device != context.stats.device:
                self._move_to(context.parameters.device)
            if sampled:
                context.stats, self._attention_seen = Stats(context.stats.device), set()
            context.clock.begin_step(context.stats.device)
            for metric in self._running(self.metrics):
                self.guard(metric, "", metric.begin_step)
            if self._running(self._gradient_readers):
                self._for_gradients(context.gradients.begin_step)
                self._for_gradients(context.training.watch_gradients, self)

    def observe(self, event: events.Event) -> None:
        """During forward and backward: pass an event of the hooks to the metrics that handle it."""
        if isinstance(event, events.OutputEvent):
            self._for_gradients(self.context.training.model_returned, event.outputs, self.context.parameters.tensors)
        elif isinstance(event, events.AttentionEvent):
            self._attention_seen.add(event.layer)
        elif self._recent_rows is not None and isinstance(event, events.MicroBatchEvent):
            self._recent_rows.keep(self.context.step, event)
        for metric in self._running(self._listening(type(event), event.layer)):
            self.guard(metric, event.layer, getattr(metric, HANDLERS[type(event)]), event)

    def gradients_final(self) -> None:
        """Backward has ended, and neither clipping nor the optimizer has run."""
        self.context.training.gradients_were_read()
        readers = self._running(self._gradient_readers) if self._in_step else []
        if readers and self._for_gradients(self.context.gradients.read):
            with unobserved():
                for metric in readers:
                    self.guard(metric, "", metric.gradients_final)

    def put_off_gradients(self) -> bool:
        """A backward pass has ended. Whether the gradients can be read later."""
        with unobserved():
            return self.context.gradients.put_off()

    def optimizer_steps_in_backward(self, optimizer: Any) -> None:
        """Its gradients will be gone when the backward pass ends."""
        self._for_gradients(self.context.gradients.read_in_backward, optimizer)

    def optimizer_has_stepped(self, optimizer: Any) -> None:
        """Later backward passes of this step do not change what it applied."""
        self.context.gradients.applied_by(optimizer)

    def lose_gradients(self, error: Exception) -> None:
        """This step's gradients could not be read."""
        self.context.gradients.was_read = False
        self._note_failure(self._running(self._gradient_readers), "", error)

    def end_step(self, logged: Mapping[str, Tensor | float], ran_the_model: bool) -> None:
        """After the optimizer."""
        context = self.context
        if context.gradients.is_waiting:  # neither clipping nor an optimizer came, or they are compiled
            self.gradients_final()
        with unobserved():
            trained = context.training.optimizer_stepped or (
                context.sampled and context.gradients.was_read and any(context.gradients.found())
            )
            if context.sampled and (ran_the_model or trained):
                self._trained[context.step] = trained
            for metric in self._running(self.metrics):
                self.guard(metric, "", metric.end_step)
            self.release()
            rate = context.training.learning_rate
            context.window.log({**({} if rate is None else {"lr": rate}), **logged})
            self._commit_row()

    def skip_step(self, step: int, sampled: bool, reason: str, *, trained: bool) -> None:
        """In place of `end_step`: this rank has nothing of the step, so no rank will report it."""
        context = self.context
        context.step, context.sampled = step, sampled
        context.window.begin(step)
        context.clock.skip_wait()
        if sampled:
            context.stats = Stats(context.stats.device)
            self.failures.unreadable = {(metric, ""): reason for metric in self.metrics}
        for metric in self.metrics:
            self._mark_gap(metric, "")
            if trained:
                metric.lost_events()
        with unobserved():
            self._commit_row(self._every_step)

    def reduce(self, label: Label) -> Reduced:
        """A sampled step's statistics, and the window. Every rank makes the same collectives, whatever has failed."""
        for metric, layer in list(self.failures.disabled):
            self._mark_gap(metric, layer)
        with unobserved():
            self._drop_oversized()
            return self.reducer.reduce(self.context.stats, self._take_window(), label)

    def reduce_window(self, label: Label | None) -> Reduced:
        """The steps since the last reduction: between samples, or with no `label` for this rank alone."""
        with unobserved():
            return self.reducer.reduce(None, self._take_window(), label)

    def keep_unfinished_step(self) -> None:
        """At the end of the run: add what is known of a step that raised to the window."""
        with unobserved():
            self._commit_row()

    def release(self) -> None:
        """The step is over or abandoned."""
        self._in_step = False
        self.context.training.release()
        self.context.gradients.release()
        for metric in self.metrics:
            try:
                metric.release()
            except Exception as error:
                self._note_failure([metric], "", error)

    def close(self) -> None:
        """The run is over."""
        try:
            self.release()
        finally:
            self.context.training.close()

    def assemble(
        self, step: int, statistics: dict[Key, list[float]], rows: list[Row], earlier: list[Step]
    ) -> tuple[StepRecord, StepFacts]:
        """Turn a step's totals into its record, off the training thread."""
        by_metric: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
        steps = [*earlier, *self.read_steps(rows)]
        for key, values in statistics.items():
            by_metric[key.metric][key.layer][key.name] = values
        record = StepRecord(step=step, scalars={}, vectors={}, alerts=[])
        facts: dict[str, Any] = {}
        gaps: dict[tuple[BaseMetric, str], str] = {}
        for metric in self.metrics:
            layers = by_metric[metric.name]
            gaps |= {(metric, layer): _ELSEWHERE for layer, stats in layers.items() if _GAP in stats}
            whole = {} if _GAP in layers.get("", ()) else {k: stats for k, stats in layers.items() if _GAP not in stats}
            try:
                computed = list(
                    metric.compute(Totals(step, whole, len(whole) < len(layers), record["scalars"], steps, facts))
                )
            except BaseException as error:  # not even a user's sys.exit() may cost the other metrics their record
                self._disable([metric], "", error, step)
                continue
            for tag, value in computed:
                if isinstance(value, list):
                    record["vectors"][tag] = value
                else:
                    record["scalars"][tag] = value
        self._gaps = gaps
        record["scalars"].update(self.catalog.summaries(record["scalars"]))
        trained = self._trained.pop(step, None)
        if (
            trained is not None
            and (trained or record["scalars"].get("tokens/step") != 0)
            and not self.context.topology.rank
        ):
            self._absences.check(record, self.metrics, self._unwarned_reason, trained=trained)
        return record, self.step_facts(steps, **facts)

    def read_steps(self, rows: list[Row]) -> list[Step]:
        """Turn the window's rows into steps."""
        steps = [Step(row.step, logged=row.logged) for row in rows]
        for metric in self._every_step:
            names = {column.name: f"{metric.name}/{column.name}" for column in metric.columns()}
            try:
                for (_, columns, _), step in zip(rows, steps, strict=True):
                    if columns[f"{metric.name}/{_GAP}"][0] <= 0:
                        metric.read_step({name: columns[full] for name, full in names.items() if full in columns}, step)
            except Exception as error:
                self._disable([metric], "", error, steps[-1].number)
        return steps

    def step_facts(self, steps: list[Step], **facts: Any) -> StepFacts:
        """What the rules get beside a record."""
        training = self.context.training
        return StepFacts(steps=steps, loss_scaled=training.scales_loss, adam_eps=training.adam_eps, **facts)

    def state_dict(self) -> dict[str, Any]:
        """The metrics' entries in the monitor's state."""
        state: dict[str, Any] = {}
        for metric in self.metrics:
            try:
                with unobserved():
                    state |= metric.state_dict(self.reducer.total)
            except Exception as error:
                reraise_if_users(error)
                self._disable([metric], "", error, self.context.step)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the monitor's state."""
        self.context.steps_done = state["step"]
        self.context.window.clear()
        self.context.clock.skip_wait()
        for metric in self.metrics:
            metric.load_state_dict(state)

    def silent_attention_layers(self) -> list[str]:
        """On a sampled step, those that some metric listens to, and that have neither sent an event nor failed."""
        heard = self._attention_seen | {layer for _, layer in (*self.failures.unreadable, *self.failures.disabled)}
        layers = self.context.layers.attentions if self.context.sampled else ()
        return [layer for layer in layers if layer not in heard and self._listening(events.AttentionEvent, layer)]

    def reasons(self) -> dict[str, str | None]:
        """Every tag that this rank should give, with the reason for it if it is absent."""
        return {tag: self._reason(metric, tag, layer) for metric in self.metrics for tag, layer in metric.tags()}

    def fail(self, lost: tuple[type, ...], layer: str, error: Exception) -> None:
        """A hook could not read a layer, so events of these types are missing for it."""
        reraise_if_users(error)
        metrics = dict.fromkeys(metric for kind in lost for metric in self._listening(kind, layer))
        self._note_failure([m for m in metrics if m.needs_softmax or not isinstance(error, NoSoftmax)], layer, error)

    def guard(self, metric: BaseMetric, layer: str, function: Callable[..., Any], /, *args: Any) -> None:
        """Call one of a metric's functions, unless it has failed for this layer before."""
        disabled = self.failures.disabled
        if not disabled or not ((metric, layer) in disabled or (metric, "") in disabled):
            try:
                function(*args)
            except Exception as error:
                self._note_failure([metric], layer, error)

    def _build_metrics(self) -> list[BaseMetric]:
        context = self.context
        enabled = [cls for cls in builtin_metrics() if any(getattr(context.config, flag) for flag in cls.flags)]
        return [cls(context) for cls in enabled] + [wrap_metric(context, own) for own in self._own_metrics]

    def _use(self, metrics: list[BaseMetric]) -> list[Column]:
        """Lay out these metrics' statistics. Gives their columns."""
        self.metrics = metrics
        self.sizes: dict[Key, int] = {}
        for metric in metrics:
            slots = list(metric.slots())
            self.sizes |= {Key(metric.name, slot.layer, slot.name, slot.merge): slot.size for slot in slots}
            self.sizes |= {_gap(metric, layer): 1 for layer in ("", _ANY_LAYER, *(slot.layer for slot in slots))}
        self.reducer = Reducer(self.context.topology, self._exchange, self.sizes)
        self._every_step = [metric for metric in metrics if any(metric.columns())]
        self._gradient_readers = [
            m for m in metrics if m.reads_gradients or type(m).gradients_final is not BaseMetric.gradients_final
        ]
        self._listeners: dict[tuple[type, str], list[BaseMetric]] = {}
        self._gaps: dict[tuple[BaseMetric, str], str] = {}  # in the last record, on any rank
        return _columns(metrics)

    def _move_to(self, device: torch.device) -> None:
        context = self.context
        context.parameters.refresh(force=True)  # so that each metric plans anew
        context.stats, context.gradients.device = Stats(device), device
        context.window.move_to(device)

    def _for_gradients(self, function: Callable[..., None], *args: Any) -> bool:
        """Call a function that all readers of the gradients depend on. False if it failed."""
        try:
            with unobserved():
                function(*args)
        except Exception as error:
            self.lose_gradients(error)
            return False
        return True

    def _reason(self, metric: BaseMetric, tag: str, layer: str) -> str | None:
        elsewhere = self._gaps.get((metric, layer)) or self._gaps.get((metric, ""))
        return self.failures.reason(metric, layer) or elsewhere or metric.why_absent(tag, layer)

    def _unwarned_reason(self, metric: BaseMetric, tag: str, layer: str) -> str | None:
        reason = self._reason(metric, tag, layer)
        return None if reason == _ELSEWHERE or self.failures.has_warned_of(metric) else reason

    def _commit_row(self, incomplete: Iterable[BaseMetric] = ()) -> None:
        disabled = self.failures.disabled
        for metric in (*incomplete, *(m for m in (self._every_step if disabled else ()) if (m, "") in disabled)):
            self.context.window.put(f"{metric.name}/{_GAP}", 1)
        self.context.window.commit()

    def _take_window(self) -> Packed:
        # To act together, all ranks need the same step times, and such a step waits for its record anyway.
        return self.context.window.take(wait=self.context.config.on_alert != "warn")

    def _running(self, metrics: list[BaseMetric]) -> list[BaseMetric]:
        return metrics if self.context.sampled else [metric for metric in metrics if metric.every_step]

    def _listening(self, kind: type, layer: str) -> list[BaseMetric]:
        if (kind, layer) not in self._listeners:
            watched = not layer or self.context.config.watches(layer)
            self._listeners[kind, layer] = [
                metric for metric in self.metrics if hasattr(metric, HANDLERS[kind]) and (watched or metric.all_layers)
            ]
        return self._listeners[kind, layer]

    def _drop_oversized(self) -> None:
        """The ranks agreed on each statistic's room at set-up, so a longer one cannot be sent."""
        stats, by_name = self.context.stats, {metric.name: metric for metric in self.metrics}
        for key, size in stats.sizes().items():
            if not self.reducer.fits(key, size):
                stats.drop(key)
                reason = "it has more heads, experts or parameters than its modules stated at set-up"
                self._note_failure([by_name[key.metric]], key.layer, Unreadable(reason))

    def _note_failure(self, metrics: list[BaseMetric], layer: str, error: Exception) -> None:
        reraise_if_users(error)
        if isinstance(error, Unreadable):
            self.failures.unreadable |= {(metric, layer): str(error) for metric in metrics}
        else:
            self._disable(metrics, layer, error, self.context.step)
        for metric in metrics:
            self._mark_gap(metric, layer)
            metric.lost_events()

    def _disable(self, metrics: list[BaseMetric], layer: str, error: BaseException, step: int) -> None:
        if self.context.config.strict:
            raise error
        self.failures.disable(metrics, layer, error, step)

    def _mark_gap(self, metric: BaseMetric, layer: str) -> None:
        key = _gap(metric, layer)
        self.context.stats.merge(key if key in self.sizes else _gap(metric, _ANY_LAYER), 1)


def _gap(metric: BaseMetric, layer: str) -> Key:
    return Key(metric.name, layer, _GAP, Merge.MAX)


def _columns(metrics: list[BaseMetric]) -> list[Column]:
    own = {metric.name: list(metric.columns()) for metric in metrics}
    named = [column._replace(name=f"{name}/{column.name}") for name, columns in own.items() for column in columns]
    return named + [Column(f"{name}/{_GAP}", Merge.MAX) for name, columns in own.items() if columns]
