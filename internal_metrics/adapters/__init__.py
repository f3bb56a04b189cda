"""What is particular to each training engine: one `Adapter` in each file, and `Training`, which asks them all."""

# Importing a module registers its adapter. Where two answer the same question, the earlier one is taken.
from . import accelerate as accelerate
from . import cuda_graphs as cuda_graphs
from . import deepspeed as deepspeed
from . import deepspeed_moe as deepspeed_moe
from . import dtensor as dtensor
from . import fsdp as fsdp
from . import grad_scaler as grad_scaler
from . import megatron as megatron
from . import pipelining as pipelining
from . import transformers as transformers
