"""The `internal-metrics` command. Each subcommand is a function in a file of its own."""

import importlib
import sys
import traceback
from collections.abc import Iterable

import typer

COMMANDS = ("run", "demo", "inspect", "report", "summary", "diff", "export", "profile", "check-cache", "compare")


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    """The application, with the function `command` of each named subcommand's module."""
    app = typer.Typer(
        help="What happens inside a transformer while it trains and generates.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(lambda: None)
    for name in names:
        module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def main() -> None:
    """Run the command line. Bad input ends with its message and status 2. Status 1 is kept for a command's answer."""
    named = [name for name in sys.argv[1:2] if name in COMMANDS]  # the others would import torch for nothing
    try:
        build_app(named or COMMANDS)(prog_name="internal-metrics")
    except (ValueError, OSError, ImportError) as error:
        message = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in str(error))
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        print("error: internal-metrics has failed. This says nothing about the run.", file=sys.stderr)
        sys.exit(2)
