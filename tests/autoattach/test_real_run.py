"""`run` follows the real run through probes, forks, resumes and phases."""

import platform
import sys

import pytest

from internal_metrics import load_history, load_run
from internal_metrics.runfile.load import run_files
from tests import readback

from . import scripts
from .support import run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real_run")]
NAMES = (
    *("probe", "probe_around_the_model", "large_interlude", "forked_trials", "pool", "executor", "resumed_adam"),
    *("resumed_sgd", "started_afresh", "overwritten", "two_phases", "after_a_trainer", "trackers"),
    *("folds", "smoke_test", "new_optimizer_after_a_forward", "inner_loops", "resumed_fabric"),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    done = run(folder, "--", sys.executable, "-m", scripts.__name__, *NAMES)
    assert done.returncode == 0, done.stderr[-4000:]
    assert not [path.read_text() for path in folder.glob("*/error")]
    assert "failed" not in done.stderr
    return folder


@pytest.fixture
def summaries(folder, cli):
    return lambda name: [cli("summary", file, "--json").json for file in reversed(run_files(folder / name))]


@pytest.mark.parametrize("name", ["probe", "probe_around_the_model", "large_interlude"])
def test_the_model_stays_watched(summaries, name):
    *others, found = summaries(name)
    assert found["verdict"].startswith("Dead since step 25: nonfinite in 2")
    assert (found["last_step"], found["superseded"]) == (40, [])
    assert len(others) == (name == "large_interlude")
    assert ("a model was left out" in found["verdict"]) == (name != "large_interlude")


@pytest.mark.parametrize("name", ["forked_trials", "pool", "executor"])
def test_each_trial_has_its_file(summaries, name):
    *trials, parent = summaries(name)
    assert [(one["state"], one["status"], one["last_step"]) for one in (parent, *trials)] == [
        ("finished", "healthy", 25),
        ("finished", "healthy", 25),
        ("finished", "trouble", 25),
        ("crashed", "trouble", 3),
    ]
    assert "KeyError" in trials[-1]["verdict"]


@pytest.mark.parametrize("name", ["resumed_adam", "resumed_sgd"])
def test_a_resume_goes_on_from_the_history(folder, summaries, name):
    (found,) = summaries(name)
    assert load_history(folder / name)["step"] == list(range(1, 151))
    assert ("loss_spike", 76) in [(alert["kind"], alert["since"]) for alert in found["alerts"]]
    assert "last.pt of step 75, was overwritten" in found["verdict"]


def test_a_fresh_run_does_not(summaries):
    assert [(found["last_step"], found["status"]) for found in summaries("started_afresh")] == [(75, "healthy")] * 3


def test_a_checkpoint_that_was_overwritten(summaries):
    (found,) = summaries("overwritten")
    assert "The last good checkpoint, last.pt of step 20, was overwritten by that of step 30." in found["verdict"]
    assert found["checkpoint"] is None


def test_a_second_phase_is_no_resume(summaries):
    (found,) = summaries("two_phases")
    assert (found["verdict"], found["superseded"]) == ("No alerts up to step 40.", [])


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("folds", [("healthy", 20), ("healthy", 20), ("trouble", 20)]),
        ("smoke_test", [("healthy", 20)]),
        ("new_optimizer_after_a_forward", [("healthy", 40)]),
        ("inner_loops", [("healthy", 2), ("healthy", 20)]),
        ("resumed_fabric", [("healthy", 40)]),
    ],
)
def test_the_runs_of_a_script(summaries, name, runs):
    assert [(found["status"], found["last_step"]) for found in summaries(name)] == runs


def test_a_plain_loop_after_a_trainer(folder):
    assert load_history(folder / "after_a_trainer" / "trainer")["step"] == [1, 2]
    assert load_history(folder / "after_a_trainer" / "internal_metrics")["step"] == list(range(1, 13))


def test_the_scripts_trackers_get_the_tags(folder):
    norms = {record["step"]: record["scalars"]["grad_norm/total"] for record in load_run(folder / "trackers")}
    board = readback.tensorboard_points(folder / "trackers" / "board")
    assert dict(board["grad_norm/total"]) == pytest.approx({step: norms[step] for step in (10, 20)})
    assert len(board["own"]) == 23
    assert dict(readback.wandb_points(folder / "trackers", "grad_norm/total")) == norms
    assert [row["own"] for row in readback.wandb_rows(folder / "trackers") if "own" in row] == list(range(3, 26))


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("raise KeyError('no shard')", "KeyError: 'no shard'"),
        ("try:\n  raise KeyError('no shard')\nexcept KeyError:\n  sys.exit(1)", "KeyError: 'no shard'"),
    ],
)
def test_a_script_that_ends_in_an_error(tmp_path, cli, ending, words):
    script = f"import sys\nfrom {scripts.__name__} import new, train\ntrain(*new(), 3)\n{ending}"
    assert run(tmp_path, "--", sys.executable, "-c", script).returncode == 1
    found = cli("summary", tmp_path, "--json").json
    assert found["verdict"] == f"Crashed after step 3 (at <string>:{4 + ('try' in ending)}): {words}."


CLOSES = "torch.distributed.init_process_group('gloo', store=torch.distributed.HashStore(), rank=0, world_size=1)\n"
CLOSES += "torch.distributed.destroy_process_group()\n"
NEEDS_GLIBC = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc tells the exit status")


@pytest.mark.parametrize(
    ("ending", "state", "words"),
    [
        pytest.param("raise SystemExit('the loss is NaN')", "crashed", "exit status 1", marks=NEEDS_GLIBC),
        pytest.param("exit(3)", "crashed", "exit status 3", marks=NEEDS_GLIBC),
        ("raise SystemExit(0)", "finished", "No alerts"),
        ("next(iter([]))", "crashed", "StopIteration"),
        (f"{CLOSES}torch.save(1, 'no/such/folder')", "crashed", "RuntimeError"),
        (f"{CLOSES}sys.exit(2)", "crashed", "exit status 2"),
        ("signal.signal(15, lambda *_: sys.exit(0))\nsignal.raise_signal(15)", "interrupted", "Interrupted after"),
    ],
)
def test_other_ways_to_end(tmp_path, cli, ending, state, words):
    script = f"import signal, sys, torch\nfrom {scripts.__name__} import new, train\ntrain(*new(), 3)\n{ending}"
    done = run(tmp_path, "--", sys.executable, "-c", script)
    found = cli("summary", tmp_path, "--json").json
    assert (found["state"], bool(done.returncode)) == (state, state == "crashed")
    assert words in found["verdict"]
