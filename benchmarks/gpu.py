"""For whoever has a GPU: our values against float64 on each installed backend, and the cost of the default settings.

It prints Markdown. The workloads are the layers of real models in bfloat16, as many as fit in 80 GB.
Run it in the environment in which you train, since that has your backends. `--dry-run` needs no GPU.
"""

import argparse
import contextlib
import copy
import gc
import statistics
import traceback
from collections.abc import Iterator
from typing import NamedTuple

import gpu_accuracy
import torch
import transformers
from pairs import compare
from transformers import AutoModelForCausalLM
from workloads import FULL_SIZE, NEVER, Workload, dense, monitored, reference

INTERVAL = 10
HEADER = "| Workload | Layers | Bare step | Control | Not sampled | Sampled | Average |\n|---|---|---|---|---|---|---|"


class Shrunk(Workload):
    """For a dry run: the same kind of model and batch, in a size for a CPU."""

    def config(self, layers: int) -> transformers.PretrainedConfig:
        return (reference if self.moe else dense)(num_hidden_layers=layers, hidden_size=32, vocab_size=64)

    def batch(self) -> dict[str, torch.Tensor]:
        batch = Workload.batch(self._replace(length=16))
        return {name: values.where(values < 0, values % 64) for name, values in batch.items()}


class Small(Workload):
    """SmolLM2-135M's sizes, at which the host sets the pace."""

    def config(self, layers: int) -> transformers.PretrainedConfig:
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
        return transformers.LlamaConfig(**sizes, vocab_size=49152, num_hidden_layers=layers, use_cache=False)

    def batch(self) -> dict[str, torch.Tensor]:
        return {name: values.where(values < 0, values % 49152) for name, values in super().batch().items()}


WORKLOADS = FULL_SIZE | {"small": Small(False, 8, 512, True, 30)}


class Training(NamedTuple):
    """Calling it takes one step with clipping and fused AdamW."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    batch: dict

    def __call__(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        self.model(**self.batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def trainings(workload: Workload, layers: int, device: str, compiled: str | None) -> Iterator[Training]:
    """Copies of one model that share their parameters, so that each can have hooks of its own."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(workload.config(layers), dtype=torch.bfloat16).train()
        batch = workload.batch()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    while True:
        shell = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        for layer in shell.model.layers if compiled else ():
            layer.compile(fullgraph=True, mode=compiled)
        yield Training(shell, optimizer, batch)


def measure(workload: Workload, layers: int, device: str, rounds: int, preset: str, compiled: str | None) -> str:
    """One row of the table."""
    copies = trainings(workload, layers, device, compiled)
    with contextlib.ExitStack() as stack:
        steps = {"bare": next(copies), "control": next(copies)}
        steps |= {name: monitored(stack, next(copies), preset, n) for name, n in (("idle", NEVER), ("sampled", 1))}
        wait = torch.get_device_module(device).synchronize
        waiting = {name: lambda step=step: (step(), wait()) for name, step in steps.items()}
        ratios = compare(waiting, rounds, warmup=4 if compiled else 2)
    average = statistics.fmean([ratios["idle"].median] * (INTERVAL - 1) + [ratios["sampled"].median])
    cells = [f"{ratios['bare'].seconds * 1000:.0f} ms", *(ratios[name] for name in ("control", "idle", "sampled"))]
    return " | ".join(map(str, [layers, *cells, f"{average:.3f}"]))


def row(name: str, options: argparse.Namespace) -> tuple[str, bool]:
    """A workload's cells, and whether nothing failed. It halves the layers until they fit."""
    workload, device, layers = Shrunk(*WORKLOADS[name]), "cpu", 1
    if not options.dry_run:
        workload, device = WORKLOADS[name], "cuda"
        layers = max(1, round(workload.layers_in_80_gb * min(1, torch.cuda.mem_get_info()[1] / 85e9)))
    while layers:
        try:
            return measure(workload, layers, device, options.rounds, options.preset, options.compile), True
        except torch.OutOfMemoryError:
            layers //= 2
        except Exception as error:  # the other workloads may still run
            traceback.print_exc()
            return f"{layers} | **failed**: {gpu_accuracy.one_line(error)} | | | |", False
        finally:
            gc.collect()
            torch.cuda.empty_cache()
    return "1 | does not fit on this card | | | |", True


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}, for their cost alone")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--preset", default="standard", choices=["light", "standard", "full"])
    parser.add_argument("--compile", metavar="MODE", help="compile each block, e.g. default or reduce-overhead")
    parser.add_argument("--dry-run", action="store_true", help="try the script on the CPU, with tiny models")
    options = parser.parse_args(arguments)
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)!r}. Choose from {', '.join(WORKLOADS)}.")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if not (options.dry_run or torch.cuda.is_available()):
        parser.exit(1, f"This benchmark needs a GPU, and torch {torch.__version__} sees none. --dry-run needs none.\n")
    device = "A dry run on the CPU, whose times mean nothing" if options.dry_run else torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    accuracy, passed = ("", True) if options.workloads else gpu_accuracy.table("cpu" if options.dry_run else "cuda")
    print(f"{accuracy}\n\n{HEADER}".lstrip(), flush=True)
    for name in options.workloads or WORKLOADS:
        cells, ran = row(name, options)
        print(f"| {name} | {cells} |", flush=True)
        passed &= ran
    parser.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
