"""Model FLOPs are those of what ran and of what backward reached, as torch's own counter has them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from internal_metrics import Monitor
from internal_metrics.hooks.attention import softmax

from .. import flash_double
from ..support import hook_count
from ..toys import BareMoe, Block, Mixer, OneLayer, tokens

WIDTH = 16


def monitored(model, step, **settings):
    """A step's FLOPs, or the reason why they are absent."""
    model.zero_grad()
    with Monitor(model, preset="light", throughput=True, strict=True, **settings) as monitor, monitor.step():
        step()
    scalars = monitor.latest()["scalars"]
    if "throughput/tflops" not in scalars:
        return monitor.coverage()["throughput/tflops"]
    return scalars["throughput/tflops"] * scalars["throughput/step_seconds"] * 1e12


def counted(step):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def backward(model, *inputs, **named):
    return lambda: model(*inputs, **named).square().mean().backward()


def block(mlp=None):
    return Block(WIDTH, Mixer(WIDTH, 2), mlp or nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)))


class Stack(nn.Module):
    """`run(self, x)` is its forward pass after the embedding."""

    def __init__(self, run=None, layers=3, mlp=lambda: None, **parts):
        super().__init__()
        self.embed, self.run = nn.Embedding(128, WIDTH), run or (lambda self, x: self.lm_head(self.through(x)))
        self.layers = nn.ModuleList(block(mlp()) for _ in range(layers))
        for name, part in ({"lm_head": nn.Linear(WIDTH, 128)} | parts).items():
            setattr(self, name, part)

    def through(self, x, order=None):
        for number in order or range(len(self.layers)):
            x = self.layers[number](x)
        return x

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        return self.run(self, self.embed(input_ids))


class Pair(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.student, self.run = Stack(**parts), run
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, input_ids, attention_mask=None):
        return self.run(self, input_ids, attention_mask)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora_A, self.lora_B = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


