"""Where records go: the run file and the trackers. A sink is anything with `write(record)` and `close()`."""

from ..runfile.load import load_history as load_history
from ..runfile.load import load_run as load_run
from .jsonl import JsonlSink as JsonlSink
from .tensorboard import TensorBoardSink as TensorBoardSink
from .wandb import WandbSink as WandbSink

__all__ = ["JsonlSink", "TensorBoardSink", "WandbSink", "load_history", "load_run"]
