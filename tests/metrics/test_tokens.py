"""Tokens and throughput."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from internal_metrics import Monitor
from internal_metrics.hooks.batch import Batch
from internal_metrics.hooks.events import BlockEvent

from ..reference import mismatches
from ..support import build, checkpointed, measure, padded
from ..toys import Nano, tokens


def flops(record):
    return record["scalars"]["throughput/tflops"] * record["scalars"]["throughput/step_seconds"] * 1e12


def test_real_labelled_and_padding():
    batch = padded([5, 3])
    batch["labels"][:, :2] = -100
    expected = {"tokens/step": 8, "tokens/labelled": 4, "tokens/padding_ratio": 0.2, "tokens/est_global_batch": 8}
    assert not mismatches(measure(build("llama"), batch)[0], expected)


def test_the_total_counts_every_step_and_survives_resume():
    model = Nano()
    with Monitor(model, interval=4) as first:
        for _ in range(6):
            with first.step():
                model(tokens(1, 10))
        assert first.latest()["scalars"]["tokens/total"] == 40
        state = first.state_dict()
    for given, total in [(state, 80), ({"step": 6}, None)]:
        with Monitor(model, interval=4) as second:
            second.load_state_dict(given)
            for _ in range(2):
                with second.step():
                    model(tokens(1, 10))
            assert (second.latest()["step"], second.latest()["scalars"].get("tokens/total")) == (8, total)
    assert "checkpoint" in second.coverage()["tokens/total"]


def test_tokens_per_second(monkeypatch):
    model, clock = Nano(), [100.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    with Monitor(model, peak_tflops=1e-3) as monitor, monitor.step():
        for _ in range(4):
            model(tokens(1, 10))
            clock[0] += 0.5
    scalars = monitor.latest()["scalars"]
    assert (scalars["throughput/tokens_per_second"], scalars["throughput/step_seconds"]) == (20, 2)
    assert scalars["throughput/mfu"] == pytest.approx(scalars["throughput/tflops"] * 1e3)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "deepseek_v3", "bart", "t5"])
@pytest.mark.parametrize("frozen", [False, True])
def test_flops_match_torchs_count_of_the_eager_model(name, frozen):
    model, batch = build(name, "eager"), padded([12, 12])
    model.config._experts_implementation = "eager"
    if model.config.is_encoder_decoder:
        batch["labels"] = batch["labels"][:, :7].contiguous()
    for parameter_name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and ".1." in parameter_name))
    with FlopCounterMode(display=False) as counter:
        model(**batch).loss.backward()
    counted = sum(counter.get_flop_counts()["Global"].values())
    counted -= sum(sum(ops.values()) for key, ops in counter.get_flop_counts().items() if key.endswith("rotary_emb"))
    assert flops(measure(model, batch)[0]) == pytest.approx(counted, rel=1e-9)


def test_flops_leave_out_padding_and_recomputation_but_not_unwatched_layers():
    model = build("mixtral")
    exact = sum(flops(measure(model, padded([length]))[0]) for length in (9, 4))
    record, _ = measure(checkpointed(model, False), padded([9, 4]), include="model.layers.0")
    assert flops(record) == pytest.approx(exact)


def on_gpus(monkeypatch, *gpus, **fields):
    """A step whose two blocks report from these (name, multiprocessors), as under device_map or DataParallel."""
    properties = [SimpleNamespace(name=name, multi_processor_count=count) for name, count in gpus]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties[device.index])
    with (
        Monitor(model := Nano(), preset="light", throughput=True, nonfinite=False, strict=True, **fields) as monitor,
        monitor.step(),
    ):
        model(tokens(1, 10))
        for index in range(2):
            output = SimpleNamespace(device=torch.device("cuda", index % len(gpus)), shape=(1, 10, 32))
            monitor._run.parts.collector.observe(
                BlockEvent(f"transformer.h.{index}", Batch(is_training=True), output, None)
            )
    return monitor.latest(), monitor.coverage()


def test_one_process_with_several_gpus(monkeypatch):
    a100, l4 = ("NVIDIA A100-SXM4-80GB", 108), ("NVIDIA L4", 58)
    work = flops(on_gpus(monkeypatch, a100)[0])
    for fields, peak in [({}, 312 + 121), ({"peak_tflops": 50}, 100)]:
        record, _ = on_gpus(monkeypatch, a100, l4, **fields)
        seconds = record["scalars"]["throughput/step_seconds"]
        assert flops(record) == pytest.approx(work / 2)
        assert record["scalars"]["throughput/mfu"] * seconds * peak * 1e12 == pytest.approx(work)


def test_mfu_is_absent_if_one_gpu_is_unknown(monkeypatch):
    _, coverage = on_gpus(monkeypatch, ("NVIDIA L4", 58), ("NVIDIA A30 MIG 1g.6gb", 14))
    assert coverage["throughput/tflops"] is None
    assert "MIG slice" in coverage["throughput/mfu"]
