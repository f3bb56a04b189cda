"""Attach hooks to a model's layers, and tell an observer what each training forward did."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from .attention.backends.functions import python_kernels_visible
from .attention.site import AttentionSite
from .batch import UNKNOWN_MASK
from .blocks import BlockSite
from .calls import CallRecorder
from .channel import Channel
from .compat.dispatch import remove_mode, unobserved
from .compat.dynamo import CompileSettings
from .compat.modules import add_hooks, remove_hooks, run_hook_last
from .compat.patching import intercept
from .compat.pipelining import pipeline_dry_run
from .discovery.layers import Layers, is_time_first
from .entry import EntrySite
from .events import BatchEvent, Observer, ProbesEvent
from .moe.site import OwnerSite, RouterSite
from .site import Hook, Site
from .types import Wanted

_KEYS = itertools.count(-1, -1)


@dataclass(frozen=True)
class Interests:
    """What to hook. Nothing is captured unless something asks for it."""

    attention: Callable[[str], Wanted | None]
    routers: bool
    experts: Callable[[str], bool]
    blocks: bool
    probes: bool
    calls: bool = False


class Tracer:
    """The hooks on one model. They do nothing outside `begin_step()` and `end_step()`."""

    def __init__(
        self, layers: Layers, interests: Interests, observer: Observer, advise: Callable[..., None], adjust_dynamo: bool
    ) -> None:
        any_time_first = any(map(is_time_first, layers.repeated.values()))
        self.channel = channel = Channel(layers.root, observer, advise, any_time_first)
        self._step_patches = contextlib.ExitStack()
        self._hooked: list[tuple[nn.Module, int]] = []
        self._settings = CompileSettings() if adjust_dynamo else contextlib.ExitStack()
        # Hooks of one role share a key, so that separately compiled blocks share a graph.
        entry, attention, owner, router, block, calls = itertools.islice(_KEYS, 6)
        self._calls = CallRecorder(channel, calls) if interests.calls else None
        for name, module in layers.attentions.items():
            if (wanted := interests.attention(name)) is not None:
                self._hook(module, attention, AttentionSite(channel, name, module, wanted))
        owners: dict[nn.Module, OwnerSite] = {}
        for name, found in layers.routers.items() if interests.routers else ():
            if found.owner not in owners:
                owners[found.owner] = OwnerSite(channel, name)
                self._hook(found.owner, owner, owners[found.owner])
            site = RouterSite(channel, name, found.module, owners[found.owner], interests.experts(name))
            self._hook(found.module, router, site)
        for name, module in layers.blocks.items() if interests.blocks or interests.probes else ():
            kind = "head" if name in layers.heads else "embedding" if name in layers.embeddings else "layer"
            time_first = is_time_first(module) or (None if any_time_first and kind != "layer" else False)
            self._hook(module, block, BlockSite(channel, name, kind, interests.probes, time_first))
        self._outputs = [(module, key) for module, key in self._hooked if key in (router, block)]
        for name, module in layers.entries:
            below_head = bool(name) and not any(head.startswith(f"{name}.") for head in layers.heads)
            self._hook(module, entry, EntrySite(channel, name, module, interests.probes and below_head))

    def begin_step(self, sampled: bool) -> None:
        """Before the step's first forward pass."""
        for module, key in self._outputs:
            run_hook_last(module, key)
        if sampled:
            self._step_patches.enter_context(python_kernels_visible())
        if sampled and self._calls is not None:
            self._step_patches.callback(self._calls.end_step)
            self._calls.begin_step()
        if dry_run := pipeline_dry_run():
            self._step_patches.enter_context(intercept(dry_run, self._paused))
        self.channel.in_step, self.channel.sampled = True, sampled

    def flush_probes(self) -> None:
        """Send the probes that are still held."""
        with unobserved():
            try:
                self.channel.probes.flush()
            except Exception as error:
                self.channel.observer.fail((ProbesEvent,), "", error)

    def count_batches(self) -> None:
        """Send the step's `BatchEvent`s. Only now is it known which batches are the innermost."""
        channel = self.channel
        batches = dict.fromkeys(batch for batch in channel.batches.values() if batch.is_training)
        replaced = {batch.replaces for batch in batches}
        innermost = [batch for batch in batches if batch.shape is not None and batch not in replaced]
        with unobserved():
            for batch in innermost:
                channel.observer.observe(BatchEvent("", batch))
        if channel.saw_evaluation_with_gradients and not batches:
            channel.advise("the model is in evaluation mode, so its forward pass is not measured. Call model.train()")
        if any(batch.mask_is_ambiguous for batch in innermost):
            channel.advise(UNKNOWN_MASK)

    def end_step(self) -> None:
        """The step is over. This also clears up after Ctrl-C, for which torch calls no hook."""
        self.channel.reset()
        self._step_patches.close()
        thread = self.channel.thread
        while thread.watch is not None:
            remove_mode(thread.watch)
            thread.watch = thread.watch.outer

    def close(self) -> None:
        """Remove every hook and restore every setting."""
        self.end_step()
        for module, key in self._hooked:
            remove_hooks(module, key)
        self._hooked, self._outputs = [], []
        self._settings.close()

    def _paused(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.channel.in_step = False
        try:
            return function(*args, **kwargs)
        finally:
            self.channel.in_step = True

    def _hook(self, module: nn.Module, key: int, site: Site) -> None:
        add_hooks(module, key, Hook(site, site.before) if hasattr(site, "before") else None, Hook(site, site.after))
        self._hooked.append((module, key))
