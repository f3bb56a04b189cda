"""Scenarios for two ranks: DeepSpeed's MoE layer under its engine, with expert parallelism and no mesh."""

import os
import sys

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as by_expert_group
from torch import nn

from internal_metrics import Monitor

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # gloo serves, and needs no compiler


class Model(nn.Module):
    def __init__(self, top_k):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 8), nn.Linear(8, 32)
        self.layers = nn.ModuleList([MoE(8, nn.Linear(8, 8), 4, ep_size=2, k=top_k, min_capacity=1)])

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        mixed, balance, self.counts = self.layers[0](x)
        return self.head(x + mixed).square().mean() + balance


def values(folder, top_k):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    torch.manual_seed(0)
    model, served = Model(int(top_k)), []
    layer = model.layers[0].deepspeed_moe
    layer.experts.register_forward_pre_hook(lambda _, args: served.append(args[0].any(-1).sum().item()))
    engine = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(by_expert_group({"name": "all", "params": list(model.parameters())})),
        config={"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.1, "zero_optimization": {"stage": 2}},
    )[0]
    ids = torch.randint(32, (2, 12), generator=torch.Generator().manual_seed(dist.get_rank()))
    logits = model.embedding(ids).double().flatten(0, 1) @ layer.gate.wg.weight.double().T
    with Monitor(engine, interval=1, strict=True) as monitor:
        with monitor.step():
            engine.backward(engine(ids))
            engine.step()
        own = {"norm": float(engine.get_global_grad_norm()), "counts": model.counts, "served": served[0]}
        return own | {"logits": logits.detach(), "record": monitor.latest()}
