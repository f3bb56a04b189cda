"""On a stand-in GPU, with full-size layers: no wait, no stray tensor, nothing of size n², few launches."""

import functools

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

from internal_metrics import Metric, Monitor, attention
from internal_metrics.engines.fsdp import Fsdp2

from . import flash_double, kernel_doubles
from .meta_gpu import MODEL, Meter, sdpa_kernel, transformers_on_a_gpu
from .support import build
from .support import padded as padded_batch
from .toys import Nano, OneLayer

LENGTH = 32_768


def full_size(kind, layers):
    """Llama-3-8B's layers, or Qwen3-30B-A3B's."""
    pytest.importorskip("transformers", "5", reason="transformers 4 cannot run its models on the meta device")
    shared = {"num_hidden_layers": layers, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 4096}
    if kind == "dense":
        config = LlamaConfig(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, **shared)
    else:
        config = Qwen3MoeConfig(hidden_size=2048, num_key_value_heads=4, num_experts=128, **shared)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def meter_steps(model, step, **settings):
    """The meters of a sampled step and of another."""
    meters = [Meter(), Meter()]
    with Monitor(model, strict=True, **settings) as monitor:
        for meter in meters:
            model.zero_grad()
            with meter, monitor.step():
                step()
    return meters


def train(kind, padded, kernel="cudnn", layers=1, **settings):
    model, tokens = full_size(kind, layers), torch.zeros(1, LENGTH, dtype=torch.long, device="meta")
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False, "attention_mask": tokens if padded else None}
    with sdpa_kernel(kernel), transformers_on_a_gpu(padded):
        return meter_steps(model, lambda: model(**batch).loss.backward(), **settings)


def assert_fit_for_a_gpu(meters, length=LENGTH):
    assert meters[0].own.operations
    for meter in meters:
        assert (meter.waits, meter.wrong_devices) == ([], [])
        assert meter.largest <= length**2 // 8
        assert not meter.operators["bmm"]  # float32 tiles


@pytest.mark.filterwarnings("error:internal-metrics")
@pytest.mark.parametrize("preset", ["light", "standard", "full"])
@pytest.mark.parametrize("padded", [False, True], ids=["plain", "padded"])
@pytest.mark.parametrize(("kind", "kernel"), [("dense", "cudnn"), ("dense", "flash"), ("moe", "efficient")])
def test_sdpa(kind, kernel, padded, preset):
    assert_fit_for_a_gpu(train(kind, padded, kernel, preset=preset))


@pytest.mark.parametrize(("kind", "most"), [("dense", 16), ("moe", 33)])
def test_operations_a_layer(kind, most):
    """At the depth of `benchmarks/gpu_model.py`, since those that serve the whole model count too."""
    model, tokens = full_size(kind, 32), torch.zeros(2, 4096, dtype=torch.long, device="meta")
    with sdpa_kernel("cudnn"), transformers_on_a_gpu(padded=False):
        meters = meter_steps(model, lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward())
    sampled, idle = (meter.own.operations / 32 for meter in meters)
    assert idle <= 4 < sampled <= most


def test_the_models_own_operations_are_unchanged():
    model, tokens = full_size("moe", 1), torch.zeros(2, 64, dtype=torch.long, device="meta")

    def step():
        model(input_ids=tokens, attention_mask=tokens, labels=tokens, use_cache=False).loss.backward()

    with sdpa_kernel("cudnn"), transformers_on_a_gpu(padded=True):
        with Meter() as bare:
            step()
        assert [meter.costs[MODEL] for meter in meter_steps(model, step)] == [bare.costs[MODEL]] * 2


def one_layer(function, shape, **settings):
    model = OneLayer(function)
    model.weight = torch.nn.Parameter(torch.empty(4, device="meta"))
    q = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    return meter_steps(model, lambda: model(q, q, q), **settings)


@pytest.mark.filterwarnings("error:internal-metrics")
@pytest.mark.parametrize("preset", ["light", "standard", "full"])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_flash_attn(packed, preset):
    flash_double.package(2)
    cu = torch.empty(9, dtype=torch.int32, device="meta")
    longest = cu[0]  # as transformers passes it

    def function(q, k, v):
        if packed:
            return torch.ops.flash_attn._flash_attn_varlen_forward(
                q[0], k[0], v[0], cu, cu, longest, longest, 0, 1, True
            )
        return torch.ops.flash_attn._flash_attn_forward(q, k, v, 0.0, 0.1, True, 4096, -1, 0.0, None, False)

    assert_fit_for_a_gpu(one_layer(function, (1, LENGTH, 8, 128), preset=preset))


