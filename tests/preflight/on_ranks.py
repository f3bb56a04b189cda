"""A script for torchrun that knows nothing of us, with the mistake that its argument names."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from .programs import MLP
from .recipe import Recipe

mistake = sys.argv[1]
dist.init_process_group("gloo")
recipe, rank = Recipe(), dist.get_rank()
signal.signal(signal.SIGTERM, lambda *_: torch.save({}, "last.pt"))
with open(f"pid{rank}", "w") as file:
    file.write(str(os.getpid()))
torch.manual_seed(0 if mistake == "same_data" else rank + 1)
model = recipe.model
if mistake == "sharded_leak":
    recipe.after(MLP, lambda output: output - output.mean(0))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
elif mistake not in ("by_hand", "summed"):
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
while True:
    for _ in range(2):
        ((model.module if mistake == "bypassed" else model)(**recipe.batch()).loss / 2).backward()
    for parameter in model.parameters() if mistake in ("by_hand", "summed") else ():
        dist.all_reduce(parameter.grad)
        parameter.grad /= 2 if mistake == "by_hand" else 1
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    if mistake == "saves" and rank == 0:
        torch.save({}, "last.pt")
