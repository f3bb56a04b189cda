"""Where records go: the run file and the trackers. A sink is anything with `write(record)` and `close()`."""

from .jsonl import JsonlSink as JsonlSink
from .run_file import load_history as load_history
from .run_file import load_run as load_run
from .tensorboard import TensorBoardSink as TensorBoardSink
from .wandb import WandbSink as WandbSink

__all__ = [*(name for name in dir() if name.endswith("Sink")), "load_history", "load_run"]
