"""Set up one process, just after it has imported torch.

That import may be part of another, also of ours. So the modules that do the work are imported only when needed.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .loop import LoopFinder
from .process import PROCESS
from .wrapping import call_after, call_before

_FINDER = LoopFinder()


def prepare(name: str) -> None:
    """Wrap the place where training begins in a module that has just been imported."""
    with PROCESS.contained(f"preparing {name}"):
        PATCHES[name](sys.modules[name])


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

    call_before(module.Trainer, "fit", before_fit)


def _wrap_torchtitan(module: Any) -> None:
    original = module.Trainer.train

    @functools.wraps(original)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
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

    module.Trainer.train = train


def _attach_to_olmo_core(trainer: Any) -> None:
    PROCESS.trainer_begins()
    with PROCESS.contained("attaching to OLMo-core"):
        from .olmo_core import attach

        attach(trainer)


def _wrap_megatron(module: Any) -> None:
    original = module.get_megatron_optimizer

    @functools.wraps(original)
    def get_megatron_optimizer(config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        PROCESS.trainer_begins()
        optimizer = original(config, model_chunks, *args, **kwargs)
        with PROCESS.contained("attaching to Megatron-Core"):
            from .pretraining import attach_megatron

            attach_megatron(model_chunks, optimizer)
        return optimizer

    module.get_megatron_optimizer = get_megatron_optimizer


PATCHES: dict[str, Callable[[Any], None]] = {
    "torch": lambda _: _FINDER.wrap_torch(),
    "internal_metrics.monitor": lambda module: call_before(
        module.Monitor, "__init__", lambda *_, **__: PROCESS.monitor_is_being_built()
    ),
    "deepspeed.runtime.engine": lambda module: call_after(
        module.DeepSpeedEngine, "__init__", lambda engine, *_, **__: _FINDER.add_engine(engine)
    ),
    "transformers.trainer_callback": lambda module: call_before(
        module.CallbackHandler, "on_train_begin", _attach_to_transformers
    ),
    "lightning.pytorch.trainer.trainer": functools.partial(_wrap_lightning, "lightning.pytorch"),
    "pytorch_lightning.trainer.trainer": functools.partial(_wrap_lightning, "pytorch_lightning"),
    "torchtitan.trainer": _wrap_torchtitan,
    "olmo_core.train.trainer": lambda module: call_before(module.Trainer, "__post_init__", _attach_to_olmo_core),
    "megatron.core.optimizer": _wrap_megatron,
    # The script's own `attach` would refuse an optimizer to which we are attached.
    "internal_metrics.integrations.megatron": lambda module: call_before(
        module, "attach", lambda *_, **__: PROCESS.monitor_is_being_built()
    ),
}
