"""Import this first to run Megatron-Core on a CPU. Only the device is stood in for: streams, its name and its RNG."""

import contextlib
import functools
import os
import typing
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # its fused functions would each go through Inductor

import torch
import torch.distributed as dist
import typing_extensions


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        return factory(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    return make


def _cuda_type_name(tensor, *args, _type=torch.Tensor.type, **kwargs):
    """Its optimizers sort parameters by these names."""
    found = _type(tensor, *args, **kwargs)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


def _all_to_all(output, input, output_split_sizes=None, input_split_sizes=None, _run=dist.all_to_all_single, **kwargs):
    sizes = [None if split is None else list(map(int, split)) for split in (output_split_sizes, input_split_sizes)]
    return _run(output, input, *sizes, **kwargs)


for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
    setattr(torch, name, _on_cpu(getattr(torch, name)))
for name in ("Stream", "current_stream", "default_stream", "stream", "synchronize"):
    setattr(torch.cuda, name, mock.MagicMock())
torch.cuda.current_device = lambda: "cpu"
torch.cuda.is_current_stream_capturing = lambda: False
torch.Tensor.cuda = lambda tensor, *_, **__: tensor
torch.Tensor.record_stream = lambda *_: None
torch.Tensor.type = _cuda_type_name
dist.all_to_all_single = _all_to_all
typing.override = typing_extensions.override  # `megatron.training` is written for Python 3.12

from megatron.core.tensor_parallel.random import CudaRNGStatesTracker  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.transformer.torch_norm import WrappedTorchNorm  # noqa: E402


def _norm(cls, config, hidden_size, eps=1e-5, **_):
    """Transformer Engine's RMSNorm, which unlike Megatron's fallback allows sequence parallelism."""
    norm = torch.nn.RMSNorm(hidden_size, eps)
    norm.weight.sequence_parallel = config.sequence_parallel
    return norm


CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
WrappedTorchNorm.__new__ = _norm
moe_utils.te_general_gemm = None
