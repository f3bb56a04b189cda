"""Several parts of a model on one rank, kernels inside an attention layer, and the root."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from internal_metrics import Monitor
from internal_metrics.hooks.discovery.layers import find_layers

from ...toys import Block, Mixer, tokens


class Stage(nn.Module):
    def __init__(self, layers, embedding=None, head=None):
        super().__init__()
        self.embedding, self.layers, self.head = embedding, nn.ModuleDict(layers), head

    def forward(self, tokens):
        x = tokens if self.embedding is None else self.embedding(tokens)
        for layer in self.layers.values():
            x = layer(x)
        return x if self.head is None else self.head(x)


def tags_of(*parts):
    with Monitor(list(parts), interval=1, strict=True) as monitor:
        with monitor.step():
            for seed in range(2):
                nn.Sequential(*parts)(tokens(seed=seed)).square().mean().backward()
        scalars = monitor.latest()["scalars"]
    scalars["flops"] = scalars["throughput/tflops"] * scalars["throughput/step_seconds"]
    parts[0].zero_grad()
    return {tag: value for tag, value in scalars.items() if not tag.startswith(("throughput/", "checks/"))}


def test_parts_give_the_tags_of_the_whole():
    torch.manual_seed(0)
    embedding, head = nn.Embedding(128, 16), nn.Linear(16, 128)
    first, second = (Block(16, Mixer(16, 2), nn.Linear(16, 16)) for _ in range(2))
    whole = tags_of(Stage({"0": first, "1": second}, embedding, head))
    assert whole["tokens/step"] == 32
    assert tags_of(Stage({"0": first}, embedding), Stage({"1": second}, head=head)) == pytest.approx(whole)


def test_parts_that_number_their_layers_alike_are_refused():
    with pytest.raises(ValueError, match=r"parts have a layer named 'layers\.0'"):
        Monitor([Stage({"0": Mixer(16, 2)}), Stage({"0": Mixer(16, 2)})])


class Kernel(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


class SinkAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads, self.sinks = 2, nn.Parameter(torch.tensor([1.0, 5.0]))
        self.projection, self.inner = nn.Linear(4, 4), Kernel()

    def forward(self, x):
        return self.inner(self.projection(x).unflatten(-1, (2, 2)).transpose(1, 2)).transpose(1, 2).flatten(2)


def test_a_kernel_has_its_parents_sinks():
    torch.manual_seed(0)
    model, x = Stage({"0": nn.Sequential(SinkAttention())}), torch.randn(1, 5, 4)
    with Monitor(model, interval=1, strict=True) as monitor:
        with monitor.step():
            model(x).sum().backward()
        record = monitor.latest()
    q = model.layers["0"][0].projection(x).double().unflatten(-1, (2, 2)).transpose(1, 2)
    expected = torch.logaddexp((q @ q.mT / 2**0.5).logsumexp(-1).amax((0, 2)), torch.tensor([1.0, 5.0]))
    assert record["vectors"]["attn_max_lse_by_head/layers.0.0.inner"] == pytest.approx(expected.tolist(), rel=1e-5)
    assert record["scalars"]["grad_norm/layers.0.0"] > 0


def test_a_root_that_names_a_kernel_is_no_attention_layer():
    class Root(Stage):
        def decode(self, q):
            return F.scaled_dot_product_attention(q, q, q)

    assert list(find_layers(Root({"0": Mixer(16, 2)})).attentions) == ["layers.0"]
