"""`internal-metrics run` edits nothing, so a script must work under it as it does alone."""

import sys

import pytest

from internal_metrics import load_history

from ..autoattach.support import run

pytestmark = pytest.mark.xdist_group("unedited scripts")
SCRIPTS = ["ships_a_copy", "traces_first", "has_warnings_as_errors", "is_interrupted", "fits_a_probe_on_one_rank"]
SCRIPTS += ["evaluates_on_another_thread"]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    return folder, run(folder, "--", sys.executable, "-m", f"{__package__}.scripts", *SCRIPTS)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_script_ends_well_and_its_steps_are_recorded(launched, name):
    folder, done = launched
    assert f"{name} [0]" in done.stdout, done.stderr
    assert "unwatched" not in done.stderr
    history = load_history(folder / name)
    if name == "is_interrupted":
        assert history["lr"][-12:] == pytest.approx([0.5**20] * 12)
    else:
        assert history["step"] == list(range(1, 13))
    assert all(norm > 0 for norm in history["grad_norm"][-12:])
