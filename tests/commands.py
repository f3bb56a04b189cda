"""The fixture that runs a command in this process."""

import json
import sys
from typing import NamedTuple

import pytest
from rich.cells import cell_len

from internal_metrics.cli import main


class Done(NamedTuple):
    status: int
    out: str
    error: str

    @property
    def text(self):
        """The output on one line."""
        return " ".join(self.out.split())

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command. Whatever it prints must be plain text that fits 80 columns, unless it is JSON."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["internal-metrics", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        done = Done(ended.value.code, *capsys.readouterr())
        assert (done.out + done.error).replace("\n", "").isprintable()
        assert "--json" in arguments or max(map(cell_len, done.out.splitlines()), default=0) <= 80
        return done

    return run
