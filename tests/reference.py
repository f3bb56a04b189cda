"""Float64 values of the metrics, worked out from their definitions. Shares no code with the package.

The model is copied, widened, switched to eager attention and looped experts, and run again with everything
materialised. Attention scores are rebuilt from q and k where the model uses transformers' attention interface,
and otherwise taken from the softmax operator. Loads are counted from what the experts receive.
"""

import contextlib
import copy
import math
import re
import sys
from collections import defaultdict
from unittest import mock

import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


def without_noise(model):
    """Dropout and jitter off, while the forward pass still counts as training."""
    model.eval()
    model.training = True
    return model


def widened(model):
    kept = [v for module in model.modules() for v in vars(module).values() if torch.is_tensor(v) and v.grad_fn]
    wide = copy.deepcopy(model, {id(tensor): tensor.detach() for tensor in kept}).double()
    switchable = not any("Sdpa" in type(module).__name__ for module in wide.modules())  # else its math path runs
    for module in wide.modules():
        if switchable and hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = module.config._experts_implementation = "eager"
    return wide


def softmax_rows(scores, sinks=None):
    """LSE, largest score and entropy of each row."""
    sinks = sinks.reshape(1, -1, 1, 1) if sinks is not None and sinks.ndim < 4 else sinks
    logits = scores if sinks is None else torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
    return logits.logsumexp(-1), scores.amax(-1), torch.special.entr(logits.softmax(-1)).sum(-1)


def attention_tags(name, calls):
    """From each call's (lse, largest, entropy), all [heads, real queries]."""
    lse, largest, entropy = (torch.cat(parts, 1) for parts in zip(*calls, strict=True))
    by_head = {"attn_max_lse": lse.amax(1), "attn_max_logits": largest.amax(1), "attn_entropy": entropy.mean(1)}
    tags = {f"{family}_by_head/{name}": values.tolist() for family, values in by_head.items()}
    tags[f"attn_max_lse/{name}"], tags[f"attn_max_logits/{name}"] = lse.max().item(), largest.max().item()
    tags[f"attn_entropy/{name}"], tags[f"attn_min_entropy/{name}"] = entropy.mean().item(), entropy.mean(1).min().item()
    return tags


def router_tags(name, logits, chosen, capacity_factor=1.0):
    load = torch.bincount(chosen.flatten(), minlength=logits.shape[1]).double()
    return {
        f"router_logits_max/{name}": logits.max().item(),
        f"router_logits_mean/{name}": logits.mean().item(),
        f"router_z/{name}": logits.logsumexp(1).square().mean().item(),
        f"router_entropy/{name}": torch.special.entr(logits.softmax(1)).sum(1).mean().item(),
        f"expert_load/{name}": load.tolist(),
        f"expert_load_total/{name}": load.tolist(),
        f"maxvio/{name}": (load.max() / load.mean() - 1).item(),
        f"drop_ratio/{name}": ((load - capacity_factor * load.mean()).relu().sum() / load.sum()).item(),
        f"dead_experts/{name}": (load == 0).sum().item(),
    }


