"""No false alarm on the zoo's generating models: each finding is confirmed without `check_cache`."""

import pytest
import torch
import transformers

from internal_metrics import check_cache
from internal_metrics.diagnostics.kv_cache import cache_in
from tests import zoo

pytestmark = pytest.mark.skipif(
    tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27), reason="older versions have other faults"
)
IDS = zoo.batch("llama")["input_ids"]
REFUSED = {
    "openai_privacy_filter": "cannot generate",
    **dict.fromkeys(["bert-generation", "flaubert", "xlm"], "both directions"),
    **dict.fromkeys(["openai-gpt", "xlnet"], "takes no cache"),
}


def differs(first, second):
    return not torch.allclose(first, second, rtol=0, atol=1e-4 * second.std())


def several_tokens_lose_the_state(model):
    def last_logits(sizes):
        cache, chunks = (
            transformers.DynamicCache(config=model.config),
            zip(IDS.split(sizes, 1), torch.arange(16).split(sizes), strict=True),
        )
        outputs = [model(ids, position_ids=at[None], cache=cache, use_cache=True).logits for ids, at in chunks]
        return torch.cat(outputs, dim=1)

    full = model(IDS, use_cache=False).logits
    return not differs(last_logits([8] + [1] * 8), full) and differs(last_logits([8, 8]), full)


def reset_keeps_the_linear_state(model):
    cache = cache_in(model(IDS.flip(1), use_cache=True))
    cache.reset()
    return differs(model(IDS, cache=cache).logits, model(IDS).logits)


def experts_mix_tokens(model):
    return differs(model(IDS[:, :8]).logits, model(IDS).logits[:, :8])


def one_token_a_row_breaks_a_batch(model):
    return model(IDS[:, :1], use_cache=True).logits.shape[1] != 1


def capacity_is_per_call(model):
    return check_cache(zoo.build("switch_transformers", expert_capacity=16), IDS).ok


# Faults of transformers 5.27. A model that a later version fixes simply passes.
KNOWN = {
    **dict.fromkeys(
        ["mamba", "falcon_mamba", "jamba", "recurrent_gemma"], ("cache not read", several_tokens_lose_the_state)
    ),
    "minimax": ("stale state", reset_keeps_the_linear_state),
    "doge": ("unknown", experts_mix_tokens),
    "rwkv": ("exception", one_token_a_row_breaks_a_batch),
    "switch_transformers": ("unknown", capacity_is_per_call),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.MOE + zoo.DENSE)
def test_no_false_alarm(name):
    model = zoo.build(name).eval()
    if name in REFUSED or not model.can_generate():
        with pytest.raises(ValueError, match=REFUSED.get(name, "cannot generate")):
            check_cache(model, IDS)
    elif not (report := check_cache(model, IDS)).ok:
        assert name in KNOWN, report
        cause, confirm = KNOWN[name]
        with torch.no_grad():
            assert (report.cause, confirm(model)) == (cause, True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["gemma3n_text", "mixtral", "deepseek_v3", "gpt_oss", "t5", "qwen3_next"])
def test_no_false_alarm_in_half_precision(name, dtype):
    report = check_cache(zoo.build(name).to(dtype), IDS)
    assert report.ok, report


def test_ties_in_sparse_attention_widen_the_tolerance_and_say_so():
    report = check_cache(zoo.build("deepseek_v32"), IDS)
    assert report.ok
    assert "ties" in report.notes[0]
    assert check_cache(zoo.build("deepseek_v32", index_topk=16), IDS, tolerance=1e-5).ok
