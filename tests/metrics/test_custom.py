"""A user's metric gets what the built-in ones get. `tests/distributed/test_faults.py` has it on two ranks."""

import copy
import math
import runpy
from pathlib import Path

import pytest
import torch

from internal_metrics import Metric, Monitor, load_run
from internal_metrics.report import write_report

from ..readback import tensorboard_points
from ..reference import mismatches
from ..report.browser import chromium
from ..report.digests import curves, digest_of
from ..support import build, checkpointed, hook_count, measure, padded
from ..test_monitor import steps
from ..toys import Nano, tokens

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_metric.py"
Kurtosis = runpy.run_path(str(EXAMPLE))["Kurtosis"]
BATCHES = [padded([9, 4], "left"), padded([3, 7, 1], seed=1)]


def real_outputs(model, names, batches):
    """Each module's float64 output on real tokens: every row runs by itself, without padding."""
    model, rows = copy.deepcopy(model).double(), {name: [] for name in names}
    for name in names:

        def keep(module, args, output, name=name):
            output = output[0] if isinstance(output, tuple) else output
            rows[name].append(output.detach().flatten(0, -2))

        model.get_submodule(name).register_forward_hook(keep)
    for batch in batches:
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            model(input_ids=ids[mask.bool()][None])
    return {name: torch.cat(parts) for name, parts in rows.items()}


def kurtosis_tags(model, batches):
    names = ["model.embed_tokens", "model.layers.0", "model.layers.1", "lm_head"]
    centred = {name: x - x.mean() for name, x in real_outputs(model, names, batches).items()}
    tags = {f"act_kurtosis/{name}": (x.pow(4).mean() / x.square().mean() ** 2).item() for name, x in centred.items()}
    return tags | {"summary/act_kurtosis": max(tags.values())}


def llama():
    return build("llama", num_hidden_layers=2, use_cache=False, initializer_range=0.2)


def own(update=lambda values: {"x": values.sum(1)}, compute=lambda totals: totals["x"], **attributes):
    methods = {"update": staticmethod(update), "compute": staticmethod(compute)}
    return type("Own", (Metric,), {"name": "own", "sums": ("x",), **methods, **attributes})()


@pytest.mark.parametrize("how", ["eager", "checkpointed", pytest.param("compiled", marks=pytest.mark.slow), "in parts"])
def test_the_examples_kurtosis_with_padding_and_micro_batches(how, monkeypatch):
    model = llama()
    expected = kurtosis_tags(model, BATCHES)
    if how == "checkpointed":
        checkpointed(model, reentrant=False)
    elif how == "compiled":
        torch._dynamo.reset()
        model = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=False)
    elif how == "in parts":
        monkeypatch.setattr("internal_metrics.metrics.custom._CHUNK_ELEMENTS", 300)
    record, coverage = measure(model, *BATCHES, preset="light", metrics=[Kurtosis()])
    assert not mismatches(record, expected)
    assert coverage["act_kurtosis/lm_head"] is None


def test_the_example_reaches_tensorboard_and_the_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    folder = tmp_path / "runs" / "own-metric"
    records = load_run(folder)
    (alert,) = [alert for record in records for alert in record["alerts"]]
    assert (alert["kind"], alert["layer"]) == ("heavy_tails", "2")
    curve = [record["scalars"]["act_kurtosis/2"] for record in records]
    assert curve[0] < 4 < 20 < curve[-1]
    assert [value for _, value in tensorboard_points(folder)["act_kurtosis/2"]] == pytest.approx(curve)
    assert b"^act_kurtosis/" in tensorboard_points(folder, "custom_scalars").popitem()[1][-1][1]
    assert curves(digest_of(folder))["act_kurtosis/2"]["y"] == pytest.approx(curve, rel=1e-5)
    write_report([folder], tmp_path / "report.html")
    with chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "report.html").as_uri())
        assert "in 2 (heavy_tails)" in page.locator(".verdict").inner_text()
        assert page.get_by_label("Layer of act_kurtosis").count() == 1


