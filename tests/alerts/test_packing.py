"""`packing_leak` fires when attention really crosses from one packed document to the next, and only then."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from internal_metrics import Monitor
from internal_metrics.hooks.attention import softmax

from .. import flash_double
from ..meta_gpu import Meter, sdpa_kernel
from ..support import build
from ..toys import Mixer, tokens

LENGTH = 12
PACKED = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3]])
CAUSAL = torch.ones(LENGTH, LENGTH).tril().bool()
APART = CAUSAL & torch.block_diag(*(torch.ones(size, size) for size in (5, 3, 4))).bool()


class Attention(Mixer):
    def __init__(self, kernel):
        super().__init__(16, 2)
        self.kernel = kernel

    def forward(self, x):
        return self.proj(self.kernel(*self.split(x)).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, *kernels):
        super().__init__()
        self.embed = nn.Embedding(128, 16)
        self.layers = nn.ModuleList(map(Attention, kernels))

    def forward(self, input_ids, position_ids=None, attention_mask=None, labels=None):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = x + layer(x)
        return x


def sdpa(mask=None, **options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask, **options)


def by_hand(mask, hidden=-torch.inf):
    return lambda q, k, v: (q @ k.mT + torch.where(mask, 0, hidden)).softmax(-1) @ v


def varlen(*boundaries):
    def kernel(*qkv):
        cu = torch.tensor(boundaries, dtype=torch.int32)
        rows = (part[0].transpose(0, 1)[-boundaries[-1] :] for part in qkv)  # left padding is dropped
        mixed = flash_double.package(2).flash_attn_varlen_func(*rows, cu, cu, LENGTH, LENGTH, causal=True)
        return F.pad(mixed.transpose(0, 1), (0, 0, LENGTH - boundaries[-1], 0))[None]

    return kernel


def leaks(model, run=None, steps=1, **batch):
    """The alerts of this kind, and the reason if it could not be checked."""
    batch, alerts = {"input_ids": tokens(1, LENGTH), "position_ids": PACKED} | batch, []
    with Monitor(model, interval=1, strict=True) as monitor:
        for _ in range(steps):
            with monitor.step():
                (model if run is None else run)(**batch)[0].square().mean().backward()
            alerts += [alert for alert in monitor.latest()["alerts"] if alert["kind"] == "packing_leak"]
    return alerts, monitor.coverage()["checks/packing_leak"]


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (sdpa(is_causal=True), "2 of 2 such boundaries, so packed documents see each other. The attention call got"),
        (sdpa(torch.ones(1, 1, 1, LENGTH).bool()), "neither cu_seqlens nor a mask"),
        (sdpa(CAUSAL), "mask does not hide"),
        (sdpa(CAUSAL.float().log()), "mask does not hide"),
        (by_hand(CAUSAL), "mask does not hide"),
        (varlen(0, 12), "cu_seqlens lack"),
        (varlen(0, 5, 12), "1 of 2"),
    ],
)
def test_one_alert_names_the_first_layer_and_the_cause(kernel, words):
    (alert,), unchecked = leaks(Model(kernel, kernel), steps=3)
    assert (alert["layer"], alert["since"], unchecked) == ("layers.0", 1, None)
    assert words in alert["message"]


def test_only_the_layer_that_leaks_is_named():
    (alert,), _ = leaks(Model(sdpa(APART), sdpa(is_causal=True), sdpa(APART)))
    assert alert["layer"] == "layers.1"
    assert "Also" not in alert["message"]


@pytest.mark.parametrize(
    "kernel", [sdpa(APART), sdpa(APART.float().log()), by_hand(APART), by_hand(APART, -1e4), varlen(0, 5, 8, 12)]
)
def test_correct_packing_is_quiet(kernel):
    assert leaks(Model(kernel, kernel)) == ([], None)


@pytest.mark.parametrize(("boundaries", "count"), [((0, 4, 10), 0), ((0, 10), 1)])
def test_a_kernel_that_gets_only_the_real_tokens(boundaries, count):
    positions, mask = torch.tensor([[0, 0, 0, 1, 2, 3, 0, 1, 2, 3, 4, 5]]), (torch.arange(LENGTH) > 1)[None]
    alerts, unchecked = leaks(Model(varlen(*boundaries)), position_ids=positions, attention_mask=mask)
    assert (len(alerts), unchecked) == (count, None)


RESTARTING_FILLER = torch.tensor([[*range(8), *range(4)]])


@pytest.mark.parametrize(
    "batch",
    [
        {"position_ids": None},
        {"position_ids": torch.arange(LENGTH)[None]},
        {"position_ids": torch.tensor([[1, 1, 1, *range(9)]])},
        {"position_ids": torch.tensor([[1, *range(11)]])},
        {"position_ids": torch.tensor([[*range(9), 0, 0, 0]])},
        {"position_ids": torch.tensor([[*range(9), 1, 1, 1]])},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 7, 8]])},
        {"position_ids": PACKED.expand(3, 1, LENGTH)},
        {"position_ids": RESTARTING_FILLER, "attention_mask": (torch.arange(LENGTH) < 8)[None]},
        {"position_ids": RESTARTING_FILLER, "labels": torch.tensor([[5] * 8 + [-100] * 4])},
    ],
)
def test_positions_that_begin_no_document_are_quiet(batch):
    assert leaks(Model(sdpa(is_causal=True)), **batch) == ([], None)


def test_cross_attention_is_quiet_under_any_name():
    assert leaks(Model(sdpa(APART), sdpa())) == ([], None)


def test_keys_that_are_not_the_rows_tokens_give_the_reason():
    alerts, unchecked = leaks(Model(lambda q, k, v: sdpa()(q, k[:, :, :5], v[:, :, :5])))
    assert not alerts
    assert "layers.0 are not the tokens" in unchecked


def test_compiled():
    torch._dynamo.reset()
    model = Model(sdpa(APART), sdpa(CAUSAL))
    (alert,), _ = leaks(model, torch.compile(model, backend="aot_eager", fullgraph=True))
    assert alert["layer"] == "layers.1"


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", [None, torch.ones_like(PACKED)])
def test_transformers_leaks_exactly_when_its_logits_show_it(backend, mask):
    model, ids = build("llama", backend), tokens(1, LENGTH)
    batch = {"input_ids": ids, "position_ids": PACKED, "attention_mask": mask, "use_cache": False}
    differs = not torch.allclose(model(**batch).logits[:, 8:], model(ids[:, 8:]).logits, atol=1e-4)
    assert differs == (mask is not None)
    assert len(leaks(model, **batch)[0]) == differs


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(softmax, "prefers_tiles", lambda q: False)
    document = (PACKED[0] == 0).cumsum(0)

    def flex(mask_mod):
        mask = create_block_mask(mask_mod, None, None, LENGTH, LENGTH, "cpu")
        return lambda *qkv: flex_attention(*(part.detach() for part in qkv), block_mask=mask)

    model = Model(flex(lambda b, h, i, j: (i >= j) & (document[i] == document[j])), flex(lambda b, h, i, j: i >= j))
    torch._dynamo.reset()
    (alert,), _ = leaks(model)
    assert alert["layer"] == "layers.1"


@pytest.mark.filterwarnings("ignore:internal-metrics")  # meta tensors have no values
def test_on_a_stand_in_gpu_nothing_waits_or_is_square():
    length = 4096
    with torch.device("meta"):
        model = Model(*[sdpa(torch.ones(length, length, dtype=torch.bool))] * 2).bfloat16()
        ids = torch.zeros(1, length, dtype=torch.long)
    with Monitor(model, strict=True, attn_lse=False, attn_logits=False) as monitor, sdpa_kernel("cudnn"):
        meter = Meter()
        with meter, monitor.step():
            model(ids, ids, ids, ids).sum().backward()
    assert meter.operators["index_add_"]  # the check has run
    assert (meter.waits, meter.wrong_devices) == ([], [])
    assert meter.largest < length**2 // 8
