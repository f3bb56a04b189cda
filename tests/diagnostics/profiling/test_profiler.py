import contextlib
import json
import threading

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from internal_metrics import Monitor, profile, scope
from internal_metrics.compat import patching
from internal_metrics.diagnostics.profiling import profiler
from tests import zoo

PROMPT = zoo.batch("llama", batch_size=1, length=5)["input_ids"]
Q_PROJ = "model.layers.0.self_attn.q_proj"


def generate(model, prompt=PROMPT, tokens=3, **options):
    return model.generate(prompt, max_new_tokens=tokens, do_sample=False, **{"eos_token_id": None, **options})


def figures(costs, key="flops"):
    return {name: getattr(cost, key) for name, cost in costs.items()}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_cached_generate_splits_into_prefill_and_decode(mode):
    model = zoo.build("llama", hidden_size=8, num_attention_heads=2, head_dim=4).eval()
    with mode(), profile(model) as result:
        generate(model)
    projection = result.modules[Q_PROJ]
    assert figures(projection.phases) == {"prefill": 640, "decode": 256}
    assert (projection.flops, projection.macs, projection.params, projection.calls) == (896, 448, 64, 3)
    assert figures(result.phases, "calls") == {"prefill": 1, "decode": 2, "other": 0}
    assert result.new_tokens == 3
    assert result.kv_cache_bytes == zoo.LAYERS * 2 * (2 * 7 * 4) * 4
    assert result.params == model.num_parameters()
    assert sum(figures(result.phases).values()) == result.flops == result.modules[""].flops
    assert json.loads(json.dumps(result.to_dict()))["modules"][Q_PROJ]["phases"]["decode"]["macs"] == 128
    assert "model.layers.*.self_attn.q_proj" in str(result)


def test_chunked_prefill_static_cache_and_no_cache():
    model = zoo.build("llama").eval()
    for options, prefills, decoded in [
        ({"prefill_chunk_size": 2}, 3, 2),
        ({"cache_implementation": "static"}, 1, 2),
        ({"use_cache": False}, 1, 6 + 7),
    ]:
        with profile(model) as result:
            generate(model, **options)
        assert result.phases["prefill"].calls == prefills, options
        assert figures(result.modules[Q_PROJ].phases) == {"prefill": 5 * 8192, "decode": decoded * 8192}, options


def test_a_hand_written_loop_has_phases_too():
    model = zoo.build("llama").eval()
    with torch.no_grad(), profile(model) as result:
        cache = model(PROMPT).past_key_values
        model(PROMPT[:, :2], past_key_values=cache)
    assert figures(result.modules[Q_PROJ].phases) == {"prefill": 5 * 8192, "decode": 2 * 8192}
    assert result.new_tokens == 3


def test_the_encoder_is_a_phase():
    model = zoo.build("t5").eval()
    with profile(model) as result:
        generate(model)
    assert result.phases["encoder"].flops == result.modules["encoder"].flops > 0
    assert figures(result.phases, "calls") == {"encoder": 1, "prefill": 1, "decode": 2, "other": 0}


def test_tokens_after_the_end_of_a_row_are_not_counted():
    model, prompts = zoo.build("llama").eval(), zoo.batch("llama")["input_ids"]
    rows = generate(model, prompts, 4)[:, 16:].tolist()
    assert rows[0][0] not in rows[1]
    with profile(model) as result:
        generate(model, prompts, 4, eos_token_id=rows[0][0])
    assert result.new_tokens == 1 + 4


def test_times_on_a_fake_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(profiler, "device_clock", lambda: lambda: now[0])
    model = zoo.build("llama").eval()

    def second_a_token(module, args):
        now[0] += args[0].shape[1]

    model.get_submodule(Q_PROJ).register_forward_pre_hook(second_a_token)
    with profile(model) as result:
        with scope("waiting"):
            now[0] += 10
        generate(model)
    assert figures(result.phases, "seconds") == {"prefill": 5, "decode": 2, "other": 10}
    assert (result.seconds, result.components["waiting"].seconds) == (17, 10)
    assert [result.modules[name].seconds for name in (Q_PROJ, "model.layers", "model.layers.1")] == [7, 7, 0]
    assert (result.time_to_first_token, result.tokens_per_second) == (5, 3 / 7)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_is_attributed_to_the_module_and_scope_of_its_forward(reentrant):
    model = zoo.build("llama", use_cache=False)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.lm_head.requires_grad_(False)
    with profile(model, scopes={"mlp": type(model.model.layers[0].mlp)}) as result:
        for _ in range(2):
            model(**zoo.batch("llama")).loss.backward()
        torch.ones(2, 3) @ torch.ones(3, 4)
    once = 2 * 32 * 8192
    recomputed = {} if reentrant is None else {"recompute": once}
    assert figures(result.modules[Q_PROJ].phases) == {"forward": once, "backward": 2 * once, **recomputed}
    assert figures(result.modules["lm_head"].phases) == {"forward": 2 * once, "backward": 2 * once}
    assert result.components["mlp"].phases["backward"].flops == 2 * (64 * 2 * 3 * 64 * 96) * zoo.LAYERS
    assert result.components["mlp"].params == 3 * 64 * 96 * zoo.LAYERS
    assert (result.phases["other"].flops, result.phases["backward"].calls) == (48, 2)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bert", "qwen3_moe", "gemma2", "mamba2", "deepseek_v3"])
