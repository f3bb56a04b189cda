"""torchtitan's `Trainer`, which has no callbacks."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..alerts import RuleFunction
from ..compat.patches import Patch
from ..hooks.channel import local
from ..hooks.discovery.wrappers import class_names
from ..metrics.custom import Metric
from ..monitor import ConfigSource
from ..record import Sink
from ..sinks import TensorBoardSink, WandbSink
from ..sinks.base import BuiltinSink
from ..sinks.scalars import ScalarSink
from .base import guarded
from .pretraining import Attachment, on_this_rank, rank

_NEEDED = ("model_parts", "optimizers", "parallel_dims", "metrics_processor", "checkpointer", "forward_backward_step")
_SAVE_DECISION = "_should_save"
"""The method of its checkpoint manager that says, from `(step, last_step)`, whether to save."""


def attach(
    trainer: Any,
    config: ConfigSource = None,
    *,
    sinks: Iterable[Sink] = (),
    metrics: Iterable[Metric] = (),
    rules: Iterable[RuleFunction] = (),
    **fields: Any,
) -> "TorchtitanAttachment":
    """Watch a torchtitan run, on its steps, in its loggers and through its checkpoints. Call it on every rank.

    The run file goes to `<dump_folder>/internal_metrics`. Under CUDA graphs only weights and gradients can be read:
    pass `--training.disable_cuda_graphs` for the rest.

    Args:
        trainer: The `Trainer`, before its `train()`.
        config: A `MetricsConfig`, a mapping of its fields, or the path of a YAML, TOML or JSON file.
        sinks: Further destinations, beside the run file and the trainer's loggers.
        metrics: Instances of your own `Metric` classes.
        rules: Your own alert rules.
        **fields: Fields of `MetricsConfig`, such as `interval=50`. They override `config`.

    Returns:
        An object whose `monitor` is there from the first step on. It detaches as `train()` ends, or on `close()`.

    Example:
        >>> trainer = config.build()
        >>> attach(trainer, interval=50)
        >>> trainer.train()
    """
    if missing := [name for name in _NEEDED if not hasattr(trainer, name)]:
        raise TypeError(f"attach takes a built torchtitan Trainer, and {type(trainer).__name__} has no {missing[0]}.")
    if "_internal_metrics" in vars(trainer):
        raise ValueError("internal-metrics is already attached to this trainer. Call attach() once.")
    return TorchtitanAttachment(trainer, config, sinks=sinks, metrics=metrics, rules=rules, **fields)


class TorchtitanAttachment(Attachment):
    """What `attach` returns. The monitor is built at the first step, when any checkpoint has been loaded."""

    def __init__(self, trainer: Any, config: ConfigSource, **settings: Any) -> None:
        super().__init__(config, **settings)
        self._trainer = trainer
        self._loss: Tensor | None = None
        self._mark(trainer)
        self._wrap(trainer, "train", self._run_and_close)
        self._wrap(trainer, "close", self._close_first)
        self._wrap(trainer, "train_step", self._train_step)
        self._wrap(trainer, "forward_backward_step", self._forward_backward)
        self._wrap(trainer, "should_continue_training", self._should_continue)
        self._wrap(trainer.metrics_processor.logger, "log", self._log)
        self._wrap(trainer.checkpointer, "save", self._save)
        if hasattr(trainer.checkpointer, _SAVE_DECISION):
            self._wrap(trainer.checkpointer, _SAVE_DECISION, self._should_save)
        if hasattr(trainer, "validator"):
            self._wrap(trainer.validator, "validate", self._validate)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._patches.replace(Patch.TORCHTITAN, around, owner, name)

    def _run_and_close(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = train(*args, **kwargs)
        except BaseException:
            self.close(error=True)
            raise
        self.close()
        return result

    def _close_first(self, close: Callable[[], Any]) -> Any:
        self.close()  # while its loggers are open
        return close()

    def _train_step(self, train_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.monitor is None:
            self._start_run()
        try:
            result = train_step(*args, **kwargs)
        except BaseException:
            if self._in_step:  # otherwise its data has run out, which ends a run in good order
                self.close(error=True)
            raise
        self._log_loss()
        self._end_step()
        return result

    def _start_run(self) -> None:
        trainer, done = self._trainer, max(0, self._trainer.step - 1)
        meshes = {name: trainer.parallel_dims.get_optional_mesh(name) for name in ("tp", "cp", "pp", "ep")}
        checkpoint = _checkpoint_folder(trainer.checkpointer, done) if done else None
        loggers = [on_this_rank(_sink_for(logger)) for logger in _loggers_in(trainer.metrics_processor.logger)]
        self._start(
            trainer.model_parts,
            Path(trainer.config.dump_folder),
            rank() == 0 or bool(loggers),
            loggers,
            done,
            None if checkpoint is None else self._load_state(checkpoint),
            {name: mesh.get_group() for name, mesh in meshes.items() if mesh is not None},
            optimizer=trainer.optimizers,
        )

    def _forward_backward(self, forward_backward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if not self._in_step:
            self._begin_step()
        loss = forward_backward(*args, **kwargs)
        self._add_loss(loss)
        return loss

    @guarded
    def _begin_step(self) -> None:
        if self.monitor is not None:
            self.monitor.begin_step(last=self._trainer.step == self._trainer.config.training.steps)
            self._loss = None

    @guarded
    def _add_loss(self, loss: Tensor) -> None:
        """Each rank's loss is its share of a sum over the ranks that have different tokens."""
        dims = self._trainer.parallel_dims
        if not dims.pp_enabled or self._trainer.pp_has_last_stage:
            share = local(loss.detach()) * (dims.dp_replicate * dims.dp_shard * dims.cp)
            self._loss = share if self._loss is None else self._loss + share

    @guarded
    def _log_loss(self) -> None:
        if self._in_step and self.monitor is not None and self._loss is not None:
            self.monitor.log_from_trainer({"loss": self._loss})

    def _log(self, log: Callable[..., Any], metrics: dict[str, Any], step: int) -> Any:
        self._copy(metrics)
        return log(metrics, step)

    @guarded
    def _copy(self, metrics: dict[str, Any]) -> None:
        if self._in_step:  # what is logged between steps is validation, or our own
            self._copy_logs(metrics)

    def _should_continue(self, should_continue: Callable[[], bool]) -> bool:
        return should_continue() and not (self.monitor is not None and self.monitor.should_stop)

    def _should_save(self, should_save: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        monitor, checkpointer = self.monitor, self._trainer.checkpointer
        if monitor is None or not checkpointer.enable or checkpointer.load_only:
            return should_save(*args, **kwargs)
        if monitor.stopped_on_nonfinite:
            return False
        return should_save(*args, **kwargs) or monitor.should_save or monitor.should_stop

    def _save(self, save: Callable[..., bool], curr_step: int, *args: Any, **kwargs: Any) -> bool:
        saved = save(curr_step, *args, **kwargs)
        if saved and (checkpoint := _checkpoint_folder(self._trainer.checkpointer, curr_step)):
            self._save_state(checkpoint)
        return saved

    def _validate(self, validate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = validate(*args, **kwargs)
        self._restart_clock()
        return result


def _sink_for(logger: Any) -> BuiltinSink:
    if "TensorBoardLogger" in class_names(logger):
        return TensorBoardSink(logger.writer)
    if "WandBLogger" in class_names(logger):
        return WandbSink(logger.wandb.run)
    return ScalarSink(logger.log, type(logger).__name__, on_training_thread=True)


def _checkpoint_folder(checkpointer: Any, step: int) -> str | None:
    """Where a step's checkpoint is, if checkpoints are on."""
    return checkpointer._create_checkpoint_id(step) if checkpointer.enable else None


def _loggers_in(logger: Any) -> list[Any]:
    """The loggers behind its container. A rank that logs nothing has a bare `BaseLogger`."""
    if hasattr(logger, "_loggers"):
        return list(logger._loggers)
    return [] if type(logger).__name__ == "BaseLogger" else [logger]
