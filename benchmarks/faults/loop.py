"""An ordinary training loop, whose parts a case can replace, and the same for the Trainer."""

import functools
import json
import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from internal_metrics import InternalMetricsCallback, Monitor

from .cases import LONG_STEPS, ONSET
from .data import ROWS, Batch, Stream
from .models import decoder, imbalance
from .trial import Trial

RATE, WARMUP = 2e-3, 10
HEALTHY_STEPS = 100
FAULT_STEPS, EARLY_FAULT_STEPS = 80, 40
"""The length of a run whose fault begins at `ONSET`, and at step 1."""


class Loop:
    """AdamW with a short warm-up and clipping at 1, on a Llama unless another model is given."""

    def __init__(self, trial: Trial, model: Any = None, *, rate: float = RATE, parameters: Any = None) -> None:
        self.trial = trial
        self.model = (decoder() if model is None else model).train()
        self.rate = rate
        self.optimizer = self.new_optimizer(parameters)
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)
        self.autocast: torch.dtype | None = None
        self.clip: float | None = 1.0
        self.stream = Stream(trial.seed + (100 * dist.get_rank() if dist.is_initialized() else 0))
        self.step = 0
        self.monitor: Monitor | None = None
        self._seconds: list[float] = []

    def new_optimizer(self, parameters: Iterable[Any] | None = None) -> torch.optim.Optimizer:
        parameters = parameters or [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(parameters, self.rate, betas=(0.9, 0.95), weight_decay=0.1)

    def use_fp16(self) -> None:
        self.autocast, self.scaler = torch.float16, torch.amp.GradScaler("cpu")

    @property
    def faulty(self) -> bool:
        return self.step >= ONSET

    def schedule(self) -> float:
        return min(1.0, self.step / WARMUP)

    def batch(self) -> Batch:
        return self.stream.text()

    def loss(self, batch: Batch) -> Tensor:
        output = self.model(**batch)
        return output.loss + 0.01 * sum(map(imbalance, output.get("router_logits") or ()))

    def update(self) -> None:
        self.scaler.unscale_(self.optimizer)
        if self.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def run(self, until: int = FAULT_STEPS, after_step: Callable[[], object] = lambda: None) -> None:
        """Train up to and including a step. The first call attaches the monitor."""
        self.monitor = self.monitor or self._attach()
        while self.step < until:
            self.step += 1
            for group in self.optimizer.param_groups:
                group["lr"] = self.rate * self.schedule() * group.get("factor", 1.0)
            batch, began = self.batch(), time.perf_counter()
            with self.monitor.step():
                with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
                    loss = self.loss(batch)
                self.scaler.scale(loss).backward()
                self.update()
                self.zero_grad()
            self._seconds.append(time.perf_counter() - began)
            after_step()

    def run_to_onset(self) -> None:
        self.run(ONSET - 1)

    def resume(self, *, load_optimizer: bool) -> None:
        """Save, and go on with a new optimizer and a new monitor."""
        saved, moments = json.dumps(self.monitor.state_dict()), self.optimizer.state_dict()
        self.monitor.close()
        self.optimizer = self.new_optimizer()
        if load_optimizer:
            self.optimizer.load_state_dict(moments)
        self.monitor = self._attach()
        self.monitor.load_state_dict(json.loads(saved))

    def wait(self) -> None:
        """From the onset, lose twice the time of a healthy step, and at least 0.1 s."""
        if self.faulty:
            time.sleep(max(0.1, 2 * statistics.median(self._seconds[: ONSET - 1])))

    def change_output(self, name: str, change: Callable[[Tensor], Tensor], steps: range = range(ONSET, 1000)) -> None:
        """Pass a module's output through a function on some steps. Call it before `run`."""
        module = self.model.get_submodule(name)
        module.register_forward_hook(lambda _, __, output: change(output) if self.step in steps else None)

    def _attach(self) -> Monitor:
        scaler = self.scaler if self.scaler.is_enabled() else None
        monitor = Monitor(self.model, optimizer=self.optimizer, scaler=scaler, **self.trial.settings)
        return self.trial.cleanup.enter_context(monitor)


class LongLoop(Loop):
    """With a warm-up of 100 steps, and a cosine down to a tenth."""

    schedule_began = 0

    def schedule(self) -> float:
        step = self.step - self.schedule_began
        return min(step / 100, 0.55 + 0.45 * math.cos(math.pi * step / LONG_STEPS))


def scale_gradient(values: Tensor, factor: float) -> Tensor:
    """The same values, whose gradient is multiplied on its way back."""
    values = values.clone()
    values.register_hook(functools.partial(torch.mul, other=factor))
    return values


def arguments(trial: Trial, kind: Any = transformers.TrainingArguments, **options: Any) -> Any:
    """A trainer's defaults, among them a rate that falls to 0, on a CPU."""
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    run = {"use_cpu": True, "bf16": False, "seed": trial.seed, "gradient_checkpointing": False}
    run |= {"max_steps": HEALTHY_STEPS, "per_device_train_batch_size": ROWS}
    return kind(output_dir=str(trial.folder), **quiet | run | options)


def callbacks(trial: Trial) -> list[Any]:
    return [InternalMetricsCallback(**trial.settings)]


def trainer(trial: Trial, model: Any, dataset: Any, collator: Any = None, **options: Any) -> Any:
    return transformers.Trainer(model, arguments(trial, **options), collator, dataset, callbacks=callbacks(trial))


class StopAt(transformers.TrainerCallback):
    """Save and stop, as a job does whose time is up."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def train_with_a_resume(trial: Trial, dataset: Any, **options: Any) -> None:
    """Two Trainers, the second of which begins at `ONSET`."""
    first = trainer(trial, decoder(), dataset, learning_rate=RATE, warmup_steps=WARMUP, **options)
    first.add_callback(StopAt(ONSET - 1))
    first.train()
    second = trainer(trial, decoder(), dataset, learning_rate=RATE, warmup_steps=WARMUP, **options)
    second.train(resume_from_checkpoint=True)
