"""Where statistics are kept, and when shards are found anew."""

import pytest
import torch

from internal_metrics import MetricsConfig, Monitor
from internal_metrics.engines.fsdp import Fsdp2
from internal_metrics.engines.topology import Topology
from internal_metrics.hooks.discovery.layers import find_layers
from internal_metrics.parameters.table import Parameters
from tests.support import training_of

from ..toys import Nano, tokens


def parameters_of(model):
    return Parameters(training_of(model), find_layers(model), Topology(), MetricsConfig())


def test_statistics_are_on_meta_only_if_all_parameters_are():
    model = Nano()
    model.lm_head.to("meta")
    assert parameters_of(model).device.type == "cpu"
    assert parameters_of(model.to("meta")).device.type == "meta"


def test_statistics_are_kept_where_an_engine_computes(monkeypatch):
    monkeypatch.setattr(Fsdp2, "compute_device", lambda _: torch.device("cuda", 3))
    assert parameters_of(Nano()).device == torch.device("cuda", 3)


def test_a_model_that_accelerate_has_offloaded_whole():
    model = pytest.importorskip("accelerate").cpu_offload(Nano(), torch.device("cpu"))
    assert all(parameter.is_meta for parameter in model.parameters())
    assert parameters_of(model).device.type == "cpu"


def test_shards_are_found_anew_only_after_a_change():
    parameters = parameters_of(model := Nano())
    for change, changed in [(model.train, False), (model.double, True), (lambda: model.requires_grad_(False), True)]:
        before = parameters.shards
        change()
        parameters.refresh()
        assert (parameters.shards is not before) == changed


def test_a_model_that_gets_its_storage_after_the_monitor_is_built():
    model, weights = Nano().to("meta"), Nano().state_dict()
    with Monitor(model, strict=True) as monitor:
        assert monitor.state_dict()["step"] == 0
        model.to_empty(device="cpu").load_state_dict(weights)
        with monitor.step():
            model(tokens()).square().mean().backward()
    expected = torch.cat([parameter.grad.double().flatten() for parameter in model.parameters()]).norm().item()
    assert monitor.latest()["scalars"]["grad_norm/total"] == pytest.approx(expected, rel=1e-5)
