"""What the run file says of the model, the settings, the versions, the coverage and the checkpoints."""

import functools
import importlib.metadata
import json
import sys

import pytest
import torch
import transformers
from torch import nn

from internal_metrics import MetricsConfig, Monitor, load_run
from internal_metrics.runfile.load import find_run
from internal_metrics.sinks import JsonlSink

from ..readback import checkpoints, described
from ..support import ListSink, build, padded
from ..toys import Nano, tokens


def train(monitor, model, steps=1):
    for _ in range(steps):
        with monitor.step():
            output = model(tokens()) if isinstance(model, Nano) else model(**padded([5, 3])).loss
            output.square().mean().backward()
            model.zero_grad()


def model_of(model, folder):
    with Monitor(model, sinks=[JsonlSink(folder)], strict=True) as monitor:
        monitor.log_checkpoint()
    return described(folder)["model"]


def lines_with(folder, key):
    return [line for line in map(json.loads, find_run(folder).read_text().splitlines()) if next(iter(line)) == key]


def test_the_header_describes_the_run(tmp_path):
    model = build("mixtral", num_hidden_layers=2, tie_word_embeddings=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    settings = {"interval": 3, "preset": "full", "tag_prefix": "in/", "thresholds": {"attn_logit": 7}, "strict": True}
    with Monitor(model, settings, sinks=[JsonlSink(tmp_path)]) as monitor:
        model.model.layers[0].requires_grad_(False)
        train(monitor, model)
        coverage = monitor.coverage()
    header = lines_with(tmp_path, "format")[-1]
    layers = header["model"].pop("layers")
    assert header["model"] == {
        "class": "MixtralForCausalLM",
        "parameters": model.num_parameters(),
        "trainable": model.num_parameters(only_trainable=True),
        "dtype": "float32",
        "ranks": 1,
        "blocks": ["model.layers.0", "model.layers.1"],
    }
    tagged = {tag.split("/")[-1] for tag in load_run(tmp_path)[0]["scalars"]}
    assert [name for name in layers if name in tagged] == [name for name, _ in model.named_modules() if name in tagged]
    assert MetricsConfig(**header["settings"]).model_dump() == monitor.config.model_dump()
    assert header["versions"]["internal-metrics"] == importlib.metadata.version("internal-metrics")
    assert header["versions"]["torch"] == torch.__version__
    assert header["versions"]["transformers"] == transformers.__version__
    assert sys.version.startswith(header["versions"]["python"])
    assert "torchtitan" not in header["versions"]
    assert lines_with(tmp_path, "coverage")[0]["coverage"] == coverage
    assert coverage["in/grad_norm/model.layers.0"] == "its parameters are frozen"


@pytest.mark.parametrize(
    ("source", "name"),
    [("org/model-7B", "org/model-7B"), ("/home/hunter2/model/", "model"), ("s3://me:hunter2@bucket/model", None)],
)
def test_no_secret_is_written(tmp_path, source, name):
    model = build("llama", num_hidden_layers=1, hf_token="hunter2")
    model.config.name_or_path = source
    with Monitor(model, sinks=[JsonlSink(tmp_path)], on_alert=functools.partial(print, "hunter2")) as monitor:
        monitor.log_checkpoint("s3://me:hunter2@bucket/step-0")
    assert "hunter2" not in find_run(tmp_path).read_text()
    assert described(tmp_path)["model"].get("name") == name
    assert checkpoints(tmp_path) == [(0, None)]


def test_packed_weights_are_not_counted(tmp_path):
    model = Nano().bfloat16()
    model.codes = nn.Parameter(torch.zeros(8, dtype=torch.int32), requires_grad=False)
    stated = model_of(model, tmp_path)
    assert stated["dtype"] == "bfloat16, int32"
    assert not {"parameters", "trainable"} & stated.keys()


def test_separate_experts_do_not_grow_the_header(tmp_path):
    def layers(experts):
        model = Nano(layers=1)
        mlp = model.transformer.h[0].mlp = nn.Module()
        mlp.gate, mlp.experts = nn.Linear(8, experts), nn.ModuleList(nn.Linear(8, 8) for _ in range(experts))
        return model_of(model, tmp_path / str(experts))["layers"]

    assert layers(256) == layers(2)


@pytest.mark.filterwarnings("ignore:internal-metrics")
def test_coverage_follows_the_run_and_a_resume(tmp_path):
    model, own = Nano(), ListSink()
    with Monitor(model, sinks=[JsonlSink(tmp_path), own], interval=1, checks=False) as monitor:
        train(monitor, model, 4)
        monitor.latest()
        assert len(lines_with(tmp_path, "coverage")) == 1
        state = monitor.state_dict()
        model.transformer.h[1].requires_grad_(False)
        train(monitor, model)
        monitor.latest()
        _, line = lines_with(tmp_path, "coverage")
        assert line["coverage"]["grad_norm/transformer.h.1"] == "its parameters are frozen"
        assert "grad_norm/transformer.h.0" not in line["coverage"]
        assert described(tmp_path)["coverage"] == monitor.coverage()
    assert [record["step"] for record in own.records] == [1, 2, 3, 4, 5]
    with Monitor(model, sinks=[JsonlSink(tmp_path)], preset="light") as monitor:
        monitor.load_state_dict(state)
        train(monitor, model)
    assert described(tmp_path)["coverage"] == monitor.coverage()
    assert described(tmp_path)["settings"]["preset"] == "light"


@pytest.mark.filterwarnings("ignore:internal-metrics")
def test_the_last_coverage_has_a_reason_that_changed_while_the_tags_did_not(tmp_path):
    model = Nano()
    with Monitor(model, sinks=[JsonlSink(tmp_path)], interval=1) as monitor:
        for step in range(3):
            model.requires_grad_(step < 2)
            with monitor.step():
                model(tokens())
        coverage = monitor.coverage()
    assert "no backward pass" in lines_with(tmp_path, "coverage")[0]["coverage"]["grad_norm/total"]
    assert coverage["grad_norm/total"] == "its parameters are frozen"
    assert described(tmp_path)["coverage"] == coverage


def test_a_loop_states_its_checkpoints(tmp_path, monkeypatch):
    (tmp_path / "disk" / "deep").mkdir(parents=True)
    (tmp_path / "logs").symlink_to(tmp_path / "disk" / "deep")
    monkeypatch.chdir(tmp_path)
    model = Nano()
    with Monitor(model, sinks=[JsonlSink("logs")], strict=True) as monitor:
        train(monitor, model, 2)
        state = monitor.state_dict()
        monitor.log_checkpoint("größe 2.pt")
        train(monitor, model, 2)
        monitor.state_dict()
        monitor.log_checkpoint(step=3)
        with pytest.raises(TypeError, match="step= by name"):
            monitor.log_checkpoint(4)
    assert checkpoints("logs") == [(2, "../../größe 2.pt"), (3, None)]
    with Monitor(model, sinks=[JsonlSink("logs")], strict=True) as monitor:
        monitor.load_state_dict(state)
    assert checkpoints("logs") == [(2, "../../größe 2.pt")]
