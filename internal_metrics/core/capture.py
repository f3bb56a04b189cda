"""The hooks and the collector, as the training thread takes them through a step."""

import contextlib
from collections.abc import Callable

import torch
from torch import nn

from ..compat.patches import Patch
from ..compat.patching import Patches
from ..compat.tree import ModuleTree
from ..guard import Guard, Scope
from ..hooks.discovery.layers import find_layers
from ..hooks.events import FORWARD_EVENTS, AttentionEvent
from ..hooks.tracer import Tracer
from ..hooks.types import Unreadable
from ..metrics.base import TrainingFacts
from ..parameters.optimized import holders
from ..signals.exchange import Label
from ..signals.reduction import Reduced
from .assembler import Handover
from .collector import Collector
from .passes import Passes

_REPLAYED = "a step trained without a forward pass that the hooks saw, as when a CUDA graph is replayed"


class Capture:
    """Holds the model from `attach()` to `let_go()`. `report` gets what fails as it clears up."""

    def __init__(self, model: nn.Module, collector: Collector, report: Scope) -> None:
        self._model, self.collector, self._report = model, collector, report
        self._tree, self._patches = ModuleTree(model), Patches(collector.context.advise)
        self.tracer = self._new_tracer()
        self._is_attached = self.saw_forward = self._ever_saw_forward = self._watches_graphs = False
        self.clock_was_restarted = False
        self.passes = Passes(collector, lambda: self.tracer.channel, self._begin_anew)

    def attach(self) -> None:
        """Put the hooks on the model."""
        self._is_attached = True
        self.tracer.attach(self.collector.context.layers, self.collector.interests())

    def has_model_changed(self) -> bool:
        """Whether `follow_model` is due."""
        return self._tree.has_changed()

    def follow_model(self, empty_table: Callable[[], None]) -> None:
        """With no record pending: find the layers anew."""
        before, layers = self.collector.context.layers, find_layers(self._model)
        self.collector.follow(layers, empty_table)
        if layers != before:
            self.tracer.close()
            self.tracer = self._new_tracer()
            self.attach()
        self._tree = ModuleTree(self._model)

    def begin_step(self) -> None:
        """Before the step's first forward pass."""
        if self.tracer.channel.saw_evaluation and not self.clock_was_restarted:
            self.collector.context.clock.skip_wait()
        self.clock_was_restarted = False
        self.collector.begin_step()
        self.tracer.begin_step()

    def before_each_cuda_capture(self, callback: Callable[[], object]) -> None:
        """Once CUDA is in use, call back as a graph's capture begins. A thread that waits for the device aborts it."""
        if not self._watches_graphs and torch.cuda.is_initialized():
            self._watches_graphs = True
            self._patches.intercept(Patch.CAPTURE, lambda begin, *a, **k: (callback(), begin(*a, **k))[1])

    def end_step(self) -> None:
        """After the optimizer."""
        try:
            self.tracer.flush_probes()
            self.passes.end_step()
            self.tracer.count_batches()
            self._check_replays()
            self.saw_forward = self.tracer.channel.saw_forward
        finally:
            self.tracer.end_step()
        self.collector.end_step()

    def hand_over(self, label: Label | None, reduced: Reduced | None, *, is_whole: bool = False) -> Handover:
        """What our thread gets. `is_whole`: whether this is a sampled step in which nothing of ours has failed."""
        collector, context = self.collector, self.collector.context
        training, has_values = context.training, context.stats.device.type != "meta"
        names = tuple(type(optimizer).__name__ for optimizer in holders(training.optimizers))
        facts = TrainingFacts(training.scales_loss, training.adam_eps, names)
        ran_the_model = is_whole and has_values and (collector.trained or self.saw_forward)
        unreadable = dict(collector.metrics.failures.unreadable)
        return Handover(label, reduced, collector.metrics, facts, unreadable, ran_the_model, collector.trained)

    def release(self) -> None:
        """The step is abandoned, or lost to a failure of ours."""
        self._all_of(self.tracer.end_step, self.collector.release)

    def detach(self) -> None:
        """Leave nothing on the model, its optimizers or torch."""
        if self._is_attached:
            training = self.collector.context.training
            self._all_of(self.collector.release, training.close, self.tracer.close, self._patches.close)
            self._is_attached = False

    def let_go(self) -> None:
        """After `detach`, and when our thread has ended."""
        vars(self.collector.context.training).clear()
        self.collector.let_go()
        vars(self.passes).clear()
        vars(self).clear()

    def _begin_anew(self) -> None:
        self.release()
        self.begin_step()

    def _new_tracer(self) -> Tracer:
        context = self.collector.context
        return Tracer(context.layers, context.state, self.collector, context.advise, context.config.adjust_dynamo)

    def _all_of(self, *actions: Callable[[], None]) -> None:
        with contextlib.ExitStack() as stack:  # runs them all, whichever raises
            for action in reversed(actions):
                stack.callback(self._guarded, action)

    def _guarded(self, action: Callable[[], None]) -> None:
        with Guard(self._report):
            action()

    def _check_replays(self) -> None:
        """A CUDA graph's replay trains without running any hook. Say so, rather than count too little.

        Other graphs may be replayed in a step too, such as an inference engine's, so a replay alone proves nothing.
        """
        channel, collector, training = self.tracer.channel, self.collector, self.collector.context.training
        self._ever_saw_forward |= channel.saw_forward
        replayed = training.replayed_graph and (channel.saw_capture or not channel.saw_forward)
        if replayed or (training.optimizer_stepped and self._ever_saw_forward and not channel.saw_forward):
            channel.advise(f"{_REPLAYED}, so that step's forward metrics are absent, and tokens/total from then on")
            collector.fail(FORWARD_EVENTS, "", Unreadable(_REPLAYED))
        elif training.replayed_graph and (layers := collector.silent_attention_layers()):
            channel.advise(f"{layers[0]} did not run in a step with a CUDA graph, so its metrics and TFLOPS are absent")
            for layer in layers:
                collector.fail((AttentionEvent,), layer, Unreadable("it may have been replayed from a CUDA graph"))
