"""One monitored run: its set-up, its steps and its end, and what a failure of ours costs at each."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from ..compat.process_groups import collectives_so_far, joining_group
from ..config import MetricsConfig
from ..guard import Guard, described, is_refusal
from ..hooks.events import LoggedEvent, LossEvent
from ..memory import without_collections
from ..notices import Notices
from ..record import Alert, Sink
from ..signals.exchange import Exchange, digest
from ..state import Phase, StepState
from .logged import as_number
from .outcome import ENDS_A_LOOP
from .parts import Parts
from .recorder import Recorder
from .settings import numbers_of
from .step_count import StepCount

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _while_live(method: Callable[Concatenate["Run", Arguments], Result]) -> Callable[..., Result | None]:
    """A method that does nothing unless the run is live, and whose failure costs only what it would have done."""

    @functools.wraps(method)
    def call(run: "Run", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        if run.is_live:
            with Guard(run.report):
                return method(run, *args, **kwargs)
        return None

    return call


class Run:
    """What a `Monitor` does once its arguments are checked. Its methods belong to the training thread.

    It is live from a set-up that succeeded until `close()`, except in a forked child. Otherwise it only counts steps.
    """

    def __init__(self, config: MetricsConfig) -> None:
        self.config, self.state, self.say = config, StepState(), Notices()
        self.count, self.exchange = StepCount(self.state, config.interval), Exchange()
        self.is_live = self.has_failed = False
        self.recorder: Recorder | None = None
        self.rescue: Any = None
        """For the monitor to set and to call. It is closed with the run."""
        self.parts = Parts(config, self.state, self.exchange, self.say, self.report)
        self._failure: str | None = None  # of the open step
        self._began = 0.0

    def set_up(self, *arguments: Any) -> None:
        """As `Parts.build`. Unless it succeeds, nothing is left on the model or in torch."""
        try:
            # A large model's tables would set off full collections, which take longer than building them does.
            with Guard(self._refuse_or_stay_off), without_collections():
                self.parts.build(*arguments)
                self.parts.training.on_update_outside, self.recorder = self._count_raised_step, self.parts.recorder
                self.is_live = True
                self._detach_if_stopped()
        except BaseException:
            self.is_live = False
            raise
        finally:
            if not self.is_live:
                self.parts.tear_down()

    def report(self, error: Exception) -> None:
        """The scope of a failure that costs some values. Any thread may call it."""
        if self.config.strict:
            raise error
        self.say(
            f"the monitor failed near step {self.state.done + self.state.is_open} ({described(error)}), so some values "
            "are missing. Training goes on; strict=True raises instead",
            f"failure {type(error)}",
        )

    def begin_step(self, last: bool) -> None:
        """Before the step's first forward pass."""
        self.parts.first_step_at = self.parts.first_step_at or time.monotonic()
        self.state.timed(self._begin_step, last)

    def end_step(self) -> None:
        """After the optimizer."""
        self.state.timed(self._end_step)
        self.parts.last_step_at = time.monotonic()
        if self.count.is_due:
            self._state_own_time()

    def _begin_step(self, last: bool) -> None:
        with Guard(self._stop):
            self._count_raised_step()
            self.count.begin(last=last, updated_since=self.is_live and self.parts.training.has_updated)
        try:
            self._failure, self._began = None, time.monotonic()
            self.state.begin(sampled=self.is_live and self.count.is_due)
            with Guard(self._lose_step):
                if self.is_live and self._prepare_step():
                    self.state.enter(Phase.PASSES)
        except BaseException:
            self._leave_step()
            raise

    def _end_step(self) -> None:
        try:
            with Guard(self._lose_step):
                if self.state.measuring and not self.exchange.failure:
                    self.parts.capture.end_step()
            with Guard(self._stop):
                self._count_step()
        finally:
            if self.state.is_open:
                self._leave_step()

    def abandon_step(self) -> None:
        """The user's code has raised."""
        if not isinstance(error := sys.exc_info()[1], ENDS_A_LOOP):
            self.note(error)
        self.count.raised = True
        if self.is_live and self.exchange.world > 1 and self.parts.training.has_updated:  # the others have completed it
            self.end_step()
            return
        try:
            self._flush_probes()  # if the run ends here, they may show why
        finally:
            self._leave_step()

    @_while_live
    def log(self, name: str, value: Tensor | float) -> None:
        """A number of the user's: inside a step, or an evaluation's loss after it."""
        number = as_number(value)
        assert number is not None
        if name != "loss":
            self.parts.names.claim(name)
            if not self.state.is_open:
                self._amend(self.state.done, {name: number})
                return
            self.parts.collector.context.table.log(name, number)
            self.parts.collector.observe(LoggedEvent("", name, number, self.state.done + 1))
        elif self.state.measuring:
            self.parts.collector.observe(LossEvent("", number, "log"))

    @_while_live
    def log_from_trainer(self, values: Mapping[str, Any]) -> None:
        """A trainer's numbers, for the open step or else for the one that ended."""
        step, worker = self.state.done + self.state.is_open, self.parts.ranks.worker
        if self.state.measuring and (loss := as_number(values.get("loss"))) is not None:
            self.parts.collector.observe(LossEvent("", loss, "trainer"))
        if self.exchange.failure:
            return
        if self.exchange.rank == 0 and (norm := as_number(values.get("grad_norm"))) is not None:
            worker.submit(functools.partial(self.parts.publisher.norms.add_theirs, step, norm))
        self._amend(step, self.parts.names.from_trainer(values))

    @_while_live
    def add_actions(self, actions: list[Alert]) -> None:
        """What Rescue has done."""
        self.parts.ranks.worker.submit(functools.partial(self.parts.recorder.add_actions, actions))

    @_while_live
    def note_rescue(self, step: int, numbers: dict[str, Tensor | float], *, has_acted: bool) -> None:
        """Rescue's numbers for the history, and whether it kept that step from being applied."""
        if has_acted:
            self.parts.ranks.worker.submit(functools.partial(setattr, self.parts.recorder, "rescued_at", step))
        self._amend(step, numbers)

    def _amend(self, step: int, numbers: dict[str, Tensor | float]) -> None:
        for name, number in numbers.items():
            self.parts.collector.observe(LoggedEvent("", name, number, step))
        if numbers and not self.parts.collector.context.table.amend(step, numbers):
            self.parts.ranks.worker.submit(functools.partial(self.parts.recorder.amend, step, numbers))

    @_while_live
    def log_checkpoint(self, step: int, path: str | None) -> None:
        """A checkpoint of the training has been saved. Any thread may say so."""
        with Guard(self.report):
            self.parts.description.give_once()
        self.parts.recorder.sinks.write_checkpoint(step, path)

    @_while_live
    def describe_trainer(self, fields: Mapping[str, Any]) -> None:
        """Its settings, of which the run file gets the numbers."""
        self.parts.description.trainer = numbers_of(fields)

    @_while_live
    def expect_steps(self) -> None:
        """A trainer has loaded what it resumes from. A stall or a crash before its first step is the run's too."""
        self.parts.description.give(for_now=True)
        self.parts.outcome.expect_steps()

    @_while_live
    def note(self, error: BaseException | None) -> None:
        """An exception that ends the run, unless training goes on."""
        self.parts.outcome.note(error)

    @_while_live
    def leave_unchecked(self, name: str, reason: str) -> None:
        """Have the verdict say that something was not watched."""
        self.parts.unchecked[name] = reason
        self.parts.state_unchecked()

    @_while_live
    def add_sink(self, sink: Sink) -> None:
        """A tracker that the script has opened since the monitor was built."""
        self.parts.recorder.sinks.add(sink)

    @_while_live
    def restart_clock(self) -> None:
        """Leave the time since the last step out of the next one's."""
        if not self.state.is_open:
            self.parts.collector.context.clock.restart()
            self.parts.capture.clock_was_restarted = True

    @_while_live
    def read_gradients(self) -> None:
        """The user says that they are final."""
        self.parts.collector.gradients_final()

    @_while_live
    def finish_pending(self, *, flush: bool = False) -> None:
        """Wait for the records, and with `flush` for a while for the sinks."""
        self._count_raised_step()
        if not self.parts.ranks.wait() and not self.exchange.failure:
            self.say("other ranks have yet to end this rank's last sampled step, so its record is still to come")
        if flush:
            self.parts.recorder.sinks.flush(timeout=5)
        self._surface_problems()

    @_while_live
    def take_alerts(self) -> list[Alert]:
        """Wait for the record of the step that has ended, and give the alerts that all ranks can act on now."""
        up_to = self.parts.ranks.agree_to_act(self.state.done, self.parts.publisher)
        self._surface_problems()
        return self.parts.publisher.take_alerts(up_to)

    @_while_live
    def judge_between_samples(self) -> list[Alert]:
        """In place of a sample that `max_overhead` has left out. If there are alerts, the next step is sampled."""
        with self.on_all_ranks():
            alerts = self.parts.recorder.alerts.held_alerts if self.parts.reduce_table() else []
        self.count.sample_next |= bool(alerts)
        return alerts

    @contextlib.contextmanager
    def on_all_ranks(self) -> Iterator[None]:
        """For calls that all ranks are known to make. They wait for a slow rank, as the job itself will."""
        ranks = getattr(self.parts, "ranks", None) or SimpleNamespace(all_come=False)
        before = ranks.all_come
        try:
            ranks.all_come = True
            yield
        finally:
            ranks.all_come = before

    def coverage(self) -> dict[str, str | None]:
        """As `Monitor.coverage`."""
        self.finish_pending()
        return self._coverage() or self.parts.last_coverage

    def state_dict(self) -> dict[str, Any]:
        """The state of the metrics, the rules and the sinks."""
        state = self.parts.last_state | self.parts.last_rescue
        with Guard(self.report):
            if self.is_live:
                self._catch_up()
            with self.parts.publisher.lock if self.is_live else contextlib.nullcontext():
                state |= self.parts.collector.state_dict() if hasattr(self.parts, "collector") else {}
                if self.recorder is not None:
                    state["alerts"] = self.recorder.alerts.state_dict()
                    state["sinks"] = self.recorder.sinks.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state whose step and format have been checked."""
        self.finish_pending()
        self.exchange.resumes += state["step"] < self.state.done
        self.count.restart(state["step"], digest(state.get("alerts")))
        if not self.is_live:
            self.parts.last_state = {key: value for key, value in state.items() if key not in ("format", "step")}
            return
        with self.parts.publisher.lock:
            self.parts.training.forget_update()
            self.parts.publisher.forget(state["step"])
            self.parts.collector.load_state_dict(state)
            if "alerts" in state:
                self.parts.recorder.alerts.load_state_dict(state["alerts"])
            else:
                self.parts.recorder.alerts.reset()
        with Guard(self.report):
            self.parts.description.give()
            self.parts.recorder.sinks.write_coverage(self._coverage() or {})
        self.parts.recorder.sinks.resume(state["step"], state.get("sinks"))

    def close(self, error: bool) -> list[Alert]:
        """Detach, write what is pending, and let go of the model. Gives the alerts that are left for `on_alert`."""
        try:
            self.has_failed = error = self._begin_to_end(error) or error
            with Guard(self.report):
                self._close_rescue()
            if self.state.is_open:
                self.abandon_step()
            try:
                return self._finish(error or self.count.raised) or []
            finally:
                self._write_end()
        finally:
            self.is_live = False
            self.state.enter(Phase.CLOSED)
            self.parts.tear_down()

    def leave_to_parent(self) -> None:
        """In a forked child, which has none of our threads. Its hooks stay, and do nothing."""
        self.is_live = self.state.sampled = False
        with Guard():
            self._close_rescue()
        self.parts.leave_to_parent()
        self.state.enter(min(self.state.phase, Phase.UNMEASURED))

    def _refuse_or_stay_off(self, error: Exception) -> None:
        if self.config.strict or is_refusal(error):
            raise error
        self.say(f"the monitor could not be set up ({described(error)}). Training goes on without it")

    def _prepare_step(self) -> bool:
        if not self.exchange.failure and self.parts.capture.has_model_changed():
            with Guard(lambda error: self.exchange.fail(f"the model has changed, and is lost ({described(error)})")):
                self._follow_model()
        if is_measured := not self._detach_if_stopped():
            self.parts.capture.before_each_cuda_capture(self.finish_pending)
            self.parts.capture.begin_step()
        with Guard(self.report):
            self.parts.description.give_once()
            self.parts.outcome.begin_step()
        return is_measured

    def _follow_model(self) -> None:
        def empty_table() -> None:
            if not self.parts.reduce_table():
                self.exchange.fail("the model's blocks have changed on this rank, and not on all")

        if self.parts.collector.context.topology.pipeline.size > 1:
            self.exchange.fail(
                "a pipeline stage's modules have changed, which the other stages cannot be told. Close the monitor "
                "before the change, and build another after it"
            )
        elif self.parts.ranks.wait():
            self.parts.capture.follow_model(empty_table)
        else:
            self.parts.ranks.give_up()

    def _lose_step(self, error: Exception) -> None:
        """The scope of a failure in a step's own machinery. The step goes on without us."""
        self._failure = f"the monitor failed in this step ({described(error)})"
        self.state.enter(min(self.state.phase, Phase.UNMEASURED))
        self.parts.capture.release()
        self.report(error)

    def _stop(self, error: Exception) -> None:
        """The scope of a failure to count a step. That would put the ranks out of step, so it ends the measuring."""
        self.report(error)
        self.exchange.fail(f"the monitor failed on rank {self.exchange.rank} ({described(error)})")

    def _close_rescue(self) -> None:
        rescue, self.rescue = self.rescue, None
        if rescue is not None:
            state = rescue.close()
            self.parts.last_rescue = {"rescue": state} if state else {}

    def _leave_step(self) -> None:
        self.count.raised = True
        self.state.leave()
        self._release()

    @_while_live
    def _begin_to_end(self, error: bool) -> bool:
        return self.parts.outcome.begin_to_end(error=error)

    @_while_live
    def _write_end(self) -> None:
        self.parts.write_end()

    @_while_live
    def _state_own_time(self) -> None:
        self.parts.state_own_time()

    @_while_live
    def _release(self) -> None:
        self.parts.capture.release()

    @_while_live
    def _flush_probes(self) -> None:
        self.parts.capture.tracer.flush_probes()

    @_while_live
    def _detach_if_stopped(self) -> bool:
        if failure := self.exchange.failure:
            self.parts.capture.detach()
            if self.config.strict:
                raise RuntimeError(f"internal-metrics: {failure}.")
            self.parts.say_if_stopped()
        return bool(failure)

    def _surface_problems(self) -> None:
        self.parts.surface_problems()
        if not self.state.is_open:
            self._detach_if_stopped()

    def _count_raised_step(self) -> None:
        """If this rank's optimizer ran although its step raised, the other ranks have completed that step."""
        if self.count.raised and self.is_live and self.exchange.world > 1 and self.parts.training.has_updated:
            self._failure = "the step raised on this rank"
            self.state.begin(sampled=self.count.is_due)
            self.end_step()

    def _count_step(self) -> None:
        """Every rank that counts a sampled step takes part in its exchange, or else hangs up."""
        updated, reduced = self.is_live and self.parts.training.has_updated, None
        ran_the_model = not self.is_live or bool(self._failure) or self.parts.capture.saw_forward
        label = self.count.label(updated=updated, ran_the_model=ran_the_model)
        if self.is_live and self.state.sampled and (group := joining_group(self.parts.training.ddp)) is not None:
            label = label._replace(joined=collectives_so_far(group))
        if self.is_live and not label.late:
            self.parts.collector.crashes.note_batch(None)
        is_measured, sampled = self.is_live and not self.exchange.failure, self.state.sampled
        with Guard(self.report):
            if is_measured and self._failure:
                self.parts.collector.skip_step(self._failure, trained=not label.late)
            reduced = self.parts.collector.reduce() if is_measured and sampled else None
        self.count.count(label)
        if is_measured:
            self.parts.training.forget_update()
            self.parts.ranks.step_seconds = time.monotonic() - self._began
        if is_measured and sampled:
            handover = self.parts.capture.hand_over(label, reduced, is_whole=not self._failure)
            self.count.earliest_sample = (
                label.step + (self.parts.intervals_to_next_sample() - 1) * self.config.interval + 1
            )
            self.parts.ranks.submit_sample(functools.partial(self.parts.publisher.publish, handover))
            self._surface_problems()

    @_while_live
    def _catch_up(self) -> None:
        """For a checkpoint, so that a resume loses no history."""
        self._count_raised_step()
        if not self.parts.reduce_table() and self.exchange.world > 1 and not self.exchange.failure:
            self.say(
                f"the other ranks did not call state_dict() within seconds after step {self.state.done}, so this "
                "state lacks the token total and the steps since the last sample. Call it on all ranks together",
                "state of one rank",
            )
        self.parts.collector.context.clock.skip_wait()
        self._surface_problems()

    @_while_live
    def _coverage(self) -> dict[str, str | None]:
        return self.parts.coverage()

    @_while_live
    def _finish(self, error: bool) -> list[Alert]:
        self._count_raised_step()
        return self.parts.finish(error=error, has_raised_step=self.count.raised)
