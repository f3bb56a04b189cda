"""A model that is copied, saved, scripted, traced or exported while it is watched is the bare run's."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from internal_metrics import Monitor

from ..support import hook_count, values
from ..toys import HAS_TORCHSCRIPT, tokens

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "error:internal-metrics")


class Attention(nn.Module):
    num_heads = 1

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)

    def forward(self, x):
        x = x.unsqueeze(1)
        return F.scaled_dot_product_attention(self.query(x), x, x, is_causal=True).squeeze(1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.mlp = Attention(), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.mlp(self.attn(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers = nn.Embedding(128, 8), nn.ModuleList([Layer(), Layer()])

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        return x


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def operators(graph):
    return [node.kind() for node in graph.nodes()]


FORMS = {
    "deepcopy": lambda model: hook_count(copy.deepcopy(model)),
    "pickle": lambda model: b"internal_metrics" in pickle.dumps(model),
    "saved copy": lambda model: b"internal_metrics" in saved(copy.deepcopy(model)),
    "script": lambda model: operators(torch.jit.script(model).inlined_graph),
    "scripted copy": lambda model: operators(torch.jit.script(copy.deepcopy(model)).inlined_graph),
    "trace": lambda model: operators(torch.jit.trace(model, tokens()).inlined_graph),
    "export": lambda model: torch.export.export(model, (tokens(),)).graph_module.code,
    "strict export": lambda model: torch.export.export(model, (tokens(),), strict=True).graph_module.code,
    "symbolic trace": lambda model: torch.fx.symbolic_trace(model).code,
    "make_fx": lambda model: make_fx(model)(tokens()).code,
}


def one_step(model, meanwhile=lambda: None, where="in a step"):
    with Monitor(model, preset="standard", strict=True) as monitor:
        made = meanwhile() if where == "between steps" else None
        with monitor.step():
            made = made if where == "between steps" else meanwhile()
            model(tokens()).square().mean().backward()
        return made, values(monitor.latest())


@pytest.mark.parametrize("where", ["between steps", "in a step", "on another thread"])
@pytest.mark.parametrize("form", FORMS)
def test_it_is_the_bare_runs_and_the_step_is_measured_as_ever(form, where):
    if form in ("script", "scripted copy", "trace") and not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    model = Model()
    with ThreadPoolExecutor(1) as other:
        call = (lambda *args: other.submit(*args).result()) if "thread" in where else (lambda make, model: make(model))
        made, record = one_step(model, lambda: call(FORMS[form], model), where)
    assert made == FORMS[form](Model())
    assert record == one_step(Model())[1]
    assert "attn_max_lse/layers.0.attn" in record


def test_a_copy_keeps_the_users_hooks_and_their_handles_still_work():
    model, calls = Model(), []
    first = model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    with Monitor(model):
        second = model.layers[0].register_forward_pre_hook(lambda *_: calls.append(2))
        copied = copy.deepcopy(model)
        first.remove(), second.remove()
        model(tokens())
    assert not calls
    copied(tokens())
    assert (calls, hook_count(copied), hook_count(model)) == ([2, 1], 2, 0)


def test_the_hook_that_earlier_releases_left_in_a_pickled_optimizer_still_loads():
    optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)], 0.5)
    optimizer.register_step_pre_hook(pickle.loads(b"cinternal_metrics.adapters.optimizers\n_Hook\n)R."))
    weight.sum().backward()
    optimizer.step()
    assert weight.item() == 0.5


@pytest.mark.filterwarnings("ignore")
def test_quantizing_in_place_takes_over_no_hook():
    model = Model()
    model.lm_head = nn.Linear(8, 8)
    with Monitor(model):
        torch.ao.quantization.quantize_dynamic(model, inplace=True)
    assert (hook_count(model), b"internal_metrics" in saved(model)) == (0, False)
