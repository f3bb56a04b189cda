"""The examples for torchtitan, OLMo-core and Megatron-Core on one CPU rank, with and without their one line."""

import importlib
import os
import re
import sys

import torch
import torch.distributed as dist

from tests.autoattach.support import CONFIG, ROOT, run_forked

TITAN = "--module llama3 --config llama3_debugmodel --training.steps 1 --training.disable_cuda_graphs --debug.seed 0"
EXAMPLES = {"torchtitan": ("titan", TITAN), "olmo": ("olmo", "out"), "megatron": ("megatron_core", "out")}


def main(name, edited):
    example, arguments = EXAMPLES[name]
    source = (ROOT / f"examples/frameworks/{example}.py").read_text()
    if edited:
        source = re.sub(r"interval=\d+", f"**{CONFIG}", source)
    else:
        source = re.sub(r".*(the one line|internal_metrics|attached\.).*\n", "", source)
    if name != "olmo":
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sys.argv[1:] = arguments.split()
    torch.manual_seed(0)
    exec(compile(source, example, "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
    importlib.import_module(f"tests.frameworks.{sys.argv[1]}_cpu")
    run_forked(main, sys.argv[1:])
