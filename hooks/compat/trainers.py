"""The parts of `transformers.Trainer` that send callbacks no event, and the ranks' key-value store."""

from typing import Any

from torch.distributed import distributed_c10d


def checkpoint_method(trainer: Any) -> Any:
    """The method that writes every checkpoint, also the one after SIGTERM. None if the trainer has none."""
    return getattr(trainer, "_save_checkpoint", None)


def loop_methods(trainer: Any, *, stock_loop: bool) -> list[Any]:
    """The methods that the training loop calls after `on_train_begin`. An exception that leaves one ends the run."""
    handler = trainer.callback_handler
    if stock_loop and hasattr(trainer, "_run_epoch"):
        names, others = ["_run_epoch", "_finalize_training", "_evaluate"], [handler.on_epoch_begin]
    else:
        names = ["training_step", "get_batch_samples", "_maybe_log_save_evaluate", "_evaluate"]
        others = [handler.call_event]
    return [*(getattr(trainer, name) for name in names if hasattr(trainer, name)), *others]


def default_store() -> Any:
    """The store through which the ranks found each other. Using it is no collective."""
    return distributed_c10d._get_default_store()