@pytest.mark.filterwarnings("error:internal-metrics")
@pytest.mark.parametrize("preset", ["light", "standard", "full"])
@pytest.mark.parametrize("mask", ["causal", "padding_causal"])
def test_transformer_engine(mask, preset):
    cu = torch.empty(2, dtype=torch.int32, device="meta")

    def function(q, k, v):
        return kernel_doubles.dot_product_attention(q, k, v, "bshd", mask, cu, LENGTH)

    with kernel_doubles.transformer_engine():
        assert_fit_for_a_gpu(one_layer(function, (1, LENGTH, 8, 128), preset=preset))


@pytest.mark.filterwarnings("error:internal-metrics")
@pytest.mark.parametrize("kernel", ["cudnn", "efficient"])
@pytest.mark.parametrize("shape", [(1, 1, LENGTH, LENGTH), (1, 8, 1, LENGTH)], ids=["square", "keys"])
def test_a_mask_of_floats(shape, kernel):
    mask = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    attend = functools.partial(F.scaled_dot_product_attention, attn_mask=mask)
    with sdpa_kernel(kernel):
        assert_fit_for_a_gpu(one_layer(attend, (1, 8, LENGTH, 128), preset="full"))


@pytest.mark.parametrize(("heads", "dtype"), [(8, torch.bfloat16), (1, torch.float16)])
def test_tiles_are_never_silent(heads, dtype):
    bias = torch.empty(1, heads, 256, 256, dtype=dtype, device="meta")
    with sdpa_kernel("cudnn"), pytest.warns(UserWarning, match="float32 tiles") as caught:
        one_layer(lambda *qkv: attention(*qkv, attn_mask=bias)["output"], (1, 8, 256, 64), interval=1)
    assert len(caught) == 1


def moved(values, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


class Fetching(TorchFunctionMode):
    """As under offload, weights and their gradients stay on the CPU, and each layer computes on the device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        call = args, kwargs or {}
        args, kwargs = moved(call, "meta") if func in (F.linear, F.embedding, F.layer_norm) else call
        return func(*args, **kwargs)


@pytest.mark.parametrize("engine_says", [torch.device("meta"), None])
def test_offloaded_weights_cause_no_wait_if_the_engine_names_its_device(engine_says, monkeypatch):
    monkeypatch.setattr(Fsdp2, "compute_device", lambda _: engine_says)
    model, batch = Nano(), torch.zeros(2, 8, dtype=torch.long, device="meta")

    def step():
        with Fetching():
            model(batch).sum().backward()

    with sdpa_kernel("cudnn"):
        meters = meter_steps(model, step, preset="full", attn_entropy=False)
    assert [(bool(meter.waits), meter.wrong_devices) for meter in meters] == [(engine_says is None, [])] * 2


def test_a_model_on_two_devices_mixes_no_tensors():
    pytest.importorskip("transformers", "5", reason="transformers 4 cannot run its models on the meta device")
    model = build("qwen3_moe", num_hidden_layers=2, use_cache=False).bfloat16()
    for part in (model.model.layers[1], model.model.norm, model.lm_head):  # as `device_map` arranges it
        part.to("meta").register_forward_pre_hook(lambda _, *call: moved(call, "meta"), with_kwargs=True)
    with sdpa_kernel("cudnn"), transformers_on_a_gpu(padded=True):
        meters = meter_steps(model, lambda: model(**padded_batch([12, 5])).loss.backward(), preset="full")
    assert meters[0].own.operations
    assert [meter.wrong_devices for meter in meters] == [[], []]


class Careless(Metric):
    name, sums = "careless", ("x",)

    def __init__(self, update):
        self.function = update

    def update(self, values):
        return {"x": self.function(values)}

    def compute(self, totals):
        return totals["x"]


@pytest.mark.parametrize(
    ("update", "fault"),
    [
        (lambda values: values.sum(1), None),
        (lambda values: values.sum(1) * values.max().item(), "waits"),
        (lambda values: values.sum(1).cpu(), "waits"),
        (lambda values: values.sum(1)[torch.arange(len(values))], "wrong_devices"),
    ],
)
def test_a_users_metric_adds_no_wait_and_the_meter_finds_one_that_does(update, fault):
    meter = train("dense", padded=True, preset="light", metrics=[Careless(update)])[0]
    assert [name for name in ("waits", "wrong_devices") if getattr(meter, name)] == ([fault] if fault else [])