def test_router_logits_a_maximum_and_the_lowest_layer():
    model = build("mixtral", num_hidden_layers=2, initializer_range=0.2)
    if hasattr(model.config, "_experts_implementation"):
        model.config._experts_implementation = "eager"  # the others have no float64
    gates = [name for name, _ in model.named_modules() if name.endswith(".gate")]
    spread = {name: (x.amax(1) - x.amin(1)).max().item() for name, x in real_outputs(model, gates, BATCHES).items()}
    metric = own(lambda x: {"x": x.amax(1) - x.amin(1)}, reads="routers", sums=(), maxima=("x",), worse="low")
    record, _ = measure(model, *BATCHES, metrics=[metric], tag_prefix="a/")
    expected = {f"a/own/{name}": value for name, value in spread.items()} | {"a/summary/own": min(spread.values())}
    assert not mismatches(record, expected)


def test_attention_even_with_its_flags_off():
    model = llama()
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data.zero_()  # so the LSE of query i is log(i + 1)
    metric = own(lambda lse: {"x": lse.mean(1)}, lambda totals: totals["x"] / totals["count"], reads="attention")
    record, _ = measure(model, *BATCHES, metrics=[metric], preset="light", attn_lse=False)
    expected = sum(math.lgamma(length + 1) for length in (9, 4, 3, 7, 1)) / 24
    assert record["scalars"]["own/model.layers.1.self_attn"] == pytest.approx(expected, rel=1e-5)


def test_it_changes_neither_values_nor_random_state_and_follows_exclude():
    model, bare = (Nano(mlp=lambda width: torch.nn.Dropout(0.5)) for _ in range(2))
    torch.manual_seed(1)
    bare(tokens()).square().mean().backward()
    torch.manual_seed(1)
    record, _ = measure(model, tokens(), metrics=[own(lambda values: {"x": values.normal_()[:, 0]})], exclude="*.h.0")
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), bare.parameters(), strict=True))
    assert ("own/transformer.h.0" in record["scalars"], "own/transformer.h.1" in record["scalars"]) == (False, True)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ({"update": lambda values: 1 / 0}, "ZeroDivisionError"),
        (
            {"update": lambda values: {"x": values[:, 0] * (1 / (values.shape[1] - 128))}},
            "ZeroDivisionError",
        ),  # the head
        ({"update": lambda values: {"x": values.sum()}}, "one value for each token"),
        ({"update": lambda values: {"y": values.sum(1)}}, "declared names"),
        ({"compute": lambda totals: totals["y"]}, "KeyError"),
        ({"compute": lambda totals: "3"}, "one number or None"),
    ],
)
def test_its_error_warns_once_and_costs_nothing_else(broken, message):
    model, metrics = Nano(), [own(**broken), Kurtosis()]
    with pytest.warns(UserWarning, match=message) as caught, Monitor(model, metrics=metrics, interval=1) as monitor:
        steps(monitor, model, 3)
    coverage = monitor.coverage()
    assert (len(caught), monitor.latest()["step"]) == (1, 3)
    assert message in coverage["own/lm_head"]
    assert not [tag for tag in monitor.latest()["scalars"] if "own" in tag]
    assert coverage["act_kurtosis/lm_head"] is coverage["act_rms/lm_head"] is None
    with pytest.raises(Exception, match=r"zero|token|names|'y'|number"):
        measure(model, tokens(), metrics=metrics)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([own(name="act_rms")], "act_rms"),
        ([own(name="tokens")], "tokens"),
        ([own(name="a/b")], "a/b"),
        ([own(), own()], "own"),
        ([own(name=None)], "needs a name"),
        ([own(sums="x")], "tuple of names"),
        ([own(sums=("count",))], "always there"),
        ([own(maxima=("x",))], "each once"),
        ([own(reads="block")], "blocks"),
        ([own(worse="higher")], "'high', 'low'"),
        ([own(reads="routers")], "no such layer"),
        ([own(update=lambda values, layer: None)], "one argument"),
        ([Metric()], "needs a method update"),
        ([Kurtosis], "Pass an instance"),
        (Kurtosis(), "takes a list"),
        (["attn_entropy"], "by its flag"),
    ],
)
def test_a_bad_metric_fails_before_anything_is_attached(metrics, message):
    model = Nano()
    with pytest.raises((TypeError, ValueError), match=message):
        Monitor(model, metrics=metrics)
    assert hook_count(model) == 0
