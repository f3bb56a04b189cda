"""Check many programs, each in a fork of one process, to spare the imports.

    python -m tests.preflight.forked MODULE [NAME ...]

`MODULE.PROGRAMS` has them by name. Each gives one line of JSON.
"""

import functools
import gc
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile

import torch

from internal_metrics.preflight import install, supervisor

from ..autoattach.support import ROOT, environment


def check_all(module, *names, on_a_gpu=False):
    """By program: each question's result, or the error."""
    command = [sys.executable, "-m", __name__, module, *names]
    env = environment(PYTORCH_NVML_BASED_CUDA_CHECK="1")  # a fork cannot use CUDA that its parent has started
    env |= {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")} if on_a_gpu else {}
    done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, check=True)
    lines = (line for line in done.stdout.splitlines() if line.startswith('{"name"'))  # DeepSpeed logs there too
    return {found.pop("name"): found for found in map(json.loads, lines)}


def failures(found):
    assert "error" not in found, found["error"]
    return {name: result for name, result in found.items() if result["status"] == "failed"}


def _child(program, folder, variables):
    os.setsid()
    os.dup2(2, 1)
    os.chdir(folder)
    os.environ.update(variables)
    install.prepare("torch")
    if "internal_metrics.monitor" in sys.modules:
        install.prepare("internal_metrics.monitor")
    try:
        program()
    except Exception as error:
        sys.last_value = error  # as the interpreter does, for the exit handlers
        raise


class _Fork:
    def __init__(self, *arguments):
        self._process = multiprocessing.get_context("fork").Process(target=_child, args=arguments)
        self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join

    def poll(self):
        return self._process.exitcode


def main(module, *names):
    programs = importlib.import_module(module).PROGRAMS
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")
    gc.freeze()
    for name in names or programs:
        with tempfile.TemporaryDirectory() as folder:
            try:
                checklist = supervisor.supervise(functools.partial(_Fork, programs[name], folder))
                found = {question: result._asdict() for question, result in checklist.results.items()}
            except ValueError as error:
                found = {"error": str(error)}
        print(json.dumps({"name": name, **found}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
