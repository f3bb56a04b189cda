"""`internal-metrics run`"""

from pathlib import Path
from typing import Annotated

import typer

from ..config import resolve_config
from ..config.file import read_config
from ..integrations.autoattach.launch import launch
from ..integrations.autoattach.settings import Settings
from ..sinks.base import check_writable

CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # whatever follows the command's name is the command's


def command(
    command: Annotated[list[str], typer.Argument(help="Such as: -- python train.py", show_default=False)],
    config: Annotated[Path | None, typer.Option(help="A YAML, TOML or JSON file of settings.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="The run file goes to this folder's internal_metrics/.",
            show_default="the trainer's output folder, or the working directory",
        ),
    ] = None,
) -> None:
    """Monitor a training command without editing its script: python, torchrun, accelerate, deepspeed, trl..."""
    if config is not None:
        resolve_config(str(config), {})
    if out is not None:
        out = out.expanduser().absolute()
        check_writable(out / "internal_metrics", "--out")
    launch(command, Settings(None if config is None else read_config(config), None if out is None else str(out)))
