"""Take the steps one at a time, and give one verdict for each incident."""

import math
import statistics
from dataclasses import dataclass, field, replace

from ...config.thresholds import Thresholds
from ...steps import Step
from .blocks import Blocks
from .incident import Incident, Signal, Spike, excess
from .limits import NEGLIGIBLE_NORM, Limits, gradient_limits, hovers, lone_norm_limit, loss_limits
from .rows import Rows
from .series import WINDOW, Series, Usual
from .trend import Trend

_CALM_STEPS, _CALM_STEPS_AFTER_ALERT = 4, 20
_FEWEST_STEPS_AT_THE_END = 10


@dataclass
class SpikeTracker:
    """It knows nothing of records, so its verdicts are the same at any interval."""

    loss: Series = field(default_factory=Series)
    gradient: Series = field(default_factory=Series)
    start: float | None = None
    """The loss's first level."""
    harmless_norm: float = 0.0
    """The highest norm of the last alert that left the loss alone."""
    blocks: Blocks = field(default_factory=Blocks)
    rows: Rows = field(default_factory=Rows)
    trend: Trend = field(default_factory=Trend)
    incident: Incident | None = None

    def observe(self, step: Step, thresholds: Thresholds, loss_scaled: bool) -> list[Spike]:
        """The verdicts that this step settles."""
        if _is_broken(step, loss_scaled):
            # The `nonfinite` alert speaks for this incident.
            self.incident = self.incident or Incident(step.number, self._limits(self.loss.usual(), thresholds))
            self.incident.has_alerted, self.incident.calm, self.trend.above = True, 0, 0
            self.incident.broke = True
            return []
        if not (values := _values(step)):
            return []
        if self.blocks.count and not step.grad_norms.keys() <= self.blocks.gradients.keys():
            self.gradient = Series()  # layers were unfrozen, so the earlier norms say nothing
            if self.incident:
                self.incident.limits.pop("gradient", None)
                self.incident.runs.pop("gradient", None)
        usual = self.loss.usual()
        if usual and self.start is None:
            self.start = usual.level
        if hovers(self.start, thresholds) or step.history.get("grad_norm", math.inf) < NEGLIGIBLE_NORM:
            step = replace(step, worst_predicted=None)  # it would tell which row has the largest advantage
        limits = self._limits(usual, thresholds)
        verdicts = self._judge(step, values, limits, _hardness(values.get("loss"), usual), thresholds)
        verdicts += self._note_row(step, values, limits, thresholds)
        if "gradient" in values:
            self.gradient.add(values["gradient"])
        if "loss" in values:
            self.loss.add(values["loss"])
            self.loss.forget_first_fall()
            verdicts += self._follow_trend(step, values["loss"], usual, thresholds)
        if self.incident is None or self.incident.has_alerted or self.incident.calm:
            self.blocks.add(step)
        self.rows.add(step, thresholds.outlier_row)
        return verdicts

    def finish(self) -> list[Spike]:
        """The verdicts on what is undecided as the run ends."""
        verdicts = self._diverge() if self.trend.above >= _FEWEST_STEPS_AT_THE_END else []
        return verdicts + (self._close(self.incident) if self.incident and not self.incident.has_alerted else [])

    def _limits(self, loss: Usual | None, thresholds: Thresholds) -> dict[str, Limits]:
        limits = {}
        if gradient := self.gradient.usual():
            limits["gradient"] = gradient_limits(gradient, self.gradient.peak, self.start, thresholds)
        if loss:
            limits["loss"] = loss_limits(loss, self.loss.peak, self.start or 0.0, thresholds)
        return limits

    def _judge(
        self, step: Step, values: dict[Signal, float], now: dict[str, Limits], hardness: float, thresholds: Thresholds
    ) -> list[Spike]:
        limits = now | self.incident.limits if self.incident else now
        raised = [signal for signal, value in values.items() if signal in limits and value > limits[signal].raised]
        if "gradient" in now:
            # The norm's higher limits rest on its median and its accepted peak, which a spike does not lift.
            limits = limits | {"gradient": now["gradient"]}
        if not (raised or self.incident):
            self._accept(values, limits)
            return []
        incident = self.incident = self.incident or Incident(step.number, limits)
        incident.age += 1
        incident.calm = 0 if raised else incident.calm + 1
        if not incident.calm and not incident.move:
            incident.move = self.blocks.moved(step)
        for signal, value in values.items():
            incident.highest[signal] = max(value, incident.highest.get(signal, value))
        if incident.calm and not incident.has_alerted:
            self.gradient.accept(incident.highest.get("gradient", 0.0))  # the run has shrugged it off
        verdicts = []
        if not (incident.has_alerted or self.trend.has_diverged):
            verdicts = self._weigh(incident, step, values, limits, hardness, thresholds)
        # A spike that did no harm has no aftermath to wait for, and must not hide the next.
        has_aftermath = incident.broke or (incident.has_alerted and not incident.left_loss_alone())
        if incident.calm >= (_CALM_STEPS_AFTER_ALERT if has_aftermath else _CALM_STEPS):
            verdicts += self._close(incident)
        elif incident.age % WINDOW == 0 and incident.has_alerted:
            incident.limits = now  # they have caught up, so only a further rise keeps it open
        elif incident.age % WINDOW == 0:
            verdicts += self._close(incident)
        return verdicts

    def _weigh(
        self,
        incident: Incident,
        step: Step,
        values: dict[Signal, float],
        limits: dict[str, Limits],
        hardness: float,
        thresholds: Thresholds,
    ) -> list[Spike]:
        """The incident's alert, if this step settles it."""
        high = []
        for signal, value in values.items():
            if signal not in limits:
                continue
            level, _, limit, extreme = limits[signal]
            spike = Spike(signal, step.number, value, level, limit, incident.since)
            spike = (
                self._blame(spike, step, thresholds) if value > min(limit, thresholds.grad_spike * extreme) else spike
            )
            allowance = hardness if signal == "gradient" else 1.0
            if signal == "gradient":
                at_once = lone_norm_limit(limits[signal], self.gradient.count, thresholds) * allowance
                if value > at_once:
                    return incident.alert(spike._replace(limit=at_once))
            if value > limit:
                high.append(spike)
            run = incident.runs.pop(signal, None)
            if value > limit * allowance:
                run = incident.runs[signal] = run._replace(steps=run.steps + 1) if run else spike
                if run.steps >= thresholds.spike_steps:
                    return incident.alert(run)
        if high:
            incident.remember(max(high, key=lambda spike: (spike.row is not None, excess(spike))))
        return []

    def _blame(self, spike: Spike, step: Step, thresholds: Thresholds) -> Spike:
        """Put a rise down to one row, to the whole batch, or in doubt to neither."""
        rise, sigmas = max(1.0, spike.value / spike.level) if spike.level > 0 else 1.0, thresholds.outlier_row
        row = self.rows.explaining(step, sigmas, rise, of_norm=spike.signal == "gradient")
        if row and not self.blocks.outputs_grew(step):
            return spike._replace(row=row)
        return spike._replace(rows_known=self.rows.are_alike(step, sigmas, rise))

    def _note_row(
        self, step: Step, values: dict[Signal, float], limits: dict[str, Limits], thresholds: Thresholds
    ) -> list[Spike]:
        """A row that stands out on a step within its limits. It is no part of an incident."""
        if self.trend.has_diverged or (self.incident and self.incident.has_alerted):
            return []
        if self.incident and any(note.step == step.number for note in self.incident.notes):
            return []
        if any(signal in limits and value > limits[signal].high for signal, value in values.items()):
            return []
        row = self.rows.unusual(step, thresholds.outlier_row)
        if row is None or self.blocks.outputs_grew(step):
            return []
        return [Spike("row", step.number, row.lead, 0.0, thresholds.outlier_row, step.number, row=row)]

    def _close(self, incident: Incident) -> list[Spike]:
        self.incident = None
        if incident.has_alerted and incident.left_loss_alone():
            # What has happened twice without harm is a habit of this run, and no news a third time.
            norm = incident.highest.get("gradient", 0.0)
            self.gradient.accept(min(norm, self.harmless_norm))
            self.harmless_norm = norm
        if incident.has_alerted or self.trend.has_diverged:
            return []
        self._accept(incident.highest, incident.limits)
        return [note if note.row else note._replace(move=incident.move) for note in incident.notes]

    def _accept(self, values: dict[Signal, float], limits: dict[str, Limits]) -> None:
        if "gradient" in values:
            self.gradient.accept(values["gradient"])
        if "loss" in values and "loss" in limits:
            self.loss.accept(values["loss"] - limits["loss"].level)

    def _follow_trend(self, step: Step, loss: float, usual: Usual | None, thresholds: Thresholds) -> list[Spike]:
        trend, incident = self.trend, self.incident
        if usual:
            trend.follow(loss, usual, self.start or 0.0, self.blocks, thresholds)
        else:
            trend.watch_start(step, loss)
        trend.add(step, loss, thresholds.divergence_steps)
        if incident and trend.first and trend.first.step == step.number:
            trend.first = trend.first._replace(
                since=incident.since if incident.has_alerted else min(incident.since, trend.first.since),
                move=incident.move,
                row=self._blame(trend.first, step, thresholds).row if trend.since == step.number else None,
            )
        return self._diverge() if trend.above >= thresholds.divergence_steps else []

    def _diverge(self) -> list[Spike]:
        verdict = self.trend.diverge(statistics.median(self.loss.recent[-min(self.trend.above, 9) :]))
        return [verdict] if verdict else []


