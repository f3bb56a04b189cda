"""Megatron-Core, which leaves the loop to its user, and Megatron-LM's `pretrain`, which is one such loop."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..alerts import RuleFunction
from ..compat.optimizers import listen
from ..compat.patches import Patch
from ..compat.patching import never_compiled
from ..hooks.discovery.wrappers import class_names
from ..metrics.custom import Metric
from ..monitor import ConfigSource
from ..record import Sink
from ..sinks import TensorBoardSink, WandbSink
from .base import guarded
from .first_forward import before_training_forward
from .pretraining import Attachment, on_this_rank, rank


def attach(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Any,
    config: ConfigSource = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    step: int | None = None,
    sinks: Iterable[Sink] = (),
    metrics: Iterable[Metric] = (),
    rules: Iterable[RuleFunction] = (),
    **fields: Any,
) -> "MegatronAttachment":
    """Watch a Megatron-Core run. Call it on every rank, before a checkpoint is loaded.

    A step lasts from its first training forward to the end of `optimizer.step()`. Checkpoints are those of
    `dist_checkpointing.save` and `load`. Under Megatron-LM, its iteration, TensorBoard and W&B are joined too.

    Args:
        model: The model with its wrappers, or the list of this rank's chunks.
        optimizer: What `get_megatron_optimizer` returned, or a torch optimizer.
        config: A `MetricsConfig`, a mapping of its fields, or the path of a YAML, TOML or JSON file.
        folder: The run file goes to `<folder>/internal_metrics`. By default Megatron-LM's `--save`, or else ".".
        step: The steps done so far, if the checkpoint has been loaded already.
        sinks: Further destinations, such as `TensorBoardSink(writer)`.
        metrics: Instances of your own `Metric` classes.
        rules: Your own alert rules.
        **fields: Fields of `MetricsConfig`, such as `interval=50`. They override `config`.

    Returns:
        An object with the `monitor`. It detaches on `close()`, or as the process ends.

    Example:
        >>> optimizer = get_megatron_optimizer(optimizer_config, chunks)
        >>> attach(chunks, optimizer, folder="runs/a", interval=50)
    """
    if not callable(getattr(optimizer, "step", None)):
        raise TypeError(f"attach takes the model and then its optimizer, not {type(optimizer).__name__}.")
    if step is not None and (not isinstance(step, int) or step < 0):
        raise ValueError(f"step is the number of steps done so far, not {step!r}.")
    if "_internal_metrics" in vars(optimizer):
        raise ValueError("internal-metrics is already attached to this optimizer. Call attach() once.")
    parts = list(model) if isinstance(model, Sequence) else [model]
    return MegatronAttachment(
        parts, optimizer, folder, step, config, sinks=sinks, metrics=metrics, rules=rules, **fields
    )


class MegatronAttachment(Attachment):
    """What `attach` returns."""

    def __init__(
        self,
        parts: list[nn.Module],
        optimizer: Any,
        folder: Any,
        step: int | None,
        config: ConfigSource,
        **settings: Any,
    ) -> None:
        super().__init__(config, **settings)
        self._optimizer, self._given_step, self._steps_done = optimizer, step, 0
        self._loaded: dict[str, Any] | None = None
        self._resumes = True  # whether the next step must first find out its number
        arguments, tensorboard, wandb = _training_globals()
        self._arguments = arguments
        loggers = [*([TensorBoardSink(tensorboard)] if tensorboard else []), *([WandbSink(wandb.run)] if wandb else [])]
        folder = Path(folder or getattr(arguments, "save", None) or ".")
        writes = rank() == 0 or bool(loggers)
        self._start(parts, folder, writes, map(on_this_rank, loggers), 0, None, optimizer=optimizer)
        self._mark(optimizer)
        patches = self._patches
        if "MegatronOptimizer" in class_names(optimizer):
            patches.replace(Patch.MEGATRON_STEP, self._step, optimizer)
        else:  # a scheduler of torch's would mind a wrapped `step`
            listen(
                patches,
                never_compiled(lambda *_: self._begin_step()),
                never_compiled(lambda *_: self._end_step()),
                optimizer,
            )
        before_training_forward(patches, parts, self._begin_step, breaks_graphs=True)
        patches.intercept(Patch.MEGATRON_CHECKPOINT, self._save, name="save")
        patches.intercept(Patch.MEGATRON_CHECKPOINT, self._load, name="load")
        patches.intercept(Patch.MEGATRON_LOSS, self._calculate_loss)

    @guarded
    def _begin_step(self) -> None:
        if self._in_step or self.monitor is None:
            return
        if self._resumes:
            self._resume()
        self._steps_done += 1
        self.monitor.begin_step(last=self._steps_done == getattr(self._arguments, "train_iters", None))

    def _resume(self) -> None:
        """By the user's count, or Megatron-LM's, which fine-tuning resets, or else the checkpoint's."""
        assert self.monitor is not None
        loaded, stated = self._loaded or {}, (self._given_step, getattr(self._arguments, "iteration", None))
        self._steps_done = next((step for step in (*stated, loaded.get("step")) if isinstance(step, int)), 0)
        self._resumes, self._given_step, self._loaded = False, None, None
        if self._steps_done:
            self.monitor.load_state_dict(
                loaded if loaded.get("step") == self._steps_done else {"step": self._steps_done}
            )

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._begin_step()  # under a CUDA graph, no forward hook has run
        result = step(*args, **kwargs)
        self._end_step()
        return result

    def _calculate_loss(
        self, calculate: Callable[..., Any], model: Any, output: Any, loss_func: Any, *a: Any, **k: Any
    ) -> Any:
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = loss_func(*args, **kwargs)
            self._log_loss(result)
            return result

        return calculate(model, output, noted if loss_func and self._in_step else loss_func, *a, **k)

    @guarded
    def _log_loss(self, result: Any) -> None:
        """A loss function gives (mean, report) or (sum, tokens, report)."""
        if self.monitor is not None and torch.is_grad_enabled() and isinstance(result, tuple):
            loss: Tensor = result[0].detach()
            self.monitor.log_from_trainer({"loss": loss / result[1].clamp(min=1) if len(result) == 3 else loss.clone()})

    def _save(self, save: Callable[..., Any], sharded_state_dict: Any, checkpoint_dir: Any, *a: Any, **k: Any) -> Any:
        result = save(sharded_state_dict, checkpoint_dir, *a, **k)
        if not self._resumes and k.get("process_group") is None:
            self._save_state(checkpoint_dir)
        return result

    def _load(self, load: Callable[..., Any], sharded_state_dict: Any, checkpoint_dir: Any, *a: Any, **k: Any) -> Any:
        result = load(sharded_state_dict, checkpoint_dir, *a, **k)
        self._note_checkpoint(checkpoint_dir, result[0] if isinstance(result, tuple) else result)
        return result

    @guarded
    def _note_checkpoint(self, checkpoint: Any, content: Mapping[str, Any]) -> None:
        """Megatron-LM says itself where a run stands, so what it loads later, a teacher say, is no resume."""
        if self._resumes or self._arguments is None:
            counts = (content.get(key) for key in ("iteration", "step"))
            step = next((count for count in counts if isinstance(count, int)), None)
            self._loaded = self._load_state(checkpoint) or (None if step is None else {"step": step})
            self._resumes |= self._loaded is not None


def _training_globals() -> tuple[Any, Any, Any]:
    """Megatron-LM's arguments, its `SummaryWriter` and its `wandb` module. Each may be None."""
    state = sys.modules.get("megatron.training.global_vars")
    if state is None:
        return None, None, None
    return state._GLOBAL_ARGS, state.get_tensorboard_writer(), state.get_wandb_writer()
