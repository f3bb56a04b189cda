"""Attach hooks to a model's layers, and tell an observer what each training forward did."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..compat.dispatch import remove_modes, return_lifted_modes, run_unobserved
from ..compat.dynamo import compile_settings, operator_kept
from ..compat.frames import frames_guarded
from ..compat.modules import add_hooks, functions_that_copy_hooks, hooks_hidden, remove_hooks, run_hook_last
from ..compat.patching import intercept
from ..compat.pipelining import pipeline_dry_run
from .attention.backends.functions import python_kernels_visible
from .attention.site import AttentionSite
from .batch import UNKNOWN_MASK
from .blocks import BlockSite
from .calls import CALLS_ROLE, CallRecorder
from .channel import Channel
from .discovery.layers import Layers, is_time_first
from .entry import EntrySite
from .events import FORWARD_EVENTS, BatchEvent, CallsEvent, Observer, ProbesEvent
from .fast_paths import FastPathSite, layers_to_shield
from .moe.site import OwnerSite, RouterSite
from .site import Hook, Site, Watch
from .types import Unreadable, Wanted

_KEYS = itertools.count(-1, -1)
_OTHER_THREAD = (
    "the model ran only on another thread than the step's, so this step was not measured. From now on, any thread that "
    "runs it with gradients is"
)
_LEFT_OUT = (
    "torch.compile could not trace the hooks of some layers ({error}), so it compiled them without, and their "
    "metrics are absent: see coverage()"
)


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
        self._sites: list[Site] = []
        self._untraced: dict[str, str] = {}  # roles that some graph lacks, with the error that was in the way
        self._patches = contextlib.ExitStack()
        # Hooks of one role share a key, so that separately compiled blocks share a graph.
        entry, attention, owner, router, block, calls, fast_path = itertools.islice(_KEYS, 7)
        self._calls = CallRecorder(channel, calls) if interests.calls else None
        self._logged = (CallsEvent,) if interests.calls else ()  # missing, too, if any hook is
        for name, module in layers.attentions.items():
            if (wanted := interests.attention(name)) is not None:
                self._hook(module, attention, AttentionSite(channel, name, module, wanted, layers.parent_of(name)))
        owners: dict[nn.Module, OwnerSite] = {}
        for name, found in layers.routers.items() if interests.routers else ():
            if found.owner not in owners:
                owners[found.owner] = OwnerSite(channel, name)
                self._hook(found.owner, owner, owners[found.owner])
            beside = list(found.experts.values())
            site = RouterSite(channel, name, found.module, owners[found.owner], interests.experts(name), beside)
            self._hook(found.module, router, site)
        for name, module in layers.blocks.items() if interests.blocks or interests.probes else ():
            kind = "head" if name in layers.heads else "embedding" if name in layers.embeddings else "layer"
            time_first = is_time_first(module) or (None if any_time_first and kind != "layer" else False)
            self._hook(module, block, BlockSite(channel, name, kind, interests.probes, time_first))
        self._outputs = [(module, key) for module, key in self._hooked if key in (router, block)]
        for name, module in layers.entries:
            below_head = bool(name) and not any(head.startswith(f"{name}.") for head in layers.heads)
            part = layers.part_of.get(module, 0), max(layers.part_of.values(), default=0)
            self._hook(module, entry, EntrySite(channel, name, module, interests.probes and below_head, *part))
        watched = [module for module, key in self._hooked if key in (attention, owner, router)]
        self._shields = [FastPathSite(channel, module) for module in layers_to_shield(layers.root, watched)]
        for shield in self._shields:
            self._hook(shield.module, fast_path, shield)
        self._patches.enter_context(frames_guarded(self))
        self._patches.enter_context(operator_kept())
        for function in functions_that_copy_hooks():
            self._patches.enter_context(intercept(function, self._without_hooks))
        if adjust_dynamo:
            self._patches.enter_context(compile_settings())

    def begin_step(self, sampled: bool) -> None:
        """Before the step's first forward pass."""
        self.channel.owner = threading.get_ident()
        try:
            self._prepare_step(sampled)
        except Exception as error:
            self.channel.contain((*FORWARD_EVENTS, *self._logged), "", error)
        self.channel.in_step, self.channel.sampled = True, sampled

    def flush_probes(self) -> None:
        """Send the probes that are still held."""
        try:
            run_unobserved(self.channel.probes.flush)
        except Exception as error:
            self.channel.contain((ProbesEvent,), "", error)

    def count_batches(self) -> None:
        """Send the step's `BatchEvent`s. Only now is it known which batches are the innermost."""
        try:
            run_unobserved(self._count_batches)
            run_unobserved(self._report_untraced)
        except Exception as error:
            self.channel.contain(FORWARD_EVENTS, "", error)

    def end_step(self) -> None:
        """The step is over. This also clears up after Ctrl-C, for which torch calls no hook."""
        self.channel.in_step = self.channel.sampled = False
        self._clear_up(self._close_watches, self._remove_traces, self._step_patches.close, self.channel.reset)

    def close(self) -> None:
        """Remove every hook and restore every setting."""
        self.channel.in_step = self.channel.sampled = False
        self._clear_up(self.end_step, self._unhook, self._patches.close)

    def is_watching(self) -> bool:
        """Whether this thread is inside a watch."""
        return self.channel.thread.watch is not None

    @contextlib.contextmanager
    def as_other_kind_of_step(self) -> Iterator[None]:
        """For a while, look to Dynamo's guards like a sampled step if this is none, and the other way round."""
        sampled = self.channel.sampled
        try:
            self._look_sampled(not sampled)
            yield
        finally:
            self._look_sampled(sampled)

    def left_out(self, roles: set[str], error: Exception) -> None:
        """Because of this error, a graph has been compiled without the hooks in these roles."""
        described = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        self._untraced |= dict.fromkeys(roles, described)

    def _look_sampled(self, sampled: bool) -> None:
        self.channel.sampled = sampled
        if self._calls is not None:
            self._calls.set_hooks(sampled)

    def _clear_up(self, *actions: Callable[[], None]) -> None:
        """Take every action, whichever fails. One that was cut short is taken again."""
        first: BaseException | None = None
        for action in actions:
            for _ in range(2):
                try:
                    action()
                    break
                except BaseException as error:
                    first = first or error
        if isinstance(first, Exception):
            self.channel.contain(FORWARD_EVENTS, "", first)
        elif first is not None:
            raise first

    def _prepare_step(self, sampled: bool) -> None:
        for module, key in self._outputs:
            run_hook_last(module, key)
        if sampled:
            self._step_patches.enter_context(python_kernels_visible())
        if sampled and self._calls is not None:
            self._calls.begin_step()
        if dry_run := pipeline_dry_run():
            self._step_patches.enter_context(intercept(dry_run, self._paused))

    def _count_batches(self) -> None:
        channel = self.channel
        batches = dict.fromkeys(batch for batch in channel.batches.values() if batch.is_training)
        replaced = {batch.replaces for batch in batches}
        innermost = [batch for batch in batches if batch.shape is not None and batch not in replaced]
        for batch in (batch for batch in innermost if not batch.part):
            channel.observer.observe(BatchEvent("", batch))
        if channel.saw_evaluation_with_gradients and not batches:
            channel.advise("the model is in evaluation mode, so its forward pass is not measured. Call model.train()")
        elif channel.saw_other_thread and not channel.saw_forward:
            channel.trains_elsewhere = True
            channel.advise(_OTHER_THREAD)
        if any(batch.mask_is_ambiguous for batch in innermost):
            channel.advise(UNKNOWN_MASK)

    def _report_untraced(self) -> None:
        if error := self._untraced.get(CALLS_ROLE):
            self.channel.observer.fail(
                self._logged, "", Unreadable(f"torch.compile could not trace its hooks ({error})")
            )
        for site in self._sites if self._untraced else ():
            if (error := self._untraced.get(site.role)) and (self.channel.sampled or not site.opens_watch):
                self.channel.advise(_LEFT_OUT.format(error=error), _LEFT_OUT)
                lost = (*site.events, ProbesEvent) if site.kind else site.events
                reason = Unreadable(f"torch.compile could not trace its hooks ({error})")
                self.channel.observer.fail((*lost, *self._logged), site.name, reason)

    def _close_watches(self) -> None:
        while (watch := self.channel.thread.watch) is not None:
            watch.close()

    def _remove_traces(self) -> None:
        """The step's own hooks, and what a call that was cut short has left."""
        return_lifted_modes(sys.exc_info()[1])
        remove_modes(lambda mode: isinstance(mode, Watch) and mode.site.channel is self.channel)
        for shield in self._shields:
            shield.clear()
        if self._calls is not None:
            self._calls.end_step()

    def _unhook(self) -> None:
        for module, key in self._hooked:
            remove_hooks(module, key)
        self._hooked, self._outputs, self._sites, self._shields = [], [], [], []

    def _without_hooks(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A forward pass may be running on another thread, or around this call. Then the hooks must stay."""
        is_idle = self.channel.owner == threading.get_ident() and not self.channel.thread.entered
        if not is_idle or (args and isinstance(args[0], Tensor)):  # a sharded checkpoint saves each tensor by itself
            return function(*args, **kwargs)
        with hooks_hidden({module for module, _ in self._hooked}):
            return function(*args, **kwargs)

    def _paused(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            self.channel.in_step = False
            return function(*args, **kwargs)
        finally:
            self.channel.in_step = True

    def _hook(self, module: nn.Module, key: int, site: Site) -> None:
        site.role = f"{key} {type(module).__name__}"
        site.opens_watch = isinstance(site, AttentionSite | OwnerSite | RouterSite)
        add_hooks(module, key, Hook(site, site.before) if hasattr(site, "before") else None, Hook(site, site.after))
        self._hooked.append((module, key))
        self._sites.append(site)
