import copy
import math

import pytest
import torch

from internal_metrics import compare
from internal_metrics.hooks.discovery.layers import find_layers
from tests import zoo


def pair(name):
    original = zoo.build(name).eval()
    candidate = copy.deepcopy(original)
    router, found = next(iter(find_layers(candidate).routers.items()))
    return original, candidate, router, found


def inexact(drift):
    return {name for name, layer in drift.layers.items() if layer.own_snr < math.inf}


@pytest.mark.parametrize("factor", [0, 0.9])
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "gpt_oss", "switch_transformers"])
def test_only_a_changed_router_is_blamed(name, factor):
    original, candidate, router, found = pair(name)
    for parameter in found.module.parameters():
        parameter.data[::2] *= factor
    drift = compare(original, candidate, zoo.batch(name))
    assert drift.worst_layer.startswith(router)
    assert all(layer.startswith(router) for layer in inexact(drift))
    assert all(value == 1 for other, value in drift.own_topk_agreement.items() if other != router)
    assert factor or drift.own_topk_agreement[router] < 1
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in candidate.modules())


def test_a_changed_correction_bias_is_the_routers_error():
    original, candidate, router, found = pair("deepseek_v3")
    found.module.e_score_correction_bias[0] += 5
    drift = compare(original, candidate, zoo.batch("deepseek_v3"))
    assert (drift.worst_layer, drift.own_topk_agreement[router] < 1) == (router, True)


def test_changed_experts_are_still_blamed():
    original, candidate, router, found = pair("qwen3_moe")
    ((name, experts),) = found.experts.items()
    for parameter in experts.parameters():
        parameter.data *= 1.5
    drift = compare(original, candidate, zoo.batch("qwen3_moe"))
    assert drift.worst_layer.startswith(name)
    assert (router in inexact(drift), set(drift.own_topk_agreement.values())) == (False, {1})


def test_agreement_is_over_the_real_tokens_choices():
    (original, candidate, router, found), inputs = pair("qwen3_moe"), zoo.batch("qwen3_moe", pad=6)
    found.module.weight.data[:3] *= -1
    drift = compare(original, candidate, inputs)
    real, expected = inputs["attention_mask"].flatten() == 1, []
    with torch.no_grad():
        logits = [model(**inputs, output_router_logits=True).router_logits for model in (original, candidate)]
    for both in zip(*logits, strict=True):
        first, second = (layer[real].topk(zoo.TOP_K).indices.tolist() for layer in both)
        expected.append(sum(len({*a} & {*b}) for a, b in zip(first, second, strict=True)) / zoo.TOP_K / len(first))
    assert list(drift.topk_agreement.values()) == pytest.approx(expected)
    assert drift.own_topk_agreement[router] == pytest.approx(expected[0])
    assert expected[0] < 0.9
    assert f"{expected[0]:.1%}" in str(drift)
