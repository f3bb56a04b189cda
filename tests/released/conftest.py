import shutil
from pathlib import Path

import pytest

RELEASES = ["0.1.0", "0.2.0"]
NEW_DEFAULTS = {"loss_rise"}
"""CHANGELOG.md has the upgrade step for each."""


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path, monkeypatch):
    """Gives a release's version. A copy of what it stored is the working folder, from which the paths in it count."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored"))
    return request.param
