"""What the trainers' callbacks have in common."""

import contextlib
import functools
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from torch import nn

from ..alerts import RuleFunction, check_rules
from ..config import resolve_config
from ..hooks.faults import reraise_if_users
from ..metrics.custom import Metric, check_metrics
from ..monitor import ConfigSource, Monitor
from ..record import Alert, Sink
from ..runfile.load import RUN_FOLDER
from ..sinks import JsonlSink
from ..sinks.base import BuiltinSink
from ..sinks.group import check_sinks
from ..sinks.scalars import ScalarSink
from ..sinks.trackers import sinks_for

_NOT_COPIED = ("loss", "learning_rate")
"""The history has each step's own as "loss" and "lr". A trainer's logged loss may be a mean over several steps."""

Method = TypeVar("Method", bound=Callable[..., Any])


def guarded(method: Method) -> Method:
    """Keep a callback's method from raising into the trainer: it warns once and returns None, unless `strict`.

    What the user's `on_alert` function or signal handler raises is theirs, and passes.
    """

    @functools.wraps(method)
    def run(self: "CallbackBase", /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            reraise_if_users(error)
            frames = traceback.walk_tb(error.__traceback__)
            if self.config.strict or any(frame.f_code is _call_on_alert.__code__ for frame, _ in frames):
                raise
            self._warn_once(
                f"the callback failed in {method.__name__} ({type(error).__name__}: {error}). Training goes on, and "
                "some values may be missing; strict=True raises instead",
                topic="failure",
            )
            return None

    return cast(Method, run)


def _call_on_alert(action: Callable[[Alert], object], alert: Alert) -> None:
    """Its frame in a traceback marks the exception as the user's."""
    action(alert)


class CallbackBase:
    """Checks the settings when it is built, and builds a monitor for each training run."""

    # A callback that version 0.1.0 pickled has none of these.
    _metrics: Sequence[Metric] = ()
    _rules: Sequence[RuleFunction] = ()
    _waiting: Sequence[ScalarSink] = ()
    """The sinks whose loggers only the training thread may call."""
    _run_file: JsonlSink | None = None
    _warned: frozenset[str] = frozenset()

    def __init__(
        self,
        config: ConfigSource = None,
        *,
        sinks: Iterable[Sink] = (),
        metrics: Iterable[Metric] = (),
        rules: Iterable[RuleFunction] = (),
        mesh: Any = None,
        **fields: Any,
    ) -> None:
        self.config = resolve_config(config, fields)
        self.monitor: Monitor | None = None
        """The monitor of the current or the last training run, for `latest()` and `coverage()`."""
        self._sinks, self._mesh = check_sinks(sinks), mesh
        self._metrics, self._rules = check_metrics(metrics), check_rules(rules)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "monitor": None, "_waiting": (), "_run_file": None}

    def _start(
        self,
        model: nn.Module | Sequence[nn.Module],
        folder: str | Path,
        is_main_rank: bool,
        loggers: Iterable[Any],
        step: int,
        state: Mapping[str, Any] | None,
        mesh: Any = None,
        **training: Any,
    ) -> Monitor:
        """Attach a new monitor. `loggers` are the trainer's own, or sinks around them."""
        self._stop()
        sinks: list[Sink] = []
        if is_main_rank:
            sinks += [JsonlSink(Path(folder) / RUN_FOLDER), *sinks_for(loggers), *self._sinks]
        else:
            with contextlib.suppress(ValueError):  # on another machine the folder may be read-only
                sinks.append(JsonlSink(Path(folder) / RUN_FOLDER))
        for sink in sinks:
            if isinstance(sink, BuiltinSink):
                sink.use_output_folder(Path(folder))
        self._run_file = cast(JsonlSink, sinks[0]) if sinks else None
        self._waiting = [sink for sink in sinks if isinstance(sink, ScalarSink) and sink.on_training_thread]
        self._warned = frozenset()
        mesh = mesh if self._mesh is None else self._mesh
        if callable(self.config.on_alert):
            training["on_alert"] = functools.partial(_call_on_alert, self.config.on_alert)
        self.monitor = Monitor(
            model, self.config, sinks=sinks, metrics=self._metrics, rules=self._rules, mesh=mesh, **training
        )
        try:
            if step and state and state.get("step") == step:
                self.monitor.load_state_dict(state)
            elif step:  # of an earlier step's state, only the run file's name still holds
                run_file = (state or {}).get("sinks", {}).get("JsonlSink")
                self.monitor.load_state_dict({"step": step, "sinks": {"JsonlSink": run_file}})
        except BaseException:
            self._stop()
            raise
        return self.monitor

    def _state_of_one_rank(self, step: int) -> dict[str, Any]:
        """Enough to resume into the same run file."""
        return {"step": step, "sinks": {"JsonlSink": self._run_file and self._run_file.state_dict()}}

    def _deliver(self) -> None:
        """Hand the trainer's loggers the values that are ready. Call it after each step."""
        for sink in self._waiting:
            sink.deliver(strict=self.config.strict)

    def _warn_once(self, message: str, topic: str) -> None:
        if topic not in self._warned:
            self._warned |= {topic}
            warnings.warn(f"internal-metrics: {message}.", stacklevel=3)

    def _copy_logs(self, logs: Mapping[str, Any]) -> None:
        """Add the trainer's further numbers to the history."""
        if self.monitor is not None:
            self.monitor.log_from_trainer({name: value for name, value in logs.items() if name not in _NOT_COPIED})

    @guarded
    def _log_checkpoint(self, path: Any, step: int | None = None) -> None:
        if self.monitor is not None:
            self.monitor.log_checkpoint(path, step=step)

    def _restart_clock(self) -> None:
        if self.monitor is not None:
            self.monitor.restart_clock()

    def _stop(self, *, error: bool = False) -> None:
        if self.monitor is not None:
            try:
                self.monitor.close(error=error)
            finally:
                self._deliver()