def test_training_and_inference_are_unchanged(name):
    def run(context):
        model, batch = zoo.build(name), zoo.batch(name, pad=3)
        torch.manual_seed(0)
        with context(model) as result:
            model(**batch).loss.backward()
            with torch.inference_mode():
                logits = model.eval()(**batch).logits
        return result, [logits, torch.get_rng_state(), *(p.grad for p in model.parameters() if p.grad is not None)]

    (_, bare), (result, profiled) = run(contextlib.nullcontext), run(profile)
    torch.testing.assert_close(profiled, bare, rtol=0, atol=0)
    assert result.uncounted == {}


def test_generation_is_unchanged_and_a_monitor_can_run_beside_it():
    model = zoo.build("llama")
    options = {"output_logits": True, "return_dict_in_generate": True}
    with profile(model):
        profiled = generate(model, **options).logits
    torch.testing.assert_close(profiled, generate(model, **options).logits, rtol=0, atol=0)

    def largest_lse(context):
        with Monitor(model, preset="light", strict=True) as monitor:
            with context as result, monitor.step():
                model(**zoo.batch("llama")).loss.backward()
            return monitor.latest()["scalars"]["summary/attn_max_lse"], result

    (alone, _), (beside, result) = largest_lse(contextlib.nullcontext()), largest_lse(profile(model))
    assert (beside, result.modules[Q_PROJ].flops) == (alone, 3 * 32 * 8192)


def test_wrappers_leave_no_trace_in_names():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(zoo.build("llama"), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    with profile(model) as result:
        model(**zoo.batch("llama"))
    assert figures(result.modules[Q_PROJ].phases) == {"forward": 32 * (8192 + 2 * 2 * 2 * 64)}
    assert result.params == sum(parameter.numel() for parameter in model.parameters())
    assert result.phases["forward"].calls == 1


def test_a_compiled_model_is_counted_and_still_compiles_afterwards():
    graphs = []
    layer = nn.Sequential(nn.Linear(3, 4))
    compiled = torch.compile(layer, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    with profile(compiled) as result:
        compiled(torch.ones(2, 3))
    assert (result.modules["0"].flops, len(graphs)) == (48, 0)
    compiled(torch.ones(2, 3))
    assert len(graphs) == 1


def test_profiles_nest_and_other_counters_still_see_everything():
    layer, x = nn.Linear(3, 4), torch.ones(2, 3)
    with FlopCounterMode(display=False) as counter, profile(layer) as outer:
        layer(x)
        with profile(layer) as inner:
            layer(input=x)
    assert (counter.get_total_flops(), outer.flops, inner.flops) == (96, 96, 48)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_nothing_stays_patched_after_an_exception(error):
    model = zoo.build("llama").eval()
    mlp = type(model.model.layers[0].mlp)
    functions = (nn.Module.__call__, nn.Linear.forward, type(model).generate, mlp.forward)
    before = [(function.__code__, dict(vars(function))) for function in functions]

    def fail(module, args):
        raise error("the model's own")

    model.model.layers[1].register_forward_pre_hook(fail)
    with pytest.raises(error, match="own"), profile(model, scopes={"mlp": mlp}) as result:
        generate(model)
    assert [(function.__code__, dict(vars(function))) for function in functions] == before
    assert (patching._PATCHED, torch._C._len_torch_dispatch_stack()) == ({}, 0)
    assert result.modules["model.layers.0"].flops == result.modules["model.layers"].flops > 0


def test_a_model_on_another_thread_is_reported():
    layer = nn.Linear(3, 4)
    thread = threading.Thread(target=layer, args=(torch.ones(2, 3),))
    with pytest.warns(UserWarning, match="another thread"), profile(layer) as result:
        thread.start(), thread.join()
    assert result.flops == 0


def test_bad_input():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not str"), profile("gpt2"):
        pass
    with pytest.raises(TypeError, match="maps names"), profile(scopes=[dict]):
        pass
