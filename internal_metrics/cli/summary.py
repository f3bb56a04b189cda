"""`internal-metrics summary`."""

from pathlib import Path
from typing import Annotated

import typer

from ..terminal.follow import Follower
from ..terminal.screen import Screen, print_json
from ..terminal.source import Source
from ..terminal.summary import Summary
from ..terminal.summary_text import print_summary


def command(
    run: Annotated[
        Path, typer.Argument(help="A run file or its folder; or a trainer_state.json, a CSV or a TensorBoard folder.")
    ],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep up with a live run, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --follow, a line at each change.")] = False,
) -> None:
    """Print a run's verdict, its alerts and a few small curves. Exit status 1 if it has an alert, or has died."""
    if follow:
        follower = Follower(run, Screen(), as_json=as_json)
        follower.run()
        summary = follower.summary
    else:
        summary = Summary(Source.open(run))
        summary.catch_up()
        if as_json:
            print_json(summary.to_json())
        else:
            print_summary(summary, Screen())
    raise typer.Exit(int(summary is not None and summary.verdict().status == "trouble"))
