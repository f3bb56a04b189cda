"""A batch that travels in an object of the model's own."""

import dataclasses

import pytest
import torch

from internal_metrics import Monitor, register_batch

from ..toys import BareMoe, Nano, tokens


@dataclasses.dataclass
class Context:
    """Two packed documents, and padding as a third."""

    ids: torch.Tensor
    ends: torch.Tensor
    pads: int

    @property
    def mask(self):
        return (torch.arange(self.ids.shape[1]) < self.ids.shape[1] - self.pads)[None]


def model_class(reader):
    class Packed(Nano):
        def forward(self, context, losses):
            return super().forward(context.ids)

    if reader is not None:
        register_batch(Packed, reader)
    return Packed


def read(model, context, losses):
    return {
        "input_ids": context.ids,
        "attention_mask": context.mask,
        "cu_seqlens": context.ends,
        "labels": losses["lm"],
    }


def run(model, forward=None, **settings):
    labels = tokens(1, 12).masked_fill(torch.arange(12) >= 7, -100)
    with Monitor(model, interval=1, **settings) as monitor:
        with monitor.step():
            (forward or model)(
                Context(tokens(1, 12), torch.tensor([0, 5, 8, 12]), 4), losses={"lm": labels}
            ).sum().backward()
        return monitor.latest()


@pytest.mark.parametrize("compiled", [False, True])
def test_tokens_padding_documents_and_labels(compiled):
    model = model_class(read)(layers=1)
    torch.compiler.reset()
    forward = torch.compile(lambda *a, **k: model(*a, **k), fullgraph=True, backend="aot_eager") if compiled else None
    scalars = run(model, forward, strict=True)["scalars"]
    assert [scalars[f"tokens/{name}"] for name in ("step", "labelled", "padding_ratio")] == [8, 7, 1 / 3]
    expected = 6 * 8 * (5 * 16 * 16 + 16 * 128) + 12 * 16 * (5**2 + 3**2)
    assert scalars["throughput/tflops"] * 1e12 * scalars["throughput/step_seconds"] == pytest.approx(expected)


def test_pads_are_not_routed():
    record = run(model_class(read)(layers=1, mlp=BareMoe), strict=True)
    assert sum(record["vectors"]["expert_load/transformer.h.0.mlp.gate"]) == 2 * 8


@pytest.mark.parametrize(
    ("stated", "text"),
    [
        (lambda ids: ids, "must return a dict"),
        (lambda ids: {"ids": ids}, "'ids'. Its keys may be"),
        (lambda ids: {"input_ids": ids, "attention_mask": 4}, "as a tensor"),
        (lambda ids: {"input_ids": ids[0]}, r"as \[rows, length\], not \[12\]"),
        (lambda ids: {"input_ids": ids, "attention_mask": ids[:, :9]}, r"attention_mask \[1, 9\] for tokens \[1, 12"),
        (lambda ids: {"input_ids": ids, "labels": ids[0]}, r"labels \[12\] for tokens"),
        (lambda ids: {"labels": ids}, "input_ids or inputs_embeds"),
    ],
)
def test_a_wrong_answer_is_named_and_training_goes_on(stated, text):
    with pytest.warns(UserWarning, match=text):
        scalars = run(model_class(lambda model, context, losses: stated(context.ids))(layers=1))["scalars"]
    assert "tokens/step" not in scalars


def test_it_takes_a_class():
    with pytest.raises(TypeError, match="class and a function"):
        register_batch(Nano(), read)
