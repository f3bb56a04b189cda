"""flash-attn 2, 3 and 4, on their CPU double."""

import math

import pytest
import torch
from transformers import AttentionInterface

from internal_metrics.compat.dispatch import AuditMode
from tests import flash_double
from tests.reference import Reference, mismatches
from tests.support import build, measure, packed, padded

from ..support import CU, SAME_DOCUMENT, SINKS, SLOPES, by_token, distance, expect, only, qkv, run

FLASH_FORMS = {
    "causal": ({"causal": True}, lambda d: {"visible": d >= 0}),
    "window": ({"window_size": (9, 3)}, lambda d: {"visible": (d <= 9) & (d >= -3)}),
    "softcap": (
        {"causal": True, "window_size": (40, -1), "softcap": 5.0},
        lambda d: {"visible": (d >= 0) & (d <= 40), "softcap": 5.0},
    ),
    "alibi": ({"alibi_slopes": SLOPES}, lambda d: {"bias": -SLOPES[:, None, None] * d.abs()}),
    "sinks": ({"s_aux": SINKS, "causal": True}, lambda d: {"visible": d >= 0, "sinks": SINKS}),
}
FLASH_CASES = [(version, form) for version in (2, 3, 4, "hub") for form in ("causal", "window", "softcap")]
FLASH_CASES += [(2, "alibi"), (4, "sinks")]


@pytest.mark.parametrize(("version", "form"), FLASH_CASES)
@pytest.mark.parametrize("keys", [150, 120])
def test_flash_dense(version, form, keys, way):
    (options, expected), (q, k, v) = FLASH_FORMS[form], qkv(keys=keys, grad=keys == 150)
    with flash_double.installed(version) as flash:
        original = flash._flash_attn_fwd
        record = run(lambda *args: flash.flash_attn_func(*(t.transpose(1, 2) for t in args), **options), q, k, v)
        assert flash._flash_attn_fwd is original
    assert not mismatches(record, expect(q, k, **expected(distance(150, keys))))


@pytest.mark.parametrize(
    ("version", "form", "padded_lse"), [(*case, old) for case in FLASH_CASES for old in {False, case[0] == 2}]
)
def test_flash_varlen(version, form, padded_lse, way, monkeypatch):
    monkeypatch.setattr(flash_double.settings, "padded_lse", padded_lse)
    monkeypatch.setattr("internal_metrics.hooks.attention.softmax._tile_rows", lambda *_: 32)
    (options, expected), (q, k, v) = FLASH_FORMS[form], qkv(rows=1)
    cu = torch.tensor([0, 30, 31, 100, 150], dtype=torch.int32)
    document = torch.arange(4).repeat_interleave(cu.diff())
    wanted = expected(distance())
    wanted["visible"] = wanted.get("visible", True) & (document[:, None] == document)
    with flash_double.installed(version) as flash:
        record = run(
            lambda *args: flash.flash_attn_varlen_func(
                *(t[0].transpose(0, 1) for t in args), cu, cu, 69, 69, **options
            ),
            q,
            k,
            v,
        )
    assert not mismatches(record, expect(q, k, **wanted))


def test_a_row_without_keys(way):
    q, k = torch.zeros(1, 5, 1, 8), torch.randn(1, 4, 1, 8)
    with flash_double.installed(2) as flash:
        record = run(lambda q, k, v: flash.flash_attn_func(q, k, v, causal=True), q, k, k)
    assert record["scalars"]["attn_max_lse/attn"] == pytest.approx(math.log(4))


@pytest.mark.parametrize("padded_lse", [False, True])
def test_packed_lengths_two_and_three(padded_lse, monkeypatch):
    monkeypatch.setattr(flash_double.settings, "padded_lse", padded_lse)
    q, k, cu = torch.zeros(5, 1, 8), torch.randn(5, 1, 8), torch.tensor([0, 2, 5], dtype=torch.int32)
    with flash_double.installed(2) as flash:
        record = run(lambda q, k, v: flash.flash_attn_varlen_func(q, k, v, cu, cu, 3, 3, causal=True), q, k, k)
    assert record["scalars"]["attn_max_lse/attn"] == pytest.approx(math.log(3))


def test_torch_varlen(way):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    (q, k, v), cu = qkv(rows=1), torch.tensor([0, 50, 150], dtype=torch.int32)
    flash_double.package(2)  # gives the CUDA operator behind it a CPU stand-in

    def function(q, k, v):
        rows = [t[0].repeat_interleave(4 // t.shape[1], 0).transpose(0, 1) for t in (q, k, v)]
        return varlen.varlen_attn(*rows, cu, cu, 100, 100, window_size=(-1, 0))

    second = torch.arange(150) >= 50
    assert not mismatches(run(function, q, k, v), expect(q, k, (distance() >= 0) & (second[:, None] == second)))


@pytest.mark.parametrize(("name", "version"), [("llama", 2), ("gemma2", 3), ("gpt_oss", 4), ("deepseek_v3", "hub")])
@pytest.mark.parametrize(
    "batch", [padded([12, 12]), padded([12, 5], "left"), packed([10, 4])], ids=["dense", "padded", "packed"]
)
def test_flash_through_transformers(name, version, batch, way):
    if name == "gpt_oss" and "position_ids" in batch:
        pytest.skip("its eager masks, and so the reference, know nothing of packing")
    backend = f"flash_attention_{2 if version == 'hub' else version}"
    if backend not in AttentionInterface():
        pytest.skip(f"this transformers has no {backend}")
    model = build(name, "eager", initializer_range=0.1)
    expected = Reference(model).run(batch).tags()
    with flash_double.installed(version):
        model.config._attn_implementation = backend
        record, _ = measure(model, batch)
    assert not mismatches(record, expected)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_max_seqlen_as_a_tensor_is_never_read(version, way):
    class Reads(AuditMode):
        ours = calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += self.depth > 0
            self.ours += self.depth > 0 and func is torch.ops.aten._local_scalar_dense.default
            return func(*args, **(kwargs or {}))

    (q, k, v), longest = qkv(40, 40, rows=1), torch.tensor(25)
    with flash_double.installed(version) as flash, Reads() as reads:
        record = run(
            lambda *args: flash.flash_attn_varlen_func(*by_token(*args, packed=True), CU, CU, longest, longest),
            q,
            k,
            v,
            preset="light",
            attn_logits=True,
            attn_entropy=True,
        )
    assert not mismatches(record, expect(q, k, SAME_DOCUMENT))
    assert reads.calls
    assert not reads.ours


@pytest.mark.parametrize("version", [2, 4])
def test_what_follows_the_last_document_is_left_out(version, way):
    q, k, v = qkv(45, 45, rows=1)
    with flash_double.installed(version) as flash:
        for preset in ("light", "full"):
            record = run(
                lambda *args: flash.flash_attn_varlen_func(*by_token(*args, packed=True), CU, CU, 25, 25),
                q,
                k,
                v,
                preset=preset,
            )
            assert not mismatches(record, only(preset, expect(q[:, :, :40], k[:, :, :40], SAME_DOCUMENT)))
