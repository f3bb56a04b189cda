"""Set up one process, just after it has imported torch.

That import may be part of another, also of ours. So the modules that do the work are imported only when needed.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ...compat.patches import Patch
from .loop import LoopFinder
from .process import PROCESS
from .trackers import TRACKERS

_FINDER = LoopFinder()


def prepare(name: str) -> None:
    """Wrap the place where training begins in a module that has just been imported."""
    with PROCESS.contained(f"preparing {name}"):
        PREPARATIONS[name](sys.modules[name])


def _before(owner: Any, name: str, callback: Callable[..., object]) -> None:
    PROCESS.call_before(Patch.TRAINER_BEGINS, callback, owner, name)


def _attach_to_transformers(handler: Any, *_: Any, **__: Any) -> None:
    PROCESS.trainer_begins()
    with PROCESS.contained("attaching to the Trainer"):
        from .transformers import attach

        attach(handler)


def _wrap_lightning(package: str, module: Any) -> None:
    def before_fit(trainer: Any, *_: Any, **__: Any) -> None:
        PROCESS.trainer_begins()
        with PROCESS.contained("attaching to Lightning"):
            from .lightning import attach

            attach(trainer, package)

    _before(module.Trainer, "fit", before_fit)


def _wrap_torchtitan(module: Any) -> None:
    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        PROCESS.trainer_begins()
        attachment, failed = None, True
        with PROCESS.contained("attaching to torchtitan"):
            from .pretraining import attach_torchtitan

            attachment = attach_torchtitan(trainer)
        try:
            result, failed = original(trainer, *args, **kwargs), False
            return result
        finally:
            if attachment is not None:
                with PROCESS.contained("detaching"):
                    attachment.close(error=failed)

    PROCESS.patches.replace(Patch.TRAINER_BEGINS, train, module.Trainer, "train")


def _attach_to_olmo_core(trainer: Any) -> None:
    PROCESS.trainer_begins()
    with PROCESS.contained("attaching to OLMo-core"):
        from .olmo_core import attach

        attach(trainer)


def _wrap_megatron(module: Any) -> None:
    def build(original: Callable[..., Any], config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        PROCESS.trainer_begins()
        optimizer = original(config, model_chunks, *args, **kwargs)
        with PROCESS.contained("attaching to Megatron-Core"):
            from .pretraining import attach_megatron

            attach_megatron(model_chunks, optimizer)
        return optimizer

    PROCESS.patches.replace(Patch.TRAINER_BEGINS, build, module, "get_megatron_optimizer")


def _wrap_tensorboard(module: Any) -> None:
    PROCESS.call_after(Patch.TENSORBOARD, TRACKERS.add_writer, module.SummaryWriter)


PREPARATIONS: dict[str, Callable[[Any], None]] = {
    "torch": lambda _: _FINDER.wrap_torch(),
    "internal_metrics.monitor": lambda module: _before(
        module.Monitor, "__init__", lambda *_, **__: PROCESS.monitor_is_being_built()
    ),
    "deepspeed.runtime.engine": lambda module: PROCESS.call_after(
        Patch.TRAINER_BEGINS, lambda engine, *_, **__: _FINDER.add_engine(engine), module.DeepSpeedEngine, "__init__"
    ),
    "transformers.trainer_callback": lambda module: _before(
        module.CallbackHandler, "on_train_begin", _attach_to_transformers
    ),
    "lightning.pytorch.trainer.trainer": functools.partial(_wrap_lightning, "lightning.pytorch"),
    "pytorch_lightning.trainer.trainer": functools.partial(_wrap_lightning, "pytorch_lightning"),
    "lightning.fabric.fabric": lambda module: _FINDER.wrap_checkpoints(module.Fabric, "save", "load"),
    "accelerate.accelerator": lambda module: _FINDER.wrap_checkpoints(module.Accelerator, "save_state", "load_state"),
    "torchtitan.trainer": _wrap_torchtitan,
    "olmo_core.train.trainer": lambda module: _before(module.Trainer, "__post_init__", _attach_to_olmo_core),
    "megatron.core.optimizer": _wrap_megatron,
    "torch.utils.tensorboard.writer": _wrap_tensorboard,
    "tensorboardX.writer": _wrap_tensorboard,
    # The script's own `attach` would refuse an optimizer to which we are attached.
    "internal_metrics.integrations.megatron": lambda module: _before(
        module, "attach", lambda *_, **__: PROCESS.monitor_is_being_built()
    ),
}
