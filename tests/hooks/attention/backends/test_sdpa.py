"""`scaled_dot_product_attention`, on each of its kernels."""

from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from internal_metrics.compat import dispatch
from internal_metrics.hooks.attention import passes, softmax
from tests import kernel_doubles
from tests.reference import mismatches

from ..support import distance, expect, qkv, run, ungrouped


@pytest.mark.filterwarnings("ignore:.*float32 tiles")
@pytest.mark.parametrize("path", ["fused", "second pass", "math"])
@pytest.mark.parametrize("form", ["full", "causal", "mask", "bias", "cross"])
def test_sdpa(path, form, monkeypatch):
    if path == "second pass":  # what a GPU does
        monkeypatch.setattr(softmax, "prefers_tiles", lambda q: False)
    q, k, v = qkv(keys=70 if form == "cross" else 150)
    window = (distance() >= 0) & (distance() < 20) & (torch.arange(150) != 5)[:, None]  # query 5 has no keys
    bias = torch.randn(4, 150, 150)
    options, expected = {
        "causal": ({"is_causal": True}, {"visible": distance() >= 0}),
        "mask": ({"attn_mask": window}, {"visible": window}),
        "bias": ({"attn_mask": bias[None]}, {"bias": bias}),
    }.get(form, ({}, {}))
    with sdpa_kernel(SDPBackend.MATH if path == "math" else SDPBackend.FLASH_ATTENTION):
        record = run(lambda *args: F.scaled_dot_product_attention(*args, enable_gqa=True, **options), q, k, v)
    assert not mismatches(record, expect(q, k, **expected))


@pytest.mark.parametrize("second_pass", [False, True])
def test_huge_logits(second_pass, monkeypatch):
    monkeypatch.setattr(softmax, "prefers_tiles", lambda q: not second_pass)
    q, k, v = qkv(size=300.0)
    record = run(lambda *args: F.scaled_dot_product_attention(*args, enable_gqa=True), q, k, v)
    assert not mismatches(record, {tag: value for tag, value in expect(q, k).items() if "max" in tag})


class Operators(TorchDispatchMode):
    """Below `unobserved()` no mode looks, so the test turns that off."""

    def __init__(self):
        super().__init__()
        self.kernels, self.largest = 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.kernels += "attention" in str(func)
        self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize(
    ("preset", "by_passes", "kernels"), [("light", True, 1), ("full", True, 3), ("full", False, 1)]
)
def test_the_lse_is_the_kernels_own_and_nothing_is_quadratic(preset, by_passes, kernels, monkeypatch):
    monkeypatch.setattr(softmax, "prefers_tiles", lambda q: not by_passes)
    monkeypatch.setattr(dispatch, "_set_dispatch_modes", lambda *_: None)
    q, k, v = qkv(2048, 2048, rows=1)
    with Operators() as seen:
        record = run(
            lambda *args: F.scaled_dot_product_attention(*args, is_causal=True, enable_gqa=True), q, k, v, preset=preset
        )
    assert "attn_max_lse/attn" in record["scalars"]
    assert seen.kernels == kernels
    assert seen.largest <= 4 * 64 * 2048  # 64 rows of each head


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("form", ["causal", "mask", "bias"])
@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_cuda_kernels(kernel, form, grad, way):
    (q, k, v), bias = qkv(37, 37, grad=grad), torch.randn(1, 4, 37, 37)
    window = (distance(37, 37) > 0) & (distance(37, 37) < 9)
    options, expected = {
        "causal": ({"is_causal": True}, {"visible": distance(37, 37) >= 0}),
        "mask": ({"attn_mask": window}, {"visible": window}),
        "bias": ({"attn_mask": bias}, {"bias": bias}),
    }[form]
    with kernel_doubles.sdpa_as_on_a_gpu(), sdpa_kernel(getattr(SDPBackend, kernel)):
        record = run(lambda q, k, v: F.scaled_dot_product_attention(q, *ungrouped(k, v), **options), q, k, v)
    assert not mismatches(record, expect(q, k, **expected))


