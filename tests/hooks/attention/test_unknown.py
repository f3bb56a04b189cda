"""A kernel that we cannot read gets one warning and costs the FLOPs. Nothing else may."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from internal_metrics import Monitor
from tests import zoo
from tests.support import build, measure
from tests.toys import Mixer, Nano, tokens


@torch.library.custom_op("other_vendor::npu_fusion_attention", mutates_args=())
def operator(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v).contiguous()


operator.register_fake(lambda q, k, v: q.new_empty(q.shape))


def extension(q, k, v):
    """As a C++ extension does, it works where no mode looks."""
    with torch._C.DisableTorchFunction():
        return F.scaled_dot_product_attention(q, k, v)


@torch.compiler.disable
def launch(q, k, v, out):
    with torch._C.DisableTorchFunction():
        out.copy_(F.scaled_dot_product_attention(q, k, v))


def sage(q, k, v):
    """SageAttention's shape: some torch calls, then a Triton kernel that fills an empty tensor."""
    k, out = k - k.mean(2, keepdim=True), torch.empty(q.shape)
    launch(q, k, v, out)
    return out


def recurrence(q, k, v):
    out, state = torch.empty_like(v), 0
    for position in range(q.shape[2]):
        state = state + k[:, :, position] * v[:, :, position]
        out[:, :, position] = q[:, :, position] * state
    return out


def train(kernel, name="MyAttention", compiled=False):
    """Two steps. Gives both records' scalars, the coverage and our warnings."""

    def forward(self, x):
        return self.proj(kernel(*(tensor.detach() for tensor in self.split(x))).transpose(1, 2).flatten(2))

    model, scalars = Nano(mixer=type(name, (Mixer,), {"forward": forward})), []
    torch._dynamo.reset()
    model = torch.compile(model, backend="eager") if compiled else model
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Monitor(model, interval=1, peak_tflops=1, strict=True) as monitor:
            for _ in range(2):
                with monitor.step():
                    model(tokens())
                scalars.append(monitor.latest()["scalars"])
    return (
        scalars,
        monitor.coverage(),
        [str(item.message) for item in caught if "internal-metrics" in str(item.message)],
    )


@pytest.mark.parametrize(
    ("kernel", "compiled"), [(operator, False), (extension, False), (sage, False), (operator, True), (sage, True)]
)
def test_an_unknown_kernel(kernel, compiled):
    records, coverage, warned = train(kernel, compiled=compiled)
    assert len(warned) == 1
    assert "transformer.h.0.mix (MyAttention) ran an attention kernel that is not known" in warned[0]
    assert "kernel that is not known" in coverage["attn_max_lse/transformer.h.1.mix"]
    assert coverage["throughput/tflops"]
    for scalars in records:
        assert "throughput/tokens_per_second" in scalars
        assert not [tag for tag in scalars if "attn" in tag or tag.endswith(("tflops", "mfu"))]


HARMLESS = {
    "linear attention": (lambda q, k, v: q @ (k.mT @ v), "MyAttention"),
    "a fused linear attention": (operator, "GatedLinearAttention"),
    "a fused state-space layer": (sage, "MambaAttention"),
    "gating": (lambda q, k, v: q.sigmoid() * (k.softmax(2) * v).sum(2, keepdim=True), "MyAttention"),
    "a recurrence": (recurrence, "MyAttention"),
    "views that no mode sees": (lambda q, k, v: q.mT.mT + k.data * torch.fft.fft(v, dim=2).real, "MyAttention"),
}


@pytest.mark.parametrize(("name", "compiled"), [*((name, False) for name in HARMLESS), ("gating", True)])
def test_no_false_alarm(name, compiled):
    records, coverage, warned = train(*HARMLESS[name], compiled)
    assert not [warning for warning in warned if "kernel that is not known" in str(warning)]
    assert "no softmax over keys" in coverage["attn_max_lse/transformer.h.0.mix"]
    assert all("throughput/mfu" in scalars for scalars in records)


@pytest.mark.filterwarnings("error:internal-metrics.*kernel that is not known")
def test_a_fused_norm_in_a_module_that_is_only_named_like_attention():
    class AttentionAdapter(nn.Module):
        def __init__(self, width, heads):
            super().__init__()
            self.proj = nn.Linear(width, width)

        def forward(self, x):
            with torch._C.DisableTorchFunction():
                x = F.layer_norm(x, x.shape[-1:])
            return self.proj(x)

    record, coverage = measure(Nano(mixer=AttentionAdapter), tokens())
    assert "no softmax over keys" in coverage["attn_max_lse/transformer.h.0.mix"]
    assert "throughput/tflops" in record["scalars"]


@pytest.mark.filterwarnings("error:internal-metrics.*kernel that is not known")
@pytest.mark.parametrize("name", ["gemma4_text", "mobilebert", "mra", "neomme", "rwkv"])
def test_families_with_modules_that_only_look_like_attention(name):
    record, coverage = measure(build(name), zoo.batch(name, batch_size=1, length=8, pad=0), backward=False)
    assert any("no softmax over keys" in (reason or "") for reason in coverage.values())
    assert "throughput/tflops" in record["scalars"]
