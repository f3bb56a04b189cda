"""`stale_gradients`: an optimizer applies gradients that it has applied before, with the new ones added to them."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..alerts.finding import Diagnosis, Finding
from ..alerts.rule import check
from ..alerts.sample import BuiltinSample
from ..compat.dispatch import is_compiling, unobserved
from ..compat.patching import never_compiled_alone
from ..compat.tree import version_of
from ..hooks.cuda_graphs import is_capturing
from ..hooks.events import OutputEvent
from ..metrics.base import BaseMetric, Context, Totals, Values
from ..parameters.norms import as_statistic
from ..parameters.optimized import holders
from ..signals.signal import Reduce, Signal
from ..signals.statistics import upload
from ..steps.parameters import Named
from .base import Check

MOST_OPTIMIZERS = 4
_CANDIDATES = 16
_ELEMENTS = 2**20


class Carried(NamedTuple):
    """A sampled step's backward pass added to gradients that an optimizer had already applied."""

    optimizer: str
    since: int
    named: Named | None
    """One such parameter, if others of this optimizer are cleared."""


class CarryOverCheck(Check):
    """A loop may clear its gradients at any time until backward. So if a sampled step begins with some, a few
    parameters of each optimizer are looked at again just before backward adds to them."""

    every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sample = context.parameters.sample
        self._stage, self._stages = context.parameters.stage, context.parameters.named_by_stage
        self._rows: tuple[object, dict[int, int]] = None, {}
        self._watched: list[list[Any]] = []  # by optimizer
        self._is_partial: list[bool] = []  # whether most of its gradients were cleared
        self._looks: dict[
            int, list[Tensor | None]
        ] = {}  # by a watched parameter's id: whether its gradient had a value
        self._added_to: set[int] = (
            set()
        )  # the watched parameters whose `.grad` backward has filled, as autograd.grad does not
        self._hooks = contextlib.ExitStack()
        self._steps_eagerly: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reason: str | None = None
        self.load_state_dict({})

    def kinds(self) -> Iterable[str]:
        return ("stale_gradients",)

    def why_unchecked(self, kind: str) -> str | None:
        if self.context.training.engine_finishes:
            return "the engine keeps and clears the gradients itself"
        return self._reason if self.context.training.optimizers else "the monitor was given no optimizer"

    def signals(self) -> Iterator[Signal]:
        yield from (Signal(f"{self._stage} {number}", Reduce.MAX, size=3) for number in range(MOST_OPTIMIZERS))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stepped: set[int] = set()  # the numbers of the optimizers that stepped in the last step to end
        self._versions: list[list[int]] = []  # of the watched parameters, as this step began
        self._since = [0] * MOST_OPTIMIZERS  # from which step on each optimizer's gradients were there at the start

    def take_over(self, old: BaseMetric) -> None:
        """It begins anew."""

    def begin_step(self) -> None:
        context = self.context
        if context.training.engine_finishes:
            return
        if context.sampled:
            self._choose_watched()
        self._versions = [_versions(watched) for watched in self._watched]
        for number, watched in enumerate(self._watched):
            left = [parameter for parameter in watched if number in self._stepped and parameter.grad is not None]
            self._since[number] = (self._since[number] or context.step) if left else 0
            for parameter in left if context.sampled else ():
                self._looks[id(parameter)] = []
                self._hooks.callback(parameter.register_hook(self._hook([parameter])).remove)
                self._hooks.callback(parameter.register_post_accumulate_grad_hook(self._note_sum).remove)

    def on_output(self, event: OutputEvent) -> None:
        """FSDP2 adds to a shard's gradient without autograd, so the shard's own hook never runs."""
        if self._looks:
            shards = [p for group in self._watched for p in group if id(p) in self._looks and hasattr(p, "to_local")]
            self._added_to.update(map(id, shards))
            for output in event.outputs if shards else ():
                if output.grad_fn is not None:
                    output.register_hook(self._hook(shards))

    def end_step(self) -> None:
        self._stepped = set(self._that_stepped())
        if self._looks and not any(self._looks.get(key) for key in self._added_to):
            self._reason = "backward was not seen to add to .grad, as in a replayed graph or with torch.autograd.grad"
        for number, watched in enumerate(self._watched if self._looks else ()):
            for parameter in watched if number in self._stepped else ():
                looks = self._looks.get(id(parameter), []) if id(parameter) in self._added_to else []
                if looks and len(kept := [look for look in looks if look is not None]) == len(looks):
                    known = [self._since[number], self._row_of(parameter) + 1, self._is_partial[number]]
                    device = self.context.stats.device
                    is_stale = as_statistic(torch.stack(kept).all(), device)
                    self.keep_largest("", f"{self._stage} {number}", is_stale * upload(known, device))

    def release(self) -> None:
        self._hooks.close()
        self._looks, self._added_to = {}, set()

    def compute(self, totals: Totals) -> Values:
        names = totals.training.optimizers
        for (stage, named), number in itertools.product(self._stages.items(), range(MOST_OPTIMIZERS)):
            since, row, is_partial = totals.layers.get("", {}).get(f"{stage} {number}", [0, 0, 0])
            if since > 0 and totals.steps:
                name = names[number] if number < len(names) else "an optimizer"
                name = name if len(names) == 1 else f"{name} (optimizer {number})"
                totals.steps[-1].add_fact(
                    Carried(name, int(since), named[int(row) - 1] if is_partial and row else None)
                )
                break
        return iter(())

    def _that_stepped(self) -> Iterator[int]:
        """Optimizers may take turns. Of a compiled step, only the parameters' versions tell whose it was."""
        training = self.context.training
        optimizers = holders(training.optimizers)[:MOST_OPTIMIZERS] if training.optimizer_stepped else []
        for number, optimizer in enumerate(optimizers):
            if id(optimizer) in training.stepped_optimizers:
                self._steps_eagerly.add(optimizer)
                yield number
            elif optimizer not in self._steps_eagerly and number < len(self._versions):
                is_alone = len(optimizers) == 1 and not training.stepped_optimizers
                if is_alone or _versions(self._watched[number]) != self._versions[number]:
                    yield number

    def _choose_watched(self) -> None:
        """Of each optimizer's parameters that still have a gradient: a small matrix from each end, and the last."""
        self._watched, self._is_partial, self._reason = [], [], None
        if any(member.shard.parameter is None for member in self.context.parameters.everything()[:_CANDIDATES]):
            self._reason = "the engine keeps the gradients in flat buffers of its own"
            return
        for optimizer in holders(self.context.training.optimizers)[:MOST_OPTIMIZERS]:
            held = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad and p.is_leaf]
            left = [parameter for parameter in held if parameter.grad is not None] or held
            spread = left[:: len(left) // _CANDIDATES + 1]
            ends = filter(None, (spread[: len(spread) // 2], spread[len(spread) * 3 // 4 :], left[-1:]))
            chosen = (min(end, key=lambda parameter: (parameter.ndim < 2, parameter.numel())) for end in ends)
            self._watched.append(list({id(parameter): parameter for parameter in chosen}.values()))
            self._is_partial.append(2 * len(left) < len(held))

    def _row_of(self, parameter: Any) -> int:
        """The number of its group, or −1."""
        members = self.context.parameters.everything()
        if self._rows[0] is not members:
            rows, count = self._sample.group_of(members, self.context.stats.device)[0], len(self._sample.groups)
            self._rows = (
                members,
                {id(m.shard.parameter): row for m, row in zip(members, rows, strict=True) if row < count},
            )
        return self._rows[1].get(id(parameter), -1)

    def _hook(self, parameters: list[Any]) -> Any:
        guard = self.context.guard  # the monitor may be closed before backward

        @never_compiled_alone
        def hook(_: Tensor) -> None:
            if not is_compiling() and not is_capturing():
                guard(self, "", functools.partial(self._look, parameters))

        return hook

    @never_compiled_alone
    def _note_sum(self, parameter: Tensor) -> None:
        if not is_compiling():
            self._added_to.add(id(parameter))

    def _look(self, parameters: list[Any]) -> None:
        with unobserved():
            for parameter in parameters:
                grad = parameter.grad
                if grad is not None:
                    grad = grad.to_local() if hasattr(grad, "to_local") else grad
                    grad = grad.coalesce().values() if grad.is_sparse else grad
                    grad = (grad[:: grad.numel() // _ELEMENTS + 1] if grad.ndim else grad).any()
                self._looks.get(id(parameter), []).append(grad)


def _versions(parameters: list[Any]) -> list[int]:
    return [version_of(parameter) for parameter in parameters]


@check(evidence="grad_norm", per_layer=False, explains=("grad_spike",))
def stale_gradients(sample: BuiltinSample) -> Iterator[Finding]:
    """Call optimizer.zero_grad() once in every step, after step() or before backward().

    Fires on the second sample in a row in which an optimizer applies what it applied in the step before once more.
    """
    if (carried := sample.fact(Carried)) is None:
        sample.memory = {"clean": sample.step}
        return
    since = sample.memory.setdefault("since", max(carried.since, sample.memory.get("clean", 0) + 1))
    named, which = carried.named, f"{carried.optimizer}'s parameters"
    which = f"some of {which}, such as {named.name}," if named else which
    text = f"the gradients of {which} are not cleared, so each step adds to the one before"
    place, steps = named.place if named else None, sample.step - since + 1
    yield Diagnosis(place, steps, 0, text, since=since, cause="", advice=stale_gradients.advice, needs=2)
