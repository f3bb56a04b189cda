"""Set up one process, just after it has imported torch.

That import may be part of another, also of ours. So the modules that do the work are imported only when needed.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .loop import LoopFinder
from .session import SESSION
from .wrapping import call_after, call_before

_FINDER = LoopFinder()


def prepare(name: str) -> None:
    """Wrap the place where training begins in a module that has just been imported."""
    with SESSION.contained(f"preparing {name}"):
        PATCHES[name](sys.modules[name])


def _attach_to_transformers(handler: Any, *_: Any, **__: Any) -> None:
    SESSION.trainer_begins()
    with SESSION.contained("attaching to the Trainer"):
        from .transformers import attach

        attach(handler)


def _wrap_lightning(package: str, module: Any) -> None:
    def before_fit(trainer: Any, *_: Any, **__: Any) -> None:
        SESSION.trainer_begins()
        with SESSION.contained("attaching to Lightning"):
            from .lightning import attach

            attach(trainer, package)

    call_before(module.Trainer, "fit", before_fit)


PATCHES: dict[str, Callable[[Any], None]] = {
    "torch": lambda _: _FINDER.wrap_torch(),
    "internal_metrics.monitor": lambda module: call_before(
        module.Monitor, "__init__", lambda *_, **__: SESSION.monitor_is_being_built()
    ),
    "deepspeed.runtime.engine": lambda module: call_after(
        module.DeepSpeedEngine, "__init__", lambda engine, *_, **__: _FINDER.add_engine(engine)
    ),
    "transformers.trainer_callback": lambda module: call_before(
        module.CallbackHandler, "on_train_begin", _attach_to_transformers
    ),
    "lightning.pytorch.trainer.trainer": functools.partial(_wrap_lightning, "lightning.pytorch"),
    "pytorch_lightning.trainer.trainer": functools.partial(_wrap_lightning, "pytorch_lightning"),
}
