"""`internal-metrics report`."""

from pathlib import Path
from typing import Annotated

import typer

from ..report.page import write_page
from ..terminal.screen import Screen


def command(
    runs: Annotated[
        list[Path], typer.Argument(help="Run files, logs, runs' folders, or a folder of runs. Several overlay.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write one self-contained HTML page about one or several runs."""
    screen = Screen()
    for run in write_page(runs, output):
        screen.line(f"{run['name']}: {run['verdict']}")
        screen.line(f"  Read {run['source']}.")
        for warning in run["warnings"]:
            screen.line(f"  Warning: {warning}.")
    screen.line(f"Report: {output.expanduser().absolute()}")
