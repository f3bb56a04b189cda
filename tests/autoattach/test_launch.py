"""The command's process, with programs that do not import torch."""

import json
import signal
import subprocess
import sys

import pytest

from internal_metrics.integrations.autoattach.boot import sitecustomize
from internal_metrics.integrations.autoattach.install import PREPARATIONS

from .support import NOTHING, RUN, environment, run


def test_the_start_up_file_knows_every_patched_module():
    assert set(sitecustomize.MODULES) == set(PREPARATIONS)


def test_a_python_program_is_left_as_it_is_also_under_two_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = """import json, sys, sitecustomize
loaded = [name for name in sys.modules if name.startswith(("torch", "internal_metrics"))]
print(json.dumps([sys.argv[1:], input(), sitecustomize.MARK, loaded, sys.path[1]]))
sys.exit(7)"""
    arguments = ["--out", "a b", "", "--", "--help", "$HOME"]
    done = run(tmp_path, "--", *RUN, sys.executable, "-c", code, *arguments, input="hi\n", env=environment(tmp_path))
    assert json.loads(done.stdout) == [arguments, "hi", "theirs", [], str(tmp_path)]
    assert (done.returncode, done.stderr.count(NOTHING), len(done.stderr.splitlines())) == (7, 1, 1)


def test_the_command_has_no_child_that_it_did_not_start(tmp_path):
    done = run(tmp_path, "--", sys.executable, "-c", "import os; os.wait()")
    assert "ChildProcessError" in done.stderr


def test_a_signal_reaches_the_command_and_its_death_is_ours(tmp_path):
    script = "trap 'echo got; kill -PIPE $$' TERM; echo ready; while :; do sleep 0.05; done"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, "--", "sh", "-c", script], env=environment(TMPDIR=str(tmp_path)), **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.terminate()
            output, error = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (output, process.returncode, NOTHING in error) == ("got\n", -signal.SIGPIPE, True)
    assert not list(tmp_path.iterdir())


def test_an_interpreter_without_the_package_goes_on(tmp_path):
    (tmp_path / "torch.py").write_text("")
    (tmp_path / "internal_metrics.py").write_text("raise ModuleNotFoundError('not installed')")
    code = "import torch; print(type(torch.__loader__).__name__)"
    (tmp_path / "script.py").write_text(code)
    done = run(tmp_path.parent, sys.executable, tmp_path / "script.py")
    assert (done.returncode, done.stdout, "cannot attach" in done.stderr) == (0, "SourceFileLoader\n", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "bad.yaml", "--", "touch", "started"], "Did you mean 'interval'"),
        (["--config", "absent.yaml", "--", "touch", "started"], "absent.yaml"),
        (["--out", "bad.yaml", "--", "touch", "started"], "not a folder"),
        (["--", "train.py"], "Try: python train.py"),
        (["--"], "Missing argument"),
    ],
)
def test_bad_input_fails_before_the_command_starts(tmp_path, arguments, message):
    (tmp_path / "bad.yaml").write_text("intervall: 5")
    done = run(tmp_path, *arguments)
    assert (done.returncode, message in done.stderr, NOTHING in done.stderr) == (2, True, False), done.stderr
    assert not (tmp_path / "started").exists()