class FusedMlp(nn.Module):
    """Hands its layers to a function, which calls neither."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x):
        return apply(self.down, apply(self.up, x))


class PartlyDirect(FusedMlp):
    def __init__(self):
        super().__init__()
        self.for_images = nn.Linear(WIDTH, 64)

    def forward(self, x):
        return F.linear(self.up(x.to(self.for_images.weight.dtype)), self.down.weight)


def apply(layer, x):
    return F.linear(x, layer.weight)


def without_gradients(function, *args):
    with torch.no_grad():
        return function(*args)


def only(model, *names):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in names))
    return model


def lora_on_the_last_layer():
    model = Stack(layers=8)
    model.layers[7].mix.qkv = Lora(model.layers[7].mix.qkv)
    return only(model, "lora_")


def fused(self, x):
    return apply(self.lm_head, self.through(x))


def distilled(self, ids, mask):
    return self.student(ids, mask) - without_gradients(self.teacher, ids, mask)


LANGUAGE_MODELS = {
    "plain": Stack,
    "last layer dropped": lambda: Stack(lambda s, x: s.lm_head(s.through(x, [0, 1]))),
    "looped": lambda: Stack(lambda s, x: s.lm_head(s.through(x, [0, 1, 1, 1, 2, 0]))),
    "lora on the last layer": lora_on_the_last_layer,
    "linear probe": lambda: only(Stack(), "lm_head"),
    "frozen middle": lambda: only(Stack(), "layers.0", "embed"),
    "detached trunk": lambda: Stack(lambda s, x: s.lm_head(s.through(x).detach())),
    "trunk without gradients": lambda: Stack(lambda s, x: s.lm_head(without_gradients(s.through, x))),
    "unused output": lambda: Stack(lambda s, x: (s.through(x, [2]), s.lm_head(s.through(x, [0, 1])))[1]),
    "head on the last token": lambda: Stack(lambda s, x: s.lm_head(s.through(x)[:, -1])),
    "head in chunks": lambda: Stack(lambda s, x: torch.cat([s.lm_head(c) for c in s.through(x).chunk(4, 1)], 1)),
    "fused head": lambda: Stack(fused),
    "frozen fused head": lambda: only(Stack(fused), "layers", "embed"),
    "only a fused head trains": lambda: only(Stack(fused), "lm_head"),
    "unused head": lambda: Stack(lambda s, x: s.through(x)),
    "frozen head beside another": lambda: only(
        Stack(lambda s, x: s.value(s.through(x)), value=nn.Linear(WIDTH, 1)), "layers", "value"
    ),
    "logits from the embedding": lambda: Stack(lambda s, x: s.through(x) @ s.embed.weight.T, lm_head=None),
    "fused mlp": lambda: Stack(mlp=FusedMlp),
    "a weight used directly, and one skipped": lambda: only(Stack(mlp=PartlyDirect), "embed"),
    "weight norm": lambda: Stack(mlp=lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))),
    "experts": lambda: Stack(mlp=lambda: BareMoe(WIDTH)),
    "frozen experts below": lambda: only(Stack(mlp=lambda: BareMoe(WIDTH)), "layers.2", "lm_head"),
    "only the experts train": lambda: only(Stack(mlp=lambda: BareMoe(WIDTH)), "experts"),
    "idle copy": lambda: Pair(lambda s, ids, mask: s.student(ids)),
    "idle copy and a fused head": lambda: Pair(lambda s, ids, mask: s.student(ids)),
    "teacher": lambda: Pair(distilled),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_models(name):
    model = LANGUAGE_MODELS[name]()
    if name == "idle copy and a fused head":
        model.student.run = fused
    step = backward(model, tokens())
    assert monitored(model, step) == pytest.approx(counted(step), rel=1e-9)
    assert not hook_count(model)


class DitBlock(nn.Module):
    """A modulation for each sample, and attention over a stream of patches joined with one of text."""

    def __init__(self):
        super().__init__()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))
        self.mix, self.image, self.text = Mixer(WIDTH, 2), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, patches, text, time):
        joint = self.mix(torch.cat([text, patches], 1)) * self.modulation(time)[:, None, :WIDTH]
        return self.image(joint[:, text.shape[1] :]), self.text(joint[:, : text.shape[1]])


class Dit(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch, self.time = nn.Conv2d(3, WIDTH, 2, 2), nn.Linear(1, WIDTH)
        self.text, self.out = nn.Parameter(torch.randn(1, 5, WIDTH)), nn.Linear(WIDTH, 12)
        self.blocks = nn.ModuleList(DitBlock() for _ in range(2))

    def forward(self, image):
        x, time = self.patch(image).flatten(2).mT, self.time(image[:, 0, 0, :1])
        text = self.text.expand(len(x), -1, -1)
        for layer in self.blocks:
            x, text = layer(x, text, time)
        return self.out(x)


def unet():
    down = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3, padding=1))
    return nn.Sequential(down, nn.Sequential(nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(4, 3, 1)))


@pytest.mark.filterwarnings("ignore:internal-metrics. found no attention")
@pytest.mark.parametrize("build", [Dit, unet])
def test_models_without_tokens(build):
    model = build()
    step = backward(model, torch.randn(2, 3, 8, 8))
    assert monitored(model, step) == pytest.approx(counted(step), rel=1e-9)


def test_torchs_own_decoder_with_a_longer_memory():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, 2, 32, 0.0, batch_first=True), 2)
    step = backward(model, torch.randn(2, 3, WIDTH, requires_grad=True), torch.randn(2, 11, WIDTH, requires_grad=True))
    assert monitored(model, step) == pytest.approx(counted(step), rel=1e-9)


def test_a_probe_on_a_trunk_that_the_loop_calls_without_gradients():
    model = nn.ModuleDict({"trunk": Stack(lambda s, x: s.through(x), lm_head=None), "probe": nn.Linear(WIDTH, 3)})

    def step():
        model["probe"](without_gradients(model["trunk"], tokens())[:, 0]).sum().backward()

    assert monitored(model, step) == pytest.approx(counted(step), rel=1e-9)


def test_a_pass_of_the_whole_model_without_gradients_does_not_count():
    model = Stack()
    step = backward(model, tokens())
    assert monitored(model, lambda: (without_gradients(model, tokens()), step())) == pytest.approx(counted(step))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_does_not_count(reentrant):
    model = Stack(mlp=lambda: BareMoe(WIDTH))
    step = backward(model, tokens())
    expected = counted(step)
    model.run = lambda s, x: s.lm_head(checkpoint(s.through, x, use_reentrant=reentrant))
    assert monitored(model, step) == pytest.approx(expected)


def test_a_teachers_padding_does_not_count():
    model = Pair(distilled)
    expected = sum(counted(backward(model, tokens(1, length))) for length in (8, 3))
    mask = (torch.arange(8) < torch.tensor([[8], [3]])).long()
    assert monitored(model, backward(model, tokens(), mask)) == pytest.approx(expected)


def test_compiled_with_a_detached_layer_and_a_frozen_one():
    model = Stack(lambda s, x: s.lm_head(s.layers[1](s.layers[0](x).detach())), layers=2)
    model.layers[1].mlp.requires_grad_(False)
    expected = counted(backward(model, tokens()))
    torch._dynamo.reset()
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert monitored(model, backward(run, tokens())) == pytest.approx(expected)


class StackedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(4, WIDTH, WIDTH))

    def forward(self, x):
        return x @ self.weights[0]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Stack(mlp=StackedExperts), "layers.0.mlp took and gave"),
        (lambda: Pair(distilled, mlp=lambda: BareMoe(WIDTH)), "teacher.layers.0.mlp.gate ran without gradients"),
    ],
)
def test_unknown_work_leaves_the_figure_absent(build, reason):
    model = build()
    assert reason in monitored(model, backward(model, tokens()))


def test_a_head_that_is_tied_by_hand_inside_the_loss_leaves_the_figure_absent():
    class Tied(Stack):
        def forward(self, input_ids):
            return (self.through(self.embed(input_ids)) @ self.embed.weight.T).logsumexp(-1).mean()

    model = Tied(lm_head=None)
    assert "the weight of embed" in monitored(model, backward(model, tokens()))


def test_each_backward_pass_through_one_graph_counts():
    model = Stack(mlp=lambda: BareMoe(WIDTH))

    def step():
        output = model(tokens())
        output.mean().backward(retain_graph=True)
        output.square().mean().backward()

    assert monitored(model, step) == pytest.approx(counted(step))


@pytest.mark.usefixtures("nothing_has_compiled")
def test_routed_experts_get_no_hooks_and_other_layers_only_on_sampled_steps():
    model, hooks = Stack(mlp=lambda: BareMoe(WIDTH)), []
    with Monitor(model, interval=5, preset="light", throughput=True) as monitor:
        for _ in range(2):
            with monitor.step():
                hooks.append([hook_count(model.layers[0].mix.qkv), hook_count(model.layers[0].mlp.experts)])
    assert hooks == [[1, 0], [0, 0]]


def band(length, window, causal):
    gap = torch.arange(length)[:, None] - torch.arange(length)
    return (gap >= 0) & (gap < window) if causal else gap.abs() <= window // 2


def by_hand(q, k, v, mask):
    return (q @ k.mT).masked_fill(~mask, torch.finfo(q.dtype).min).softmax(-1) @ v


def flash(q, k, v, window, causal, **_):
    sides = (window - 1, 0) if causal else (window // 2, window // 2)
    parts = (part.transpose(1, 2) for part in (q, k, v))
    return flash_double.package(2).flash_attn_func(*parts, causal=causal, window_size=sides).transpose(1, 2)


KERNELS = {
    "boolean": lambda q, k, v, mask, **_: F.scaled_dot_product_attention(q, k, v, mask),
    "bias": lambda q, k, v, mask, **_: F.scaled_dot_product_attention(q, k, v, mask.float().log()),
    "by hand": lambda q, k, v, mask, **_: by_hand(q, k, v, mask),
    "flash": flash,
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("layout", ["plain", "padded", "packed"])
def test_a_query_counts_only_the_keys_of_its_window(kernel, causal, layout):
    length, window, given = 24, 5, {}
    mask, documents = band(length, window, causal), [length, length]
    if layout == "padded":
        documents, given = [3, 20], {"attention_mask": torch.arange(length) < torch.tensor([[3], [20]])}
        mask = (mask & given["attention_mask"][:, None, None]) | torch.eye(length, dtype=torch.bool)
    elif layout == "packed":
        documents, given = [21, 3] * 2, {"position_ids": torch.arange(length)[None] % 21}
        mask = mask & torch.block_diag(torch.ones(21, 21), torch.ones(3, 3)).bool()

    class WindowAttention(Mixer):
        def forward(self, x):
            mixed = KERNELS[kernel](*self.split(x), mask=mask, window=window, causal=causal)
            return self.proj(mixed.transpose(1, 2).flatten(2))

    model = Stack()
    for layer in model.layers:
        layer.mix = WindowAttention(WIDTH, 2)
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    pairs = sum(size * min(size, window) for size in documents)
    expected = 6 * weights * sum(documents) + 3 * 12 * WIDTH * pairs
    assert monitored(model, backward(model, tokens(2, length), **given)) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("fused", "keys"), [(False, 32), (True, 32 + 16)])
def test_flex_attention_counts_its_window_or_on_a_gpu_the_blocks_that_it_visits(fused, keys, monkeypatch):
    monkeypatch.setattr(softmax, "prefers_tiles", lambda q: not fused)
    torch._dynamo.reset()
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 32), None, None, 128, 128, "cpu", BLOCK_SIZE=16)
    model, q = OneLayer(lambda *qkv: flex_attention(*qkv, block_mask=mask)), torch.randn(1, 2, 128, 16)
    assert monitored(model, lambda: model(q, q, q, input_ids=tokens(1, 128))) == pytest.approx(4 * 32 * 128 * keys)
