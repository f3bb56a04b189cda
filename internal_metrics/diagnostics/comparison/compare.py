"""Compare a quantized or otherwise changed model with its original, layer by layer."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...hooks.discovery.layers import find_layers
from ...hooks.discovery.wrappers import named_modules, unadapted, unwrap
from ..models import device_of, encoder_name, evaluating, first_tensor, forward_arguments, is_within, require_module
from .result import Drift, LayerDrift
from .routing import RouterReadings, RoutingReplay

_OUTLIER_RATIO = 6.0
_CROSS_KEYS = re.compile(r"(cross_?att\w+|encoder_attn|EncDecAttention)\.(\w+\.)?(k|v|key|value)(_proj)?$")

Visit = Callable[[str, int, Tensor], Tensor | None]
"""(layer name, call number, its input or output) -> a replacement for that tensor, or None."""


def compare(original: nn.Module, candidate: nn.Module, inputs: Mapping[str, Any]) -> Drift:
    """Measure how far a quantized or otherwise changed model is from its original, layer by layer.

    Layers are matched by name. The original runs once and the candidate up to four times, in eval mode and without
    gradients. The input and output of every compared layer stay in memory meanwhile, so use a small batch.

    Args:
        original: The reference model. It must return logits.
        candidate: The changed model, with the same vocabulary. Its device and dtype may differ.
        inputs: Keyword arguments for both models' `forward`, such as a tokenizer's output. Padding is excluded by
            `attention_mask`, and in an encoder-decoder's decoder by `decoder_attention_mask` or `labels`.

    Returns:
        A `Drift` with the KL divergence, the top-1 agreement, each layer's signal-to-noise ratios and each router's
        top-k agreement.

    Raises:
        TypeError: A model is not an `nn.Module`, or `inputs` is not a mapping.
        ValueError: A mask is invalid, a model returns no logits, or the shapes of the logits differ.

    Example:
        >>> drift = compare(original, quantized, tokenizer(text, return_tensors="pt"))
        >>> drift.kl, drift.worst_layer
    """
    require_module(original, "compare()")
    require_module(candidate, "compare()")
    if not isinstance(inputs, Mapping):
        raise TypeError('`inputs` is a dict of forward arguments, such as {"input_ids": ids} or a tokenizer\'s output.')
    real = _RealTokens(inputs, encoder_name(original))
    blocks, matrices = _layers_to_compare(original)
    present = dict(named_modules(candidate))
    skipped = {name: "the candidate has no layer of that name" for name in blocks | matrices if name not in present}
    names = (blocks | matrices) - set(skipped)
    layer_inputs, layer_outputs = _Reference(real), _Reference(real)
    routing = RoutingReplay(find_layers(original).routers)
    routers = [name for name in routing.routers if name in present]
    chosen, chosen_total, chosen_own = (RouterReadings(real.rows) for _ in range(3))
    with evaluating(original, candidate):
        saving = routing.hooked(dict(named_modules(original)), replay=False), chosen.reading(original)
        expected = _run(original, inputs, {*names, *routers}, layer_inputs.save, layer_outputs.save, *saving)
        measures = layer_inputs.measure("total"), layer_outputs.measure("total")
        logits = _run(candidate, inputs, {*names, *routers}, *measures, chosen_total.reading(candidate))
        scores = _scores(expected, logits, real)
        # Separate passes for blocks and their inner layers: restoring an inner output would hide the block's error.
        for level in (names & blocks - matrices, names & matrices):
            if level:
                visits = layer_inputs.restore, layer_outputs.measure("own", restore=True)
                _run(candidate, inputs, level, *visits, routing.hooked(present, replay=True))
        if routers:
            _run(candidate, inputs, routers, layer_inputs.restore, lambda *_: None, chosen_own.reading(candidate))
    layers = {}
    agreement, own_agreement = {}, {}
    for name in dict.fromkeys([*layer_outputs.tensors, *routers]):
        total, own = layer_outputs.snr(name, "total"), layer_outputs.snr(name, "own")
        first, second, alone = (readings.choices(name) for readings in (chosen, chosen_total, chosen_own))
        if first and second and alone and first.logits.shape == second.logits.shape == alone.logits.shape:
            agreement[name], own_agreement[name] = first.agreement(second), first.agreement(alone)
            total, own = first.snr(second), first.snr(alone)
        elif name in routers:
            reason = chosen.unreadable.get(name) or chosen_total.unreadable.get(name)
            skipped[f"{name} (top-k agreement)"] = reason or "it did not run, or got different tokens or experts"
        if own is None:
            if name in names:
                skipped[name] = "in the candidate it did not run, or its output has a different shape"
            continue
        # The total is NaN if the layer got a different number of tokens than in the original, as an expert may.
        total, inherited = (math.nan if snr is None else snr for snr in (total, layer_inputs.snr(name, "total")))
        layers[name] = LayerDrift(
            total, own, inherited if name in layer_inputs.tensors else math.inf, layer_inputs.outliers(name)
        )
    return Drift(*scores, layers, dict(sorted(skipped.items())), agreement, own_agreement)


class _RealTokens:
    """Drops the padding from a layer's input or output."""

    def __init__(self, inputs: Mapping[str, Any], encoder: str | None) -> None:
        self.encoder = encoder
        self.source = self.target = inputs.get("attention_mask")
        if encoder is not None:
            self.target = inputs.get("decoder_attention_mask")
            if self.target is None and inputs.get("labels") is not None:
                self.target = inputs["labels"] != -100
        for mask in (self.source, self.target):
            if mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 2 or not mask.any()):
                raise ValueError("An attention mask must be a [batch, length] tensor with at least one real token.")

    def rows(self, name: str, tensor: Tensor) -> Tensor:
        """[tokens, channels]. A tensor that is not laid out by token keeps all its rows."""
        encoded = is_within(name, self.encoder) or _CROSS_KEYS.search(name)
        mask = self.source if encoded else self.target
        if mask is not None and tensor.ndim > 2 and tensor.shape[:2] == mask.shape:
            tensor = tensor[mask.to(tensor.device) != 0]
        elif mask is not None and tensor.ndim == 2 and len(tensor) == mask.numel():
            tensor = tensor[mask.to(tensor.device).flatten() != 0]
        return tensor.reshape(-1, tensor.shape[-1])


