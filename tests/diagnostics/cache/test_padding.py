import pytest
import torch
from transformers import StaticCache

from internal_metrics import check_cache
from internal_metrics.diagnostics.kv_cache import cache_in
from tests import zoo
from tests.diagnostics.cache.test_check import IDS, attention, finding, inject

LEFT = torch.ones_like(IDS)
LEFT[1, :7] = 0
FIRST_CACHED = 8  # the prompt reaches into every row's text


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "bloom", "t5"])
def test_padding_on_either_side_is_no_fault(name):
    model = zoo.build(name)
    for mask in (LEFT, LEFT.flip(1).bool().tolist()):
        report = check_cache(model, IDS, attention_mask=mask)
        assert report.ok, report


def test_a_static_cache_with_padding():
    model = zoo.build("llama", "sdpa")
    assert check_cache(model, IDS, attention_mask=LEFT, cache=StaticCache(model.config, 32)).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "layer"), [("llama", attention(0)), ("gpt2", "transformer.h.0.attn")])
def test_positions_from_the_caches_length(name, layer, dtype):
    def change(kwargs):
        seen = 0 if cache_in(kwargs) is None else cache_in(kwargs).get_seq_length()
        return {"position_ids": seen + torch.arange(kwargs["input_ids"].shape[1])[None]} if seen else {}

    model = zoo.build(name).to(dtype)
    inject(model, change)
    report = check_cache(model, IDS, attention_mask=LEFT)
    assert finding(report) == (False, "positions off", FIRST_CACHED, layer)
    assert "Token 8 of row 1 was given position 8, and should have 1." in str(report)


def test_decoding_that_forgets_the_mask():
    model = zoo.build("llama")
    inject(model, lambda kwargs: {} if cache_in(kwargs) is None else {"attention_mask": None})
    report = check_cache(model, IDS, attention_mask=LEFT)
    assert finding(report) == (False, "mask misaligned", FIRST_CACHED, attention(0))
    assert "sees the padding" in str(report)


@pytest.mark.parametrize("shared", [False, True])
def test_a_step_function_gets_each_rows_positions(shared):
    model, state = zoo.build("llama", initializer_range=0.2).eval(), {}

    def step(tokens, positions):
        seen = state["cache"].get_seq_length() if state else 0
        positions = positions[:1] if shared and seen else positions
        mask = LEFT[:, : seen + tokens.shape[1]]
        output = model(tokens, attention_mask=mask, position_ids=positions, past_key_values=state.get("cache"))
        state["cache"] = cache_in(output)
        return output.logits

    report = check_cache(step, IDS, attention_mask=LEFT, reset=state.clear)
    assert report.cause == ("positions off" if shared else None)


def test_padding_without_a_mask_is_noted_and_a_bad_mask_refused():
    model = zoo.build("llama", pad_token_id=0)
    assert "Pass `attention_mask`" in check_cache(model, IDS * LEFT).notes[0]
    for mask in (LEFT[:, 1:], LEFT * 2, LEFT * torch.tensor([[0], [1]])):
        with pytest.raises(ValueError, match="shape of input_ids"):
            check_cache(model, IDS, attention_mask=mask)
