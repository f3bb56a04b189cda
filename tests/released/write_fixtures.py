"""Have a release write the files that the tests beside this script hold later versions to.

    mkdir ../release && git archive 01f9667 | tar -x -C ../release
    PYTHONPATH=../release .venv-oldest/bin/python tests/released/write_fixtures.py ../release tests/released/0.2.0

Commit a1cf06d is 0.1.0, and 01f9667 is 0.2.0. Use the environment of `make test-oldest`: newer versions of torch,
pydantic and the trainers read what older ones stored, but not always the other way round. A release's folder is
written once; never write it again to make a test pass. The one edit to what the release stores is that absolute paths
become relative.
"""

import argparse
import contextlib
import copy
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import programs
import runs
import surface
import torch

import internal_metrics
from internal_metrics import InternalMetricsCallback, MetricsConfig, Monitor
from internal_metrics.lightning import InternalMetricsCallback as LightningCallback
from internal_metrics.sinks import JsonlSink, TensorBoardSink

SINK = ["write", "close"]
TRAINER_EVENTS = ["on_train_begin", "on_step_begin", "on_step_end", "on_epoch_end", "on_save", "on_train_end"]
LIGHTNING_EVENTS = ["on_train_start", "on_train_batch_start", "on_after_backward", "on_train_batch_end", "on_train_end"]
MONITOR = ["step", "begin_step", "end_step", "read_gradients", "latest", "coverage", "close"]
LOGGING = ["log", "log_from_trainer", "log_checkpoint", "restart_clock"]
STATE = ["state_dict", "load_state_dict"]
EXPORTERS = ["internal_metrics", "internal_metrics.sinks", "internal_metrics.lightning", "internal_metrics.diagnostics"]
# Beside what those export: the names that the docs, a script or a pickle use, and the methods of each class.
NAMES = {
    ":Monitor": [*MONITOR, *LOGGING, *STATE],
    ":MetricsConfig": ["from_file", "watches"],
    ":InternalMetricsCallback": TRAINER_EVENTS,
    ".lightning:InternalMetricsCallback": [*LIGHTNING_EVENTS, "on_exception", "state_key", *STATE],
    ".sinks:JsonlSink": SINK,
    ".sinks:TensorBoardSink": SINK,
    ".sinks:WandbSink": SINK,
    ".sinks.jsonl:JsonlSink": [],
    ".sinks.tensorboard:TensorBoardSink": [],
    ".sinks.wandb:WandbSink": [],
    ".config:MetricsConfig": [],
    ".thresholds:Thresholds": [],
    ".integrations.transformers:InternalMetricsCallback": [],
    ".integrations.lightning:InternalMetricsCallback": [],
    ".cli:main": [],
    ".hooks.site:Detached": [],
}
CONFIG_FILES = {
    "config.yaml": """\
# Spelled as loosely as the release allows.
Interval: 050
preset: Light
attn-entropy: yes
weights: "false"
include: model.layers.[0-3]
exclude: ["*.mlp"]
tag_prefix: internal/
peak_tflops: 1e3
on_alert: save
thresholds:
  attn_logit: 200
  patience: 5
""",
    "config.toml": """\
interval = 50  # a comment
preset = "light"
attn-entropy = true
weights = false
include = "model.layers.[0-3]"
exclude = ["*.mlp"]
tag_prefix = "internal/"
peak_tflops = 1e3
on_alert = "save"

[thresholds]
attn_logit = 200
patience = 5
""",
}