def _values(step: Step) -> dict[Signal, float]:
    """The loss and the norm, where they say something. A step on which both are 0 had nothing to learn from."""
    loss, norm = step.history.get("loss", math.nan), step.history.get("grad_norm", math.nan)
    values: dict[Signal, float] = {"gradient": norm, "loss": loss}
    if (norm == 0 and abs(loss) < NEGLIGIBLE_NORM) or (loss == 0 and "grad_norm" not in step.history):
        return {}
    if norm < NEGLIGIBLE_NORM:
        del values["gradient"]
    return {signal: value for signal, value in values.items() if math.isfinite(value)}


def _is_broken(step: Step, loss_scaled: bool) -> bool:
    """Whether the step has a NaN or Inf, other than an overflow that the loss scaler skips, or in the loss alone."""
    if step.has_only_a_nan_loss():
        return False
    if step.nonfinite and not (loss_scaled and step.nonfinite.where == "backward"):
        return True
    names = ("loss",) if loss_scaled else ("loss", "grad_norm")
    return not all(math.isfinite(step.history.get(name, 0.0)) for name in names)


def _hardness(loss: float | None, usual: Usual | None) -> float:
    """How many times harder than usual the batch was. A gradient that is larger by as much is no surprise."""
    if loss is None or usual is None or usual.level <= 0 or loss <= usual.level + 4 * usual.noise:
        return 1.0
    return loss / usual.level