class _Reference:
    """The saved inputs (or outputs) of the original's layers, and the candidate's errors against them."""

    def __init__(self, real: _RealTokens) -> None:
        self.real = real
        self.tensors: dict[str, dict[int, Tensor]] = {}
        self._sums_of_squares: dict[tuple[str, str], Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def save(self, name: str, call: int, tensor: Tensor) -> None:
        self.tensors.setdefault(name, {})[call] = tensor.clone()

    def restore(self, name: str, call: int, tensor: Tensor) -> Tensor | None:
        saved = self._matching(name, call, tensor)
        return None if saved is None else saved.to(tensor, copy=True)

    def measure(self, kind: str, restore: bool = False) -> Visit:
        def visit(name: str, call: int, tensor: Tensor) -> Tensor | None:
            if (saved := self._matching(name, call, tensor)) is not None:
                signal, got = (self.real.rows(name, x.cpu()).double() for x in (saved, tensor))
                self._sums_of_squares[name, kind] += torch.stack([signal.square().sum(), (got - signal).square().sum()])
            return self.restore(name, call, tensor) if restore else None

        return visit

    def snr(self, name: str, kind: str) -> float | None:
        if (name, kind) not in self._sums_of_squares:
            return None
        signal, noise = self._sums_of_squares[name, kind]
        return math.inf if noise == 0 else float(10 * (signal / noise).log10())

    def outliers(self, name: str) -> list[int]:
        calls = [self.real.rows(name, tensor) for tensor in self.tensors.get(name, {}).values()]
        if not calls or len({rows.shape[1] for rows in calls}) > 1 or not any(map(len, calls)):
            return []
        peaks, channels = torch.cat(calls).abs().amax(0).float().sort(descending=True)
        return channels[peaks > _OUTLIER_RATIO * peaks[peaks > 0].median()].tolist()

    def _matching(self, name: str, call: int, tensor: Tensor) -> Tensor | None:
        saved = self.tensors.get(name, {}).get(call)
        return saved if saved is not None and saved.shape == tensor.shape else None


def _layers_to_compare(model: nn.Module) -> tuple[set[str], set[str]]:
    """The names of the blocks, and of the innermost layers with a weight matrix. An adapter is part of its layer."""
    with_matrix = {
        name
        for name, module in named_modules(model)
        if any(parameter.ndim > 1 for parameter in unadapted(module).parameters(recurse=False))
    }
    adapted = [name for name, module in named_modules(model) if unadapted(module) is not module]
    with_matrix -= {name for name in with_matrix if any(name.startswith(f"{layer}.") for layer in adapted)}
    inner = {name for name in with_matrix if not any(other.startswith(f"{name}.") for other in with_matrix)}
    return set(find_layers(model).blocks) - {"model"}, inner - {""}


def _run(
    model: nn.Module,
    inputs: Mapping[str, Any],
    names: Iterable[str],
    before: Visit,
    after: Visit,
    *more_hooks: AbstractContextManager[None],
) -> Tensor:
    """The logits, with each named layer's main input and output passed through `before` and `after`."""
    modules, device = dict(named_modules(model)), device_of(model)
    calls: Counter[str] = Counter()

    def hook(name: str, stack: ExitStack) -> None:
        def pre_hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            calls[name] += 1
            if args or "hidden_states" not in kwargs:
                return _apply_visit(args, before, name, calls[name]), kwargs
            return args, {**kwargs, "hidden_states": _apply_visit(kwargs["hidden_states"], before, name, calls[name])}

        def post_hook(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
            return _apply_visit(output, after, name, calls[name])

        # Prepended, so that the candidate's own input-quantizing hook counts as part of the layer.
        stack.enter_context(modules[name].register_forward_pre_hook(pre_hook, with_kwargs=True, prepend=True))
        stack.enter_context(modules[name].register_forward_hook(post_hook))

    arguments = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in inputs.items()}
    parameters = forward_arguments(model)
    by_keyword = "kwargs" in parameters and hasattr(getattr(unwrap(model), "config", None), "use_cache")
    if "use_cache" in parameters or by_keyword:
        arguments["use_cache"] = False
    with ExitStack() as stack:
        for name in names:
            hook(name, stack)
        for hooks in more_hooks:
            stack.enter_context(hooks)
        output = model(**arguments)
    loss_first = isinstance(output, tuple) and "labels" in inputs and len(output) > 1
    logits = first_tensor(output[1:] if loss_first else getattr(output, "logits", output))
    if logits is None or logits.ndim < 2 or (isinstance(output, Mapping) and "logits" not in output):
        raise ValueError(f"{type(model).__name__} returned no logits. Compare models that have an output head.")
    return logits


def _apply_visit(value: Any, visit: Visit, name: str, call: int) -> Any:
    """Apply `visit` to a floating-point tensor, or to the first element of a tuple or list."""
    if type(value) in (tuple, list) and value:
        return type(value)([_apply_visit(value[0], visit, name, call), *value[1:]])
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.ndim or not value.numel():
        return value
    replacement = visit(name, call, value)
    return value if replacement is None else replacement


def _scores(expected: Tensor, logits: Tensor, real: _RealTokens) -> tuple[float, float, float, int]:
    """KL both ways, top-1 agreement, and the number of real tokens."""
    if expected.shape != logits.shape:
        raise ValueError(
            f"The original's logits are {list(expected.shape)} and the candidate's {list(logits.shape)}. "
            "Compare models with the same vocabulary."
        )
    expected, logits = real.rows("", expected.cpu()), real.rows("", logits.cpu())
    sums = torch.zeros(3, dtype=torch.float64)
    for chunks in zip(expected.split(64), logits.split(64), strict=True):
        p, q = (chunk.double().log_softmax(-1) for chunk in chunks)
        sums += torch.stack([_kl(p, q), _kl(q, p), (p.argmax(-1) == q.argmax(-1)).sum()])
    kl, reverse_kl, agreement = (sums / len(expected)).tolist()
    return kl, reverse_kl, agreement, len(expected)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).masked_fill(log_p == -math.inf, 0).sum()
