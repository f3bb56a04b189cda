"""Count the FLOPs and time of any code, by module, phase and scope."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import dispatch
from ...compat.autograd import running_node
from ...compat.patching import intercept
from ...flops.formulas import matmul_flops
from ...hooks.attention.backends.functions import modules_of
from ...hooks.attention.backends.fused_kernels import kernel_call, python_kernels
from ...hooks.discovery.wrappers import named_modules
from ..models import device_clock, require_module
from .calltree import CallTree
from .formulas import kernel_flops
from .operators import FLOPS, FREE, Rule, rule_for
from .phases import PhaseTracker
from .result import Cost, Profile, aggregate
from .scopes import ACTIVE_TREES, scope_patches

_TRANSFORMER_ENGINE_PRODUCTS = "transformer_engine.pytorch.cpp_extensions.gemm"


@contextmanager
def profile(model: nn.Module | None = None, *, scopes: Mapping[str, Any] | None = None) -> Iterator[Profile]:
    """Count the FLOPs and time of everything that runs in a `with` block, by module, phase and scope.

    Only the calling thread and its backward passes are profiled. Compiled code runs eagerly inside the block.

    Args:
        model: The model whose modules and phases, such as prefill and decode, are reported. Without it there are no
            `modules` and no generation statistics.
        scopes: Maps a name to a class, object, method or function, or a list of them. Their calls are reported under
            that name in `components`. They are patched only while the block runs.

    Returns:
        A context manager that yields a `Profile`, which is filled in when the block ends.

    Raises:
        TypeError: `model` is not an `nn.Module`, `scopes` is not a mapping, or one of its values is async or not
            written in Python.

    Example:
        >>> with profile(model, scopes={"memory": BlockMemory}) as prof:
        ...     model.generate(**inputs)
        >>> print(prof)
        >>> prof.flops, prof.components["memory"].seconds
    """
    if model is not None:
        require_module(model, "profile()")
    if scopes is not None and not isinstance(scopes, Mapping):
        raise TypeError('`scopes` maps names to classes or functions, as in scopes={"memory": BlockMemory}.')
    patches = [context for name, target in (scopes or {}).items() for context in scope_patches(name, target)]
    modules = dict(named_modules(model)) if model is not None else {}
    result = Profile(components={name: Cost() for name in scopes or {}})
    tree = CallTree(device_clock())
    counter, phases = _FlopCounter(tree), PhaseTracker(model, modules, tree) if model is not None else None
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(intercept(nn.Linear.forward, counter.linear))
            counter.watch_python_kernels(stack)
            for context in patches:  # later patches wrap earlier ones, so a scope encloses the counting
                stack.enter_context(context)
            if phases:
                phases.attach(stack)
            ACTIVE_TREES.append(tree)
            stack.callback(ACTIVE_TREES.remove, tree)
            stack.enter_context(counter)
            tree.start()
            stack.callback(tree.stop)
            yield result
    finally:
        aggregate(result, tree.root, modules)
        result.uncounted = dict(counter.uncounted.most_common())
        if phases:
            _add_generation_stats(result, phases)


class _FlopCounter(dispatch.OperatorMode):
    """Runs each operator unchanged, and adds its work to the current frame."""

    def __init__(self, tree: CallTree) -> None:
        super().__init__()
        self.tree = tree
        self.uncounted: Counter[str] = Counter()
        self._rules: dict[int, Rule] = {}  # by id: hashing an operator is a call into Python

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        rule = self._rules.get(id(operator))
        if rule is None:
            rule = self._rules[id(operator)] = rule_for(operator)
        run, kind, count, name, decompose = rule
        kwargs = kwargs or {}
        if kind == FREE:
            return run(*args, **kwargs)
        tree, node = self.tree, running_node()
        if node is not None or tree.in_backward:
            tree.follow_backward(node)
        if decompose and not types:
            with self:
                return decompose(*args, **kwargs)
        out = run(*args, **kwargs)
        if count is None:
            self.uncounted[name] += 1
            return out
        try:
            tree.frame.counts[kind] += count(args, kwargs, out)
        except Exception:  # a layout that the formula does not know must not end the user's run
            self.uncounted[name] += 1
        return out

    def linear(self, forward: Callable[..., Tensor], module: nn.Linear, /, *args: Any, **kwargs: Any) -> Tensor:
        """Count a plain nn.Linear in one go. This skips its four operators, a large share of all dispatches."""
        if type(module) is nn.Linear and args and type(args[0]) is Tensor and args[0].layout is torch.strided:
            weight = module.weight
            if type(weight) is nn.Parameter and weight.layout is torch.strided and not kwargs:
                out = self.unseen(forward, module, *args)
                if out is not NotImplemented:
                    self.tree.frame.counts[FLOPS] += matmul_flops(out.numel(), weight.shape[-1])
                    return out
        return forward(module, *args, **kwargs)

    def watch_python_kernels(self, stack: ExitStack) -> None:
        """flash-attn 4 and Transformer Engine launch kernels from Python functions, with no operator around them."""
        for kernel, (_, forward) in python_kernels().items():
            for module in modules_of(kernel):
                for name, factor in ((forward, 1), (forward.replace("fwd", "bwd"), 2)):
                    function = inspect.unwrap(getattr(module, name)) if hasattr(module, name) else None
                    if inspect.isfunction(function):
                        stack.enter_context(intercept(function, self._attention_counter(kernel, function, factor)))
        products = sys.modules.get(_TRANSFORMER_ENGINE_PRODUCTS)
        for name, function in vars(products).items() if products else ():
            if name.startswith("general_") and inspect.isfunction(function):
                stack.enter_context(intercept(function, self._call_counter(f"transformer_engine::{name}")))

    def _attention_counter(self, kernel: str, function: Callable[..., Any], factor: int) -> Callable[..., Any]:
        signature = inspect.signature(function)

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not self.tree.is_watching():
                return original(*args, **kwargs)
            self.tree.follow_backward(running_node())
            counts = self.tree.frame.counts
            before = counts.copy()
            out = original(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            try:
                before[FLOPS] += factor * kernel_flops(kernel_call(kernel, original, bound.arguments))
            except Exception:  # as for an operator
                self.uncounted[kernel] += 1
            counts[:] = before  # discard the counts of the operators that it ran internally
            return out

        return around

    def _call_counter(self, name: str) -> Callable[..., Any]:
        """For a kernel without a formula, so that `uncounted` names it."""

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self.tree.is_watching():
                self.uncounted[name] += 1
            return original(*args, **kwargs)

        return around


def _add_generation_stats(result: Profile, phases: PhaseTracker) -> None:
    result.kv_cache_bytes = phases.kv_cache_bytes
    if calls := [call for call in phases.generate.calls if call.new_tokens is not None]:
        first_token_times = [call.time_to_first_token for call in calls if call.time_to_first_token is not None]
        result.time_to_first_token = sum(first_token_times) / len(first_token_times) if first_token_times else None
        result.new_tokens = sum(call.new_tokens or 0 for call in calls)
        result.tokens_per_second = result.new_tokens / sum(call.seconds for call in calls)
    elif "prefill" in result.phases and "decode" in result.phases:
        before = sum(result.phases[name].seconds for name in ("encoder", "prefill") if name in result.phases)
        result.time_to_first_token = before / result.phases["prefill"].calls
        result.new_tokens = phases.loop_tokens
        result.tokens_per_second = phases.loop_tokens / (before + result.phases["decode"].seconds)
