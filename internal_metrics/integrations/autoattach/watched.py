"""The monitor of one model in a plain loop, and which of its optimizers have stepped."""

import itertools
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from ...hooks.discovery.wrappers import unwrap
from .callbacks import Added
from .models import parameters_of
from .process import PROCESS


class Watched(Added):
    """A step is open from a training forward pass until each of the model's optimizers has stepped."""

    def __init__(self, model: nn.Module, optimizers: list[Any], scaler: Any, before: "Watched | None") -> None:
        super().__init__()
        self.model, self.bare, self.optimizers, self.scaler = model, unwrap(model), optimizers, scaler
        self.module_ids = {id(module) for module in model.modules()}
        self.engine: Any = next((item for item in optimizers if isinstance(item, nn.Module)), None)
        self.trains_in_eval_mode = True
        """A script may never call `train()`, as on a model from `from_pretrained`. The first step tells."""
        self.optimizer_ids = {id(item) for item in optimizers}
        self.stepped: set[int] = set()
        self._expected = set(self.optimizer_ids)
        self._has_stepped = False
        state = None
        if before is not None and before.bare is self.bare and before.monitor is not None:
            state = before.monitor.state_dict()
        self._is_fresh = state is None
        if before is not None:
            before.close()
        self.steps = state["step"] if state else _steps_taken(optimizers)
        is_main_rank = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
        # ZeroRedundancyOptimizer keeps an optimizer for this rank's share, whose state is not the model's.
        shares = [vars(item).get("optim") for item in optimizers]
        given = [item for item in optimizers if item is not self.engine and item not in shares]
        self._monitor = self._start(model, ".", is_main_rank, [], self.steps, state, optimizer=given, scaler=scaler)
        if is_main_rank:
            self._state_limits()

    @property
    def in_step(self) -> bool:
        """Whether the monitor's step is open."""
        return self._monitor.in_step

    def begin_step(self) -> None:
        """Before the step's first forward pass."""
        self.stepped = set()
        self._monitor.begin_step()

    def note_step(self, optimizer: Any) -> None:
        """An optimizer has stepped, or a scaler has skipped its step."""
        self._expected.add(id(optimizer))
        if self.in_step:
            self.stepped.add(id(optimizer))

    def waits_for(self, optimizer: Any) -> bool:
        """Whether a step is not over without this optimizer's."""
        return id(optimizer) in self._expected

    @property
    def is_updated(self) -> bool:
        """Whether some optimizer has stepped in the open step."""
        return self.in_step and bool(self.stepped)

    @property
    def all_stepped(self) -> bool:
        """Whether the step is over."""
        return len(self.stepped) == len(self._expected)

    def end_step(self) -> None:
        """After the optimizers. One that sat out the first step is not waited for, until it does step."""
        if not self._has_stepped:
            self._expected, self._has_stepped = self.stepped or self._expected, True
        self.stepped, self.steps = set(), self.steps + 1
        self.trains_in_eval_mode = not self.bare.training
        self._monitor.end_step()

    def exit_if_asked(self) -> None:
        """The script does not look at `should_stop`, so `on_alert="stop"` ends it."""
        if self._monitor.should_stop:
            self.close()
            raise SystemExit(f"internal-metrics: stopped after step {self.steps}, as on_alert asks.")

    def count_unseen_step(self) -> None:
        """The optimizer has stepped without a forward pass that we saw."""
        self.steps += 1
        self._monitor.load_state_dict(self._monitor.state_dict() | {"step": self.steps})

    def close(self, *, error: bool = False) -> None:
        """Write the last steps, and detach."""
        self._stop(error=error)

    def file_without_steps(self) -> Path | None:
        """The run file, if no step has ended. Ask before `close()`, which writes the unfinished step to it."""
        if self._is_fresh and not self._has_stepped and not self.stepped and self._run_file is not None:
            return Path(self._run_file.describe(), self._run_file.state_dict()["file"])
        return None

    def _state_limits(self) -> None:
        if self.config.on_alert == "save":
            PROCESS.say("on_alert='save' needs a trainer that saves checkpoints. In this loop, alerts only warn")
        own = {id(parameter) for parameter in self.model.parameters()}
        if outside := set().union(*map(parameters_of, self.optimizers)) - own:
            PROCESS.say(
                f"only {type(self.bare).__name__} is watched. The optimizer has {len(outside)} more parameter tensors, "
                "which grad_norm and the other totals leave out"
            )


def _steps_taken(optimizers: list[Any]) -> int:
    """The optimizers' own count, which a resumed run has loaded. Some keep none, such as SGD."""
    counts = [0]
    for optimizer in optimizers:
        if isinstance(optimizer, nn.Module):
            return int(optimizer.global_steps)  # type: ignore[arg-type]
        states = itertools.chain(optimizer.param_groups, itertools.islice(optimizer.state.values(), 8))
        counts += [int(state["step"]) for state in states if isinstance(state, dict) and "step" in state]
    return max(counts)
