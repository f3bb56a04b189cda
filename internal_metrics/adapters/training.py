"""How a model is trained: the adapters' answers, with plain PyTorch's where none has one."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..distributed.shards import Shard, Shards, whole_shard
from ..distributed.topology import Topology, find_topology
from ..hooks.compat.autograd import after_backward, before_clipping
from ..hooks.cuda_graphs import is_capturing
from .base import Adapter, GradientReader, LossScales, Setup, with_wrapped
from .optimizers import StepWatch

Answer = TypeVar("Answer")


class Training:
    """The objects around the model. All are optional.

    A step is `begin_step()`, then `watch_gradients()` if they are wanted, and `release()`.
    """

    def __init__(
        self, model: nn.Module, optimizer: Any, scaler: Any, is_last_backward: Callable[[], bool] | None = None
    ) -> None:
        given = list(optimizer) if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
        if any(not hasattr(item, "step") for item in given):
            raise TypeError(f"optimizer takes an optimizer or a list of them, not {optimizer!r}.")
        if scaler is not None and not hasattr(scaler, "unscale_"):
            raise TypeError(f"scaler takes a torch.amp.GradScaler, not {type(scaler).__name__}.")
        setup = Setup(model, [inner for item in given for inner in with_wrapped(item)], scaler)
        self._adapters = [cls(setup) for cls in Adapter.__subclasses__()]
        owned = (item for adapter in self._adapters for item in adapter.optimizers())
        self.optimizers = list({id(item): item for item in (*setup.optimizers, *owned)}.values())
        """Those that were given, those of the engine, and all that they wrap."""
        self.learning_rate: Tensor | float | None = None
        """The first parameter group's in this step."""
        self._rate_is_final = False
        self.replayed_graph = False
        """Whether the user's code has replayed a CUDA graph in this step."""
        self._model, self._is_last_backward = model, is_last_backward or (lambda: True)
        self._engine_finishes = any(adapter.finishes_gradients for adapter in self._adapters)
        self._steps: StepWatch | None = None
        self._undo, self._undo_clipping = contextlib.ExitStack(), contextlib.ExitStack()
        self._on_final: Callable[[], None] | None = None
        self._queued = self._parameters_hooked = self._unread = self._in_step = False

    def topology(self, mesh: Any = None) -> Topology:
        """How the ranks divide the work, by the user's mesh if there is one."""
        meshes = {place: held for adapter in self._adapters for place, held in adapter.parameter_meshes().items()}
        return find_topology(self._model, mesh, _first(adapter.mesh() for adapter in self._adapters), meshes)

    def compute_device(self) -> torch.device | None:
        """Where the forward pass runs, if an engine may keep the parameters elsewhere."""
        return _first(adapter.compute_device() for adapter in self._adapters)

    def local_shards(self, topology: Topology, experts: Iterable[nn.Module]) -> Shards:
        """Each module's own parameters by name. Tied parameters are one `Shard`."""
        held = {place: shard for adapter in self._adapters for place, shard in adapter.shards(topology).items()}
        found: Shards = defaultdict(dict)
        for (module, name), shard in held.items():
            if shard is not None:
                found[module][name] = shard
        local_experts = {part for module in experts for part in module.modules()}
        by_parameter: dict[int, Shard] = {}
        for module in self._model.modules():
            ranks = topology.stage_ranks // (topology.expert.size if module in local_experts else 1)
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if (module, name) not in held:
                    if id(parameter) not in by_parameter:
                        cut = _first(adapter.shard_of(parameter, topology, ranks) for adapter in self._adapters)
                        by_parameter[id(parameter)] = cut or whole_shard(parameter, ranks)
                    found[module][name] = by_parameter[id(parameter)]
        return found

    def master_of(self, shard: Shard) -> Shard:
        """What the optimizer updates: an engine's float32 copy of a parameter, or else the parameter itself."""
        return _first(adapter.master_of(shard) for adapter in self._adapters) or shard

    def begin_step(self) -> None:
        """Begin to note `replayed_graph` and `optimizer_stepped`, which hold until `release()`."""
        self._steps = self._steps or StepWatch(self.optimizers, self._before_optimizer)
        self._steps.stepped, self._in_step = False, True
        self.learning_rate, self._rate_is_final = self._read_rate(), False
        self._enter(adapter.watch_replays(self._on_replay) for adapter in self._adapters)

    @property
    def optimizer_stepped(self) -> bool:
        """Whether one of `optimizers` has stepped in this step, with some gradient."""
        return self._in_step and self._steps is not None and self._steps.stepped

    def watch_gradients(self, on_final: Callable[[], None]) -> None:
        """Until `release()`, call `on_final` whenever the gradients may be final.

        No trainer has an event between the end of backward and clipping, so the call comes from a callback that
        autograd runs as a backward pass ends. If none is seen, it comes just before clipping or the optimizer's step.
        """
        self._on_final = on_final
        self._enter(adapter.watch_gradients(self._gradients_final) for adapter in self._adapters)
        self._expect_gradients()

    def model_returned(self, outputs: list[Tensor]) -> None:
        """Learn of the backward pass through the model's outputs, or failing those, through its parameters."""
        if self._engine_finishes or self._on_final is None:
            return
        watched = [tensor for tensor in outputs if tensor.grad_fn is not None]
        for tensor in watched:
            tensor.register_hook(self._on_backward)
        if not watched and not self._parameters_hooked:
            self._parameters_hooked = True
            for parameter in self._model.parameters():
                if parameter.requires_grad:
                    self._undo.callback(parameter.register_post_accumulate_grad_hook(self._on_backward).remove)

    def gradients_were_read(self) -> None:
        """There is no need to read them again before clipping or the optimizer's step."""
        self._unread = False
        self._undo_clipping.close()

    def release(self) -> None:
        """The step is over or abandoned."""
        self._undo.close()
        self.gradients_were_read()
        self._on_final = None
        self._queued = self._parameters_hooked = self._in_step = self.replayed_graph = False

    def close(self) -> None:
        """Leave nothing on the optimizers."""
        self.release()
        if self._steps is not None:
            self._steps.close()
            self._steps = None

    def gradient_reader(self) -> GradientReader:
        """A function from a trainable shard to its gradient, which is left where it lies."""
        return _first(adapter.gradient_reader() for adapter in self._adapters) or (lambda shard: shard.gradient())

    def loss_scales(self) -> LossScales:
        """A function from a parameter to the factor that is on its gradient now."""
        return _first(adapter.loss_scales() for adapter in self._adapters) or (lambda _: 1.0)

    @property
    def scales_loss(self) -> bool:
        """Whether overflowing gradients are expected, and their steps skipped."""
        return any(adapter.scales_loss for adapter in self._adapters)

    @property
    def adam_eps(self) -> float | None:
        """The largest ε of the optimizers' groups."""
        groups = (group for item in self.optimizers for group in getattr(item, "param_groups", ()))
        return max((group["eps"] for group in groups if isinstance(group.get("eps"), float)), default=None)

    def _enter(self, contexts: Iterable[contextlib.AbstractContextManager[Any] | None]) -> None:
        for context in filter(None, contexts):
            self._undo.enter_context(context)

    def _expect_gradients(self) -> None:
        """The clipping functions are wrapped only until the gradients are read, so most runs never call the wrapper."""
        if self._on_final is not None and not self._unread and not self._engine_finishes:
            self._undo_clipping.close()
            self._unread = True
            self._undo_clipping.enter_context(before_clipping(self._last_chance))

    def _on_replay(self) -> None:
        self.replayed_graph = True
        if not self.optimizer_stepped:
            self._expect_gradients()

    def _on_backward(self, _: Tensor) -> None:
        if self._on_final is not None and not self._queued and not is_capturing() and self._is_last_backward():
            self._queued = True
            after_backward(self._gradients_final)

    def _read_rate(self) -> Tensor | float | None:
        groups = (group for item in self.optimizers for group in getattr(item, "param_groups", ()))
        rate = next(groups, {}).get("lr")  # type: ignore[call-overload,unused-ignore]
        return rate.detach().clone() if isinstance(rate, Tensor) else None if rate is None else float(rate)

    def _before_optimizer(self) -> None:
        # A loop may set the rate inside the step. Traced code must not read it, or each value would get a graph.
        if not torch.compiler.is_compiling() and self._in_step and not self._rate_is_final and not is_capturing():
            self.learning_rate, self._rate_is_final = self._read_rate(), True
        self._last_chance()

    def _last_chance(self) -> None:
        if torch.compiler.is_compiling():  # reading them would break the user's graph, and later they are clipped
            self._unread = False
        elif self._unread:
            self._gradients_final()

    def _gradients_final(self) -> None:
        self._queued = False
        if self._on_final is not None and not is_capturing():
            self.gradients_were_read()
            self._on_final()


def _first(answers: Iterable[Answer | None]) -> Answer | None:
    return next((answer for answer in answers if answer is not None), None)