@pytest.mark.filterwarnings("error:.*float32 tiles")
@pytest.mark.parametrize("width", [128, 96])
def test_every_pass_of_cudnn_has_the_models_shapes_and_so_its_plan(width, monkeypatch):
    monkeypatch.setattr(softmax, "prefers_tiles", lambda q: False)
    monkeypatch.setattr(kernel_doubles, "attend", attend := mock.Mock(wraps=kernel_doubles.attend))
    q, k, v = qkv(37, 37, dims=(width, width))
    with kernel_doubles.sdpa_as_on_a_gpu(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        record = run(lambda *args: F.scaled_dot_product_attention(*args, is_causal=True, enable_gqa=True), q, k, v)
    assert not mismatches(record, expect(q, k, distance(37, 37) >= 0))
    assert [call.args[2].shape[-1] for call in attend.call_args_list] == [width] * 3


@pytest.mark.filterwarnings("error:.*float32 tiles")
@pytest.mark.parametrize("rows", ["all", "one"])
def test_a_mask_for_cudnn_is_sharpened_in_chunks_on_the_efficient_kernel(rows, monkeypatch):
    monkeypatch.setattr(softmax, "prefers_tiles", lambda q: False)
    monkeypatch.setattr(passes, "_MASK_ELEMENTS", 2 * 10 * 37)
    chunks = mock.Mock(wraps=passes.efficient_attention_lse)
    monkeypatch.setattr(passes, "efficient_attention_lse", chunks)
    q, k, v = qkv(37, 37)
    mask = torch.arange(37) >= torch.tensor([20, 30])[:, None, None, None]
    mask = mask & (distance(37, 37) >= 0) if rows == "all" else mask
    with kernel_doubles.sdpa_as_on_a_gpu():
        record = run(lambda *args: F.scaled_dot_product_attention(*args, mask, enable_gqa=True), q, k, v)
    assert not mismatches(record, expect(q, k, mask))
    assert chunks.call_count == (4 if rows == "all" else 1)


def float_mask(form):
    """For two rows of 37 tokens, the first with padding, which leaves its first queries without a key."""
    real = torch.arange(37) >= torch.tensor([9, 0])[:, None, None, None]
    visible = real if form == "keys" else real & (distance(37, 37) >= 0)
    bias = torch.zeros(2, 4 if form == "keys" else 1, *visible.shape[2:])  # torch's own layer repeats it for each head
    bias += torch.randn(bias.shape, generator=torch.Generator().manual_seed(0)) * 3 + 50 if form == "bias" else 0
    return bias.masked_fill(~visible, torch.finfo().min if form == "least" else -torch.inf), visible, bias


@pytest.mark.filterwarnings("error:.*float32 tiles")
@pytest.mark.parametrize("form", ["infinite", "least", "keys", "bias"])
@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_a_mask_of_floats_takes_fused_passes(kernel, form, monkeypatch):
    monkeypatch.setattr(softmax, "prefers_tiles", lambda q: False)
    monkeypatch.setattr(passes, "_MASK_ELEMENTS", 2 * 10 * 37)
    (q, k, v), (mask, visible, bias) = qkv(37, 37), float_mask(form)
    with kernel_doubles.sdpa_as_on_a_gpu(), sdpa_kernel(getattr(SDPBackend, kernel)):
        record = run(lambda q, k, v: F.scaled_dot_product_attention(q, *ungrouped(k, v), mask), q, k, v)
    assert not mismatches(record, expect(q, k, visible, bias))


@pytest.mark.filterwarnings("error:.*float32 tiles")
def test_a_mask_of_floats_inside_a_graph(monkeypatch):
    monkeypatch.setattr(softmax, "prefers_tiles", lambda q: False)
    kernel_doubles.register()
    (q, k, v), (mask, visible, _) = qkv(37, 37), float_mask("infinite")
    record = run(lambda *args: F.scaled_dot_product_attention(*args, mask, enable_gqa=True), q, k, v, compiled=True)
    assert not mismatches(record, expect(q, k, visible))


def test_a_nan_in_a_mask_of_floats_is_reported(way):
    mask = float_mask("keys")[0]
    mask[1, 2, 0, 5] = torch.nan
    with kernel_doubles.sdpa_as_on_a_gpu():
        record = run(lambda *args: F.scaled_dot_product_attention(*args, mask, enable_gqa=True), *qkv(37, 37))
    for family in ("attn_max_lse", "attn_max_logits", "attn_entropy"):
        assert torch.tensor(record["vectors"][f"{family}_by_head/attn"]).isnan().tolist() == [False, False, True, False]


@pytest.mark.parametrize("lengths", [(5, 30), (30, 5)], ids=["all have keys", "the first have none"])
def test_the_flash_kernel_aligns_a_causal_mask_with_the_last_key(lengths, way):
    kernel_doubles.register()
    q, k, v = qkv(*lengths)
    record = run(lambda *args: torch.ops.aten._scaled_dot_product_flash_attention(*args, 0.0, True)[0], q, k, v)
    assert not mismatches(record, expect(q, k, distance(*lengths) >= 0))