def write_json(path, value):
    """With a line for each entry of each section."""
    sections = []
    for name, entries in value.items():
        lines = ",\n".join(f"    {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
        sections.append(f"  {json.dumps(name)}: {{\n{lines}\n  }}")
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


class RelativePickler(pickle.Pickler):
    def reducer_override(self, value):
        return (Path, (os.path.relpath(value),)) if isinstance(value, Path) else NotImplemented


def write_pickle(path, value):
    with path.open("wb") as file:
        RelativePickler(file, protocol=4).dump(value)


def write_runs(folder):
    state = programs.first_run([JsonlSink("loop"), TensorBoardSink("board")])
    (folder / "monitor_state.json").write_text(json.dumps(state, indent=1).replace(os.getcwd() + os.sep, "") + "\n")
    shutil.copytree("loop", folder / "run")
    programs.resumed_run(state, [JsonlSink("loop")])
    shutil.copytree("loop", folder / "resumed")


def write_checkpoints(folder):
    step = programs.TRAINER_CHECKPOINT
    programs.trainer("trainer", InternalMetricsCallback(**programs.TRAINER_SETTINGS), step + 1).train()
    shutil.copytree("trainer/internal_metrics", folder / "trainer/internal_metrics")
    (folder / f"trainer/checkpoint-{step}").mkdir()
    shutil.copy(f"trainer/checkpoint-{step}/trainer_state.json", folder / f"trainer/checkpoint-{step}")
    fitter = programs.fit("lightning", LightningCallback(**programs.TRAINER_SETTINGS), step)
    fitter.save_checkpoint("lightning/last.ckpt")
    shutil.copytree("lightning", folder / "lightning")


def write_configs(folder):
    for name, text in CONFIG_FILES.items():
        (folder / name).write_text(text)
    config = MetricsConfig.from_file(folder / "config.yaml")
    assert config == MetricsConfig.from_file(folder / "config.toml")
    (folder / "config.json").write_text(config.model_dump_json(indent=1) + "\n")
    write_pickle(folder / "config.pkl", config)


def write_pickles(folder):
    model = programs.stock_model()
    with Monitor(model, programs.SETTINGS) as monitor:
        with monitor.step():
            model(programs.batch(1)["input_ids"]).sum().backward()
        torch.save(copy.deepcopy(model), folder / "model.pt")
    callback = InternalMetricsCallback(sinks=[JsonlSink("extra")], **programs.TRAINER_SETTINGS)
    programs.trainer("used", callback, 1).train()
    write_pickle(folder / "trainer_callback.pkl", callback)
    callback = LightningCallback(sinks=[JsonlSink("extra")], **programs.TRAINER_SETTINGS)
    write_pickle(folder / "lightning_callback.pkl", callback)


def write_surface(folder):
    exports = {module: sorted(surface.find(f"{module}:__all__")) for module in EXPORTERS}
    names = [f"{module}:{name}" for module in exports for name in exports[module]]
    for name, methods in NAMES.items():
        names += [f"internal_metrics{name}", *(f"internal_metrics{name}.{method}" for method in methods)]
    described = {
        "exports": exports,
        "names": {name: surface.describe(name) for name in sorted(names)},
        "settings": surface.settings(),
        "commands": surface.commands(),
        "alerts": {"kinds": surface.alert_kinds()},
        "results": surface.results(programs.diagnose()),
    }
    write_json(folder / "surface.json", described)


def check_no_near_tie(gate, args, logits):
    ranked = logits.sort(descending=True).values
    assert (ranked[:, 1] - ranked[:, 2]).min() > 1e-4, "another CPU's rounding could choose another expert"


def write_values(folder):
    dense, moe = programs.Toy(), programs.Toy(moe=True)
    for layer in moe.layers:
        layer.mlp.gate.register_forward_hook(check_no_near_tie)
    values = {}
    for name, model in (("dense", dense), ("moe", moe)):
        records = programs.measure(model)
        assert not any(record["alerts"] for record in records)
        for kind in ("scalars", "vectors"):
            values[f"{name} {kind}"] = {
                tag: None if programs.is_timing(tag) else [rounded(record[kind][tag]) for record in records]
                for tag in sorted(records[0][kind])
            }
    write_json(folder / "values.json", values)


def write_records(folder):
    pinned = {name: dict(enumerate(rounded(runs.comparable(run())))) for name, run in runs.RUNS.items()}
    write_json(folder / "records.json", {name: {str(n): r for n, r in each.items()} for name, each in pinned.items()})


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [rounded(each) for each in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("release", type=Path, help="an export of the release, which must also be on PYTHONPATH")
    parser.add_argument("folder", type=Path, help="a new folder for the fixtures")
    options = parser.parse_args()
    if not Path(internal_metrics.__file__).resolve().is_relative_to(options.release.resolve()):
        parser.error(f"internal_metrics comes from {internal_metrics.__file__}. Set PYTHONPATH={options.release}.")
    folder = options.folder.resolve()
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(scratch)
        for write in (write_runs, write_checkpoints, write_configs, write_pickles, write_surface, write_values):
            write(folder)
        write_records(folder)


if __name__ == "__main__":
    main()
