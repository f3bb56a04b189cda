"""A small mixture of experts in Megatron-Core: `torchrun --nproc-per-node 2 megatron_core.py runs/megatron`."""

import os
import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

from internal_metrics.integrations.megatron import attach

ROWS, LENGTH, VOCABULARY = 2, 16, 128

if not dist.is_initialized():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
torch.manual_seed(0)
if torch.cuda.is_available():
    model_parallel_cuda_manual_seed(0)

config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    normalization="RMSNorm",
    add_bias_linear=False,
    use_cpu_initialization=True,
    num_moe_experts=8,
    moe_token_dispatcher_type="alltoall",
    expert_model_parallel_size=dist.get_world_size(),
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(config, get_gpt_layer_local_spec(num_experts=8, normalization="RMSNorm"), VOCABULARY, LENGTH).cuda()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3), [model])

attached = attach(model, optimizer, folder=sys.argv[1], interval=2)  # the one line


def forward(batches, model):
    ids = next(batches)
    positions = torch.arange(LENGTH).expand(ROWS, -1).cuda()
    future = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool().cuda()
    return model(ids[:, :-1], positions, future, labels=ids[:, 1:]), lambda losses: (losses.mean(), {})


torch.manual_seed(dist.get_rank())
batches = iter(torch.randint(VOCABULARY, (8, ROWS, LENGTH + 1)).cuda())
for _ in range(4):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=batches,
        model=model,
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=ROWS,
        forward_only=False,
    )
    optimizer.step()
attached.close()
