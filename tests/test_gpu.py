"""`pytest -m gpu`: whole models on a real device. The attention kernels are in `hooks/attention/test_gpu.py`."""

import copy

import pytest
import torch
from transformers import Trainer

from internal_metrics import InternalMetricsCallback, Monitor, check_cache, compare, profile

from . import zoo
from .gpu import DEVICE, never_waiting, on_gpu
from .integrations import data
from .reference import mismatches, without_noise
from .support import ListSink, build, measure, padded, values
from .toys import Nano, tokens

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_gradients_are_bit_identical(name):
    model, batch = build(name, attention_dropout=0.1).cuda().bfloat16(), on_gpu(padded([40, 13]))
    bare = copy.deepcopy(model)
    torch.manual_seed(0)
    bare(**batch).loss.backward()
    torch.manual_seed(0)
    measure(model, batch)
    assert torch.equal(model.lm_head.weight.grad, bare.lm_head.weight.grad)  # the others pass through atomic adds


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("settings", [{"preset": "full"}, {"rescue": True}], ids=str)
def test_the_training_thread_never_waits_for_the_device(name, settings):
    model, batch = build(name).to(DEVICE).bfloat16(), on_gpu(padded([40, 13]))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with Monitor(model, optimizer=optimizer, strict=True, interval=2, **settings) as monitor, never_waiting():
        for _ in range(35):
            with monitor.step():
                loss = model(**batch).loss
                loss.backward()
                monitor.log("twice the loss", 2 * loss)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    assert monitor.latest()["scalars"]["throughput/step_seconds"] > 0


@pytest.mark.parametrize("name", sorted(zoo.MOE + zoo.DENSE))
def test_every_value_is_the_cpus(name):
    """`test_models.py` holds the CPU's against float64."""
    try:
        model, batch = without_noise(build(name)), zoo.batch(name, pad=5)
        copy.deepcopy(model).to(DEVICE)(**on_gpu(batch)).loss.backward()
    except Exception as error:
        pytest.skip(f"the bare model does not run here: {error!r}")
    found = measure(copy.deepcopy(model).to(DEVICE), on_gpu(batch))[0]
    expected = values(measure(model, batch)[0], without=("throughput/", "alerts/", "memory/"))
    assert expected["tokens/total"]
    assert not mismatches(found, expected, 1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_trainer(tmp_path, precision):
    options = {"use_cpu": DEVICE.type == "cpu", precision: True, "max_steps": 30, "logging_steps": 1}
    arguments, sink = data.arguments(tmp_path, **options), ListSink()
    callback = InternalMetricsCallback(sinks=[sink], strict=True, rescue=True)
    trainer = Trainer(data.new_model("llama"), arguments, train_dataset=data.examples(400), callbacks=[callback])
    trainer.train()
    for name in ("loss", "grad_norm"):
        ours = [value for record in sink.records for value in record["history"][name]]
        assert ours == pytest.approx([one[name] for one in trainer.state.log_history if name in one], rel=1e-3)
    assert not [one for record in sink.records for one in record["actions"]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_generation(dtype):
    model, ids = build("llama").eval().to(dtype), padded([24, 24])["input_ids"]

    def flops(model):
        with profile(model) as found:
            model.generate(ids.to(model.device), max_new_tokens=4, min_new_tokens=4, do_sample=False)
        assert not found.uncounted
        return found.flops

    assert flops(model) == flops(model.to(DEVICE))
    assert check_cache(model, ids.to(DEVICE)).ok
    rough = copy.deepcopy(model)
    rough.model.layers[1].mlp.down_proj.weight.data.mul_(40).round_().div_(40)
    assert compare(model, rough, {"input_ids": ids.to(DEVICE)}).worst_layer.startswith("model.layers.1.mlp")


def test_a_step_replayed_from_a_cuda_graph():
    model, idx = Nano().cuda(), tokens().cuda()
    optimizer, stream, graph = torch.optim.SGD(model.parameters(), 0.01), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.device("cuda"), Monitor(model, optimizer=optimizer, interval=3, strict=True) as monitor:
        with torch.cuda.stream(stream), monitor.step():
            model(idx).square().mean().backward()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):  # while the first record may still be on its way
            model(idx).square().mean().backward()

        def replay():
            with monitor.step():
                graph.replay()
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
                optimizer.step()
            return norm.item()

        with pytest.warns(UserWarning, match="CUDA graph"):
            norms = [replay(), replay()]
    assert monitor.latest()["history"]["grad_norm"] == pytest.approx(norms, rel=1e-4)
    assert "tokens/total" not in monitor.latest()["scalars"]


def test_inductors_cuda_graphs_stay_whole_on_steps_that_are_not_sampled():
    model, batch = build("llama", num_hidden_layers=3, use_cache=False).cuda(), on_gpu(padded([40, 13]))
    expected = values(measure(copy.deepcopy(model), batch, preset="standard")[0])
    run = torch.compile(lambda **batch: model(**batch).loss, mode="reduce-overhead", fullgraph=True)
    with Monitor(model, interval=6, strict=True) as monitor:

        def step():
            model.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            with monitor.step():
                run(**batch).backward()

        for _ in range(16):
            step()
        with torch.profiler.profile() as seen:
            step()
        step()
    assert 2 <= sum(event.name == "cudaGraphLaunch" for event in seen.events()) <= 3  # forward and backward
    assert not mismatches(monitor.latest(), expected | {"tokens/total": 18 * 53}, 1e-2)