class _StayWide(TorchFunctionMode):
    """Models cast to float32 here and there."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        func = torch.Tensor.double if func is torch.Tensor.float else func
        args = [torch.float64 if value is torch.float32 else value for value in args]
        return func(*args, **{k: torch.float64 if v is torch.float32 else v for k, v in (kwargs or {}).items()})


class _SoftmaxInputs(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        softmax = func in (torch.ops.aten._softmax.default, torch.ops.aten._safe_softmax.default)
        if softmax and args[1] in (-1, args[0].ndim - 1):
            self.seen(args[0])
        return func(*args, **(kwargs or {}))


def _rebuilt_scores(module, query, key, value, attention_mask=None, *args, **kwargs):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scaling = kwargs.get("scaling", args[0] if args else None) or query.shape[-1] ** -0.5
    scores = query.double() @ key.double().mT * scaling
    if kwargs.get("softcap"):
        scores = torch.tanh(scores / kwargs["softcap"]) * kwargs["softcap"]
    for bias in (kwargs.get("position_bias"), attention_mask):
        if bias is not None:
            scores = scores + bias[..., : key.shape[2]] if bias.is_floating_point() else scores.where(bias, -math.inf)
    return scores


def _routing(parts, owner):
    """(logits, chosen experts, dropped or None) of an MoE module, from its children's (module, args, output)."""
    name = next(key for key in ("gate", "router", "router_gate") if key in parts)
    router, _, returned = parts[name]
    kind, dropped = type(router).__name__, None
    if name == "router_gate":  # doge
        x, y = returned.view(2, -1, returned.shape[-1] // 2)
        return name, (x[:, :, None] + y[:, None]).flatten(1), parts["down_embed"][1][0], None
    if "Llama4" in kind:
        return name, returned[1], returned[0].nonzero()[:, 1].view(len(returned[0]), -1), None
    if "TopKGating" in kind:
        _, token, _, sizes, logits = returned
        experts = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        return name, logits, experts[token.argsort()].view(len(logits), -1), None
    if "Top1Router" in kind or "Top2Router" in kind:
        logits = parts[f"{name}.classifier"][2].flatten(0, -2)
        chosen = logits.topk(1 if "Top1" in kind else 2).indices
        served = returned[0 if "Top1" in kind else 1].reshape(logits.shape)
        return name, logits, chosen, served.gather(1, chosen) == 0
    if transformers.__version__.startswith("4."):  # few of its routers return their logits
        linear = next(module for module in router.modules() if hasattr(module, "weight"))
        logits = nn.functional.linear(parts[name][1][0].flatten(0, -2), linear.weight, getattr(linear, "bias", None))
        if isinstance(returned, tuple):
            return name, logits, next(value for value in returned if not value.is_floating_point()), None
        return name, logits, logits.topk(getattr(owner, "top_k", None) or owner.config.moe_topk).indices, None
    if "Longcat" in kind:  # its experts see the zero-compute choices under other numbers
        chosen = returned[2]
    else:
        chosen = next(value for value in parts["experts"][1] if not value.is_floating_point())
    logits = returned if isinstance(returned, torch.Tensor) else returned[0]
    if "Gemma4" in kind:
        logits = parts[f"{name}.proj"][2]
    if "Zaya" in kind:  # a weight of 0 stands for its skip expert
        chosen = chosen.masked_fill(returned[1] == 0, logits.shape[-1] - 1)
    return name, logits.flatten(0, -2), chosen.flatten(0, -2), dropped


class Reference:
    """Run micro-batches through a float64 copy of a transformers model, then read `tags()`."""

    def __init__(self, model):
        self.model = widened(model)
        self.through_interface = False
        self.attention, self.routing, self.outputs = defaultdict(list), defaultdict(list), defaultdict(list)
        self.unlaid = set()  # attention whose softmax is not [batch, heads, queries, keys]
        self._stack, self._batch, self._rebuilt = [], None, False
        for name, module in self.model.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: self._stack.append((name, {})))
            module.register_forward_hook(self._leave, with_kwargs=True)

    def run(self, batch, backward=False):
        self._batch = batch
        with contextlib.ExitStack() as stack:
            for home in {sys.modules[type(module).__module__] for module in self.model.modules()}:
                if hasattr(home, "eager_attention_forward"):
                    stack.enter_context(mock.patch.object(home, "eager_attention_forward", self._interface(home)))
            stack.callback(torch.set_default_dtype, torch.float32)
            torch.set_default_dtype(torch.float64)
            with (
                sdpa_kernel(SDPBackend.MATH),
                _StayWide(),
                _SoftmaxInputs(self._softmax),
                torch.set_grad_enabled(backward),
            ):
                output = self.model(
                    **{k: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in batch.items()}
                )
        if backward:
            output.loss.backward()
        return self

    def tags(self):
        tags = {}
        for name, calls in self.attention.items():
            tags |= attention_tags(name, calls)
        for name, calls in self.routing.items():
            tags |= router_tags(name, torch.cat([call[0] for call in calls]), torch.cat([call[1] for call in calls]))
            if calls[0][2] is not None:
                tags[f"capacity_dropped/{name}"] = torch.cat([call[2] for call in calls]).double().mean().item()
        return tags

    def block_tags(self, blocks, head):
        tags = {}
        for name in blocks:
            rows = torch.cat(self.outputs[name])
            tags[f"act_rms/{name}"], tags[f"act_max/{name}"] = (
                rows.square().mean().sqrt().item(),
                rows.abs().max().item(),
            )
        return tags | {f"output_logz/{head}": torch.cat(self.outputs[head]).logsumexp(1).mean().item()}

    def parameter_tags(self, layers):
        tags = {"grad_norm/total": _gradients(self.model).norm().item()}
        for name in layers:
            module = self.model.get_submodule(name)
            weights = torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
            tags[f"weight_rms/{name}"] = weights.square().mean().sqrt().item()
            tags[f"grad_norm/{name}"] = _gradients(module).norm().item()
            tags[f"grad_rms/{name}"] = _gradients(module).square().mean().sqrt().item()
        return tags

    def _real(self, name):
        batch = self._batch
        if getattr(self.model.config, "is_encoder_decoder", False) and not re.search(r"(^|\.)encoder\.", name):
            return batch.get("decoder_attention_mask", batch["labels"] != -100).bool()
        tokens = batch["input_ids"] if "input_ids" in batch else batch["inputs_embeds"][..., 0]
        return batch.get("attention_mask", torch.ones_like(tokens)).bool()

    def _add_scores(self, name, scores, sinks=None):
        if type(self.model.get_submodule(name)).__name__.endswith("Residual"):  # attends over depth, not tokens
            return
        real = self._real(name)
        if re.search("vision|visual", name):
            real = torch.ones(scores.shape[0], scores.shape[2], dtype=torch.bool)
        if scores.ndim == 3:
            scores = scores.unflatten(0, (len(real), -1))
        if scores.ndim == 5:  # local attention in blocks of queries, padded at the end
            scores = (scores.transpose(1, 2) if "Local" in name else scores).flatten(2, 3)[:, :, : real.shape[1]]
        if scores.ndim == 4 and (scores.shape[0], scores.shape[2]) == real.shape:
            self.attention[name].append(
                [rows.transpose(0, 1)[:, real] for rows in softmax_rows(scores.double(), sinks)]
            )
        else:
            self.unlaid.add(name)

    def _interface(self, home):
        original = home.eager_attention_forward

        def attend(module, *args, **kwargs):
            self.through_interface = self._rebuilt = True
            sinks = kwargs.get("sinks", getattr(module, "sinks", None))
            scores = _rebuilt_scores(module, *args, **kwargs).detach()
            self._add_scores(self._stack[-1][0], scores, None if sinks is None else sinks.detach())
            result = original(module, *args, **kwargs)
            self._rebuilt = False
            return result

        return attend

    def _softmax(self, scores):
        if self._rebuilt or scores.ndim < 3:
            return
        for name, _ in reversed(self._stack):
            module = self.model.get_submodule(name)
            if type(module).__name__.endswith("Attention"):
                self._add_scores(name, scores.detach())
            if "Softmax" not in type(module).__name__:
                return

    def _leave(self, module, args, kwargs, output):
        name, parts = self._stack.pop()
        if self._stack:
            key = name.removeprefix(self._stack[-1][0]).lstrip(".")
            self._stack[-1][1][key] = (module, (*args, *(v for v in kwargs.values() if torch.is_tensor(v))), output)
            self._stack[-1][1].update({f"{key}.{inner}": part for inner, part in parts.items() if "." not in inner})
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, torch.Tensor) and hidden.ndim == 3 and hidden.shape[1] == self._real(name).shape[1]:
            real = self._real(name)
            if len(hidden) in (1, len(real)):
                self.outputs[name].append(hidden.detach().expand(len(real), -1, -1)[real])
        if "experts.router" in parts:  # jetmoe's attention calls the router of a child that it never calls
            _, *found = _routing({"router": parts["experts.router"]}, module)
            self.routing[f"{name}.experts.router"].append(
                [*(rows[self._real(name).flatten()] for rows in found[:2]), None]
            )
        routes = "router" in parts or "router_gate" in parts or ("gate" in parts and hasattr(module, "experts"))
        if routes and not isinstance(module, nn.ModuleList):
            router, *found = _routing(parts, module)
            real = self._real(name).flatten()
            self.routing[f"{name}.{router}"].append([None if rows is None else rows.detach()[real] for rows in found])


def _gradients(module):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in module.parameters()])


COUNTS = ("expert_load", "dead_experts", "tokens/step", "tokens/total", "tokens/labelled")


def mismatches(record, expected, tolerance=1e-4):
    """The expected tags that a record lacks or has wrong. Counts must be equal."""
    found, wrong = record["scalars"] | record["vectors"], {}
    for tag, value in expected.items():
        want, got = (torch.tensor(item, dtype=torch.float64) for item in (value, found.get(tag, [])))
        rtol = 0 if tag.startswith(COUNTS) else tolerance
        # Means and maxima of logits pass through 0, where only an absolute tolerance makes sense.
        atol = rtol * (0.1 if tag.startswith(("attn_", "router_logits")) else 1e-4)
        if want.shape != got.shape or not torch.allclose(got, want, rtol=rtol, atol=atol, equal_nan=True):
            wrong[tag] = (found.get(tag), value)
    return wrong
