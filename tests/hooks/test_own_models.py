"""Models from outside transformers."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

from internal_metrics import Monitor, register_attention

from ..reference import attention_tags, mismatches, softmax_rows
from ..support import absent, build, measure, padded, values
from ..toys import BareMoe, Mixer, Nano, OneLayer, tokens


class ByHand(Mixer):
    def forward(self, x):
        q, k, v = self.split(x)
        scores = (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).masked_fill(torch.ones(8, 8).tril() == 0, -math.inf)
        return self.proj((torch.softmax(scores, dim=-1) @ v).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("mixer", [Mixer, ByHand])
def test_nanogpt(mixer):
    model = Nano(mixer=mixer)
    wide, inputs = copy.deepcopy(model).double(), []
    wide.transformer.h[1].mix.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    wide(tokens())
    q, k, _ = wide.transformer.h[1].mix.split(inputs[0])
    rows = softmax_rows((q @ k.mT / math.sqrt(8)).where(torch.ones(8, 8).tril() > 0, -math.inf))
    expected = attention_tags("transformer.h.1.mix", [[part.transpose(0, 1).flatten(1) for part in rows]])
    record, coverage = measure(model, {"idx": tokens(), "targets": tokens().fill_diagonal_(-1)})
    assert not mismatches(record, expected | {"tokens/step": 16, "tokens/labelled": 14})
    assert absent(coverage) == ["throughput/mfu"]


@pytest.mark.parametrize("batch_first", [True, False])
def test_torch_transformer_encoder(batch_first):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=batch_first), 2, enable_nested_tensor=False
    )
    x, pad = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]])
    layer = copy.deepcopy(model.layers[0].self_attn).double()
    q, k, _ = (t.unflatten(-1, (2, 4)).transpose(1, 2) for t in (x.double() @ layer.in_proj_weight.T).chunk(3, -1))
    rows = softmax_rows((q @ k.mT / 2).masked_fill(pad[:, None, None], -math.inf))
    expected = attention_tags("layers.0.self_attn", [[part.transpose(0, 1)[:, ~pad] for part in rows]])
    record, _ = measure(model, {"src": x if batch_first else x.transpose(0, 1), "src_key_padding_mask": pad})
    assert not mismatches(record, expected | {"tokens/step": 7})


def test_a_model_with_nothing_that_we_know_gets_a_warning():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    with pytest.warns(UserWarning, match="no attention layer and no router"):
        record, _ = measure(model, torch.ones(3, 4))
    assert {"weight_rms/0", "grad_norm/2", "grad_norm/total"} <= set(record["scalars"])


@pytest.mark.filterwarnings("error")
def test_a_dense_model_gets_no_moe_tags_and_no_complaint(capsys):
    record, coverage = measure(Nano(), tokens())
    assert not [tag for tag in (*record["scalars"], *coverage) if "router" in tag or "expert" in tag or "maxvio" in tag]
    assert capsys.readouterr().err.count("\n") == 1


def test_layers_called_without_their_model():
    model = Nano()
    with Monitor(model, strict=True) as monitor, monitor.step():
        model.transformer.h[0](torch.ones(1, 4, 16))
    assert monitor.coverage()["attn_max_lse/transformer.h.0.mix"] is None
    assert "did not run" in monitor.coverage()["attn_max_lse/transformer.h.1.mix"]


def test_a_row_maximum_subtracted_in_place():
    class Stable(Mixer):
        def forward(self, x):
            q, k, v = self.split(x)
            scores = q @ k.mT / math.sqrt(q.size(-1))
            scores -= scores.amax(-1, keepdim=True).detach()
            scores = scores.masked_fill(torch.ones(8, 8).tril() == 0, -math.inf)
            return self.proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    assert not mismatches(measure(Nano(mixer=Stable), tokens())[0], values(measure(Nano(), tokens())[0]))


def test_a_frozen_torch_encoder_keeps_its_fast_path():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1).eval()

        def forward(self, x):
            with torch.no_grad():
                return self.encoder(x, src_key_padding_mask=torch.arange(5) >= torch.tensor([[5], [2]]))

    model, x = Model(), torch.randn(2, 5, 8)
    with Monitor(model, strict=True) as monitor, monitor.step():
        monitored = model(x)
    torch.testing.assert_close(monitored, model(x))


class Masked(Nano):
    def forward(self, input_ids, attention_mask=None, padding_mask=None):
        return super().forward(input_ids["input_ids"] if isinstance(input_ids, dict) else input_ids)


REAL = torch.arange(8) < torch.tensor([[8], [3]])


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ({"input_ids": {"input_ids": tokens(), "attention_mask": REAL}}, 11),
        ({"attention_mask": REAL.float()}, 11),
        ({"attention_mask": REAL.float().log()}, 11),
        ({"attention_mask": torch.zeros(2, 8)}, 16),
        ({"attention_mask": REAL[:, None, None]}, 11),
        ({"attention_mask": REAL[:, None] & REAL[:, :, None]}, 11),
        ({"attention_mask": torch.ones(1, 1, 8, 8).tril() == 0}, 16),  # Megatron's: true means hidden
    ],
)
def test_masks_in_other_forms(arguments, count):
    record, _ = measure(Masked(mlp=BareMoe), {"input_ids": tokens()} | arguments)
    assert (
        record["scalars"]["tokens/step"] == sum(record["vectors"]["expert_load/transformer.h.0.mlp.gate"]) / 2 == count
    )


def test_a_mask_that_could_mean_either_is_not_guessed():
    with pytest.warns(UserWarning, match="Call it attention_mask"):
        record, coverage = measure(Masked(), {"input_ids": tokens(), "padding_mask": ~REAL})
    assert "attention_mask" in coverage["attn_max_lse/transformer.h.0.mix"]
    assert not [tag for tag in record["scalars"] if tag.startswith(("tokens/", "act_"))]


@pytest.mark.parametrize("container", ["module", "sequential"])
def test_a_wrapper_around_a_model(container):
    class Pairs(nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = build("qwen3_moe").eval()  # as from_pretrained leaves it

        def forward(self, ids):
            with torch.no_grad():
                self.lm(ids)
            return self.lm(**padded([8, 3])).loss + self.lm(**padded([5, 5, 1])).loss

    record, _ = measure(Pairs() if container == "module" else nn.Sequential(Pairs()), tokens())
    loads = [sum(load) for tag, load in record["vectors"].items() if tag.startswith("expert_load/")]
    assert (record["scalars"]["tokens/step"], loads) == (22, [44] * 4)


def test_advice_on_evaluation_mode():
    model = Nano()
    with pytest.warns(UserWarning, match=r"model\.train\(\)"):
        measure(model.eval(), tokens())


def test_register_attention():
    kernel = functools.partial(nn.functional.scaled_dot_product_attention, is_causal=True)

    class Blend(nn.Module):  # neither its name nor its code says what it does
        def __init__(self, width, heads):
            super().__init__()
            self.inner = nn.Linear(width, width)

        def forward(self, x):
            keys = self.inner(x)[:, None]
            return kernel(keys * 0, keys, keys)[:, 0]

    class Subclass(Blend):
        pass

    with pytest.warns(UserWarning, match="register_attention"):
        assert "summary/attn_max_lse" not in measure(Nano(mixer=Subclass), tokens())[0]["scalars"]
    assert register_attention(Blend) is Blend
    record, _ = measure(Nano(mixer=Subclass), tokens())
    assert record["scalars"]["attn_max_lse/transformer.h.1.mix"] == pytest.approx(math.log(8))
    with pytest.raises(TypeError, match=r"type\(layer\)"):
        register_attention(Blend(4, 1))


@pytest.mark.parametrize("rows", [5, 6], ids=["oblong", "square"])
def test_time_first_layers_with_padding(rows):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(128, 16)
            self.layers = nn.ModuleList([nn.TransformerEncoderLayer(16, 2, 16, 0.0, norm_first=True)])

        def forward(self, input_ids, attention_mask, labels):
            return self.layers[0](self.embedding(input_ids).transpose(0, 1), src_key_padding_mask=attention_mask == 0)

    model, batch = Encoder(), padded([6, 2, 1, 3, 6, 5][:rows])
    model.embedding.weight.data[0] *= 50
    real = model(**batch).transpose(0, 1)[batch["attention_mask"].bool()].double()
    record, coverage = measure(model, batch)
    assert record["scalars"]["act_rms/layers.0"] == pytest.approx(real.square().mean().sqrt().item(), rel=1e-5)
    assert ("which axis" in (coverage["act_rms/embedding"] or "")) == (rows == 6)


@pytest.mark.parametrize("returned", [{"softmax_lse": torch.ones(2, 8, 2)}, {"max_logits": torch.tensor(1.0)}])
def test_a_returned_attn_output_of_the_wrong_shape_is_absent(returned):
    class Attention(nn.Module):
        num_heads = 2

        def forward(self, q, k, v):
            return {"output": q, **returned}

    model, q = OneLayer(None), torch.ones(2, 2, 8, 4)
    model.attn = Attention()
    _, coverage = measure(model, {"q": q, "k": q, "v": q}, backward=False)
    assert "has the shape" in coverage["attn_max_lse/attn"]
