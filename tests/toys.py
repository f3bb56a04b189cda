"""Models as people write them by hand."""

import torch
from torch import nn
from torch.nn import functional as F

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # torch 2.16 has none


class Attend(nn.Module):
    """An attention layer around any function of (q, k, v)."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


class OneLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.attn = Attend(function)

    def forward(self, q, k, v, attention_mask=None, input_ids=None):
        return self.attn(q, k, v)


class Mixer(nn.Module):
    """As in nanoGPT, but with no telling name."""

    def __init__(self, width, heads):
        super().__init__()
        self.n_head, self.qkv, self.proj = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def split(self, x):
        return [part.unflatten(-1, (self.n_head, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1)]

    def forward(self, x):
        return self.proj(F.scaled_dot_product_attention(*self.split(x), is_causal=True).transpose(1, 2).flatten(2))


class BareMoe(nn.Module):
    """The older layout: a linear gate and a list of experts."""

    def __init__(self, width, experts=4, top_k=2):
        super().__init__()
        self.top_k, self.gate = top_k, nn.Linear(width, experts, bias=False)
        self.register_buffer("correction", torch.zeros(experts))
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(experts))

    def forward(self, x):
        flat = x.flatten(0, 1)
        scores = self.gate(flat).softmax(-1)
        chosen = (scores + self.correction).topk(self.top_k).indices
        weights = scores.gather(1, chosen)
        weights = weights / weights.sum(-1, keepdim=True)
        out = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == number)
            out.index_add_(0, token, expert(flat[token]) * weights[token, slot, None])
        self.favourite = scores.topk(1).indices  # as an auxiliary loss would: this routes nothing
        return out.view_as(x)


class Block(nn.Module):
    def __init__(self, width, mixer, mlp):
        super().__init__()
        self.norm, self.mix, self.mlp = nn.LayerNorm(width), mixer, mlp

    def forward(self, x):
        x = x + self.mix(self.norm(x))
        return x + self.mlp(x)


class Nano(nn.Module):
    def __init__(self, layers=2, width=16, heads=2, mixer=Mixer, mlp=None, vocabulary=128):
        super().__init__()
        torch.manual_seed(0)
        mlp = mlp or (lambda width: nn.Sequential(nn.Linear(width, width), nn.GELU()))
        blocks = nn.ModuleList(Block(width, mixer(width, heads), mlp(width)) for _ in range(layers))
        self.transformer = nn.ModuleDict(
            {"wte": nn.Embedding(vocabulary, width), "wpe": nn.Embedding(64, width), "h": blocks}
        )
        self.lm_head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, idx, targets=None):
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(idx.shape[1]))
        for block in self.transformer.h:
            x = block(x)
        return self.lm_head(x)


def tokens(rows=2, length=8, seed=0):
    return torch.randint(0, 128, (rows, length), generator=torch.Generator().manual_seed(seed))
