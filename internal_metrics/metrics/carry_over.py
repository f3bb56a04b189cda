"""Whether a step's backward pass adds to gradients that the optimizer has already applied."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..distributed.statistics import Merge
from ..hooks.compat.dispatch import unobserved
from ..hooks.compat.patching import never_compiled_alone
from ..hooks.cuda_graphs import is_capturing
from ..hooks.events import OutputEvent
from ..model.optimized import holders
from ..steps.parameters import Carried
from .base import BaseMetric, Context, Slot, Totals, Values
from .check import Check

MOST_OPTIMIZERS = 4
_CANDIDATES = 16


class CarryOverCheck(Check, BaseMetric):
    """A loop may clear its gradients at any time until backward. So if a sampled step begins with some, a few
    parameters of each optimizer are looked at again just before backward adds to them."""

    flags = ("checks",)
    every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._witnesses: list[list[Any]] = []  # by optimizer
        self._looks: dict[int, list[Tensor | None]] = {}  # by a witness's id: whether its gradient had a value
        self._hooks = contextlib.ExitStack()
        self._reason: str | None = None
        self.load_state_dict({})

    def kinds(self) -> Iterable[str]:
        return ("stale_gradients",)

    def why_unchecked(self, kind: str) -> str | None:
        if self.context.training.engine_finishes:
            return "the engine keeps and clears the gradients itself"
        return self._reason if self.context.training.optimizers else "the monitor was given no optimizer"

    def slots(self) -> Iterator[Slot]:
        yield from (Slot("", f"since {number}", Merge.MAX) for number in range(MOST_OPTIMIZERS))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stepped = False
        self._since = [0] * MOST_OPTIMIZERS  # from which step on each optimizer's gradients were there at the start

    def take_over(self, old: BaseMetric) -> None:
        """It begins anew."""

    def begin_step(self) -> None:
        context = self.context
        if context.training.engine_finishes:
            return
        if context.sampled:
            self._choose_witnesses()
        for number, witnesses in enumerate(self._witnesses):
            left = [parameter for parameter in witnesses if parameter.grad is not None] if self._stepped else []
            self._since[number] = (self._since[number] or context.step) if left else 0
            for parameter in left if context.sampled else ():
                self._looks[id(parameter)] = []
                self._hooks.callback(parameter.register_hook(self._hook([parameter])).remove)

    def on_output(self, event: OutputEvent) -> None:
        """FSDP2 adds to a shard's gradient without autograd, so the shard's own hook never runs."""
        if self._looks:
            shards = [p for group in self._witnesses for p in group if id(p) in self._looks and hasattr(p, "to_local")]
            for output in event.outputs if shards else ():
                if output.grad_fn is not None:
                    output.register_hook(self._hook(shards))

    def end_step(self) -> None:
        self._stepped = self.context.training.optimizer_stepped
        for number, witnesses in enumerate(self._witnesses if self._looks else ()):
            found = [self._looks[id(parameter)] for parameter in witnesses if id(parameter) in self._looks]
            if found and not any(found):
                self._reason = "backward did not pass the hooks that look at the gradients, as in a replayed graph"
            for looks in found if self._stepped else ():
                if looks and len(kept := [look for look in looks if look is not None]) == len(looks):
                    self.keep_largest("", f"since {number}", torch.stack(kept).all() * self._since[number])

    def release(self) -> None:
        self._hooks.close()
        self._looks = {}

    def compute(self, totals: Totals) -> Values:
        names = [type(optimizer).__name__ for optimizer in holders(self.context.training.optimizers)]
        for number in range(MOST_OPTIMIZERS if totals.steps else 0):
            if (since := totals.layers.get("", {}).get(f"since {number}", [0])[0]) > 0:
                name = names[number] if number < len(names) else "an optimizer"
                totals.steps[-1].add_fact(
                    Carried(name if len(names) == 1 else f"{name} (optimizer {number})", int(since))
                )
                break
        return iter(())

    def _choose_witnesses(self) -> None:
        """A small matrix from each end of each optimizer, so that backward reaches one."""
        self._witnesses, self._reason = [], None
        for optimizer in holders(self.context.training.optimizers)[:MOST_OPTIMIZERS]:
            spread = [
                parameter
                for group in optimizer.param_groups[:_CANDIDATES]
                for parameter in group["params"][:: len(group["params"]) // _CANDIDATES + 1]
                if parameter.requires_grad and parameter.is_leaf
            ]
            ends = filter(None, (spread[: len(spread) // 2], spread[len(spread) * 3 // 4 :]))
            self._witnesses.append([min(end, key=lambda p: (p.grad is None, p.ndim < 2, p.numel())) for end in ends])
        if any(member.shard.parameter is None for member in self.context.parameters.everything()[:_CANDIDATES]):
            self._witnesses, self._reason = [], "the engine keeps the gradients in flat buffers of its own"

    def _hook(self, parameters: list[Any]) -> Any:
        @never_compiled_alone
        def hook(_: Tensor) -> None:
            if not torch.compiler.is_compiling() and not is_capturing():
                self.context.guard(self, "", functools.partial(self._look, parameters))

        return hook

    def _look(self, parameters: list[Any]) -> None:
        with unobserved():
            for parameter in parameters:
                grad = parameter.grad
                if grad is not None:
                    grad = grad.to_local() if hasattr(grad, "to_local") else grad
                    grad = (grad.coalesce().values() if grad.is_sparse else grad).any()
                self._looks.get(id(parameter), []).append(grad)
