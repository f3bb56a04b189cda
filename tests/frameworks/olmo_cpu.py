"""Import this first to run OLMo-core on a CPU.

Plain torch stands in for its four Triton kernels that move tokens, and local paths for its cloud clients.
"""

import os
import sys
from pathlib import Path
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch


def _local_path(path, **_):
    if not Path(path).exists():
        raise FileNotFoundError(path)
    return Path(path)


_client = type("Client", (), {"recoverable_errors": ()})
sys.modules["cached_path"] = mock.MagicMock(cached_path=_local_path)
sys.modules["cached_path.schemes"] = mock.MagicMock(S3Client=_client, SchemeClient=_client)

from olmo_core.ops import moe  # noqa: E402

SERVED = []
"""For each call with a capacity, the choices that found room."""


def _gather(x, order, _experts, _ends, top_k):
    return x.repeat_interleave(top_k, 0)[order.long()]


def _scatter(x, order, _experts, weights, _ends, top_k):
    rows = x[order.long().argsort()]
    return (rows if weights is None else rows * weights[:, None]).unflatten(0, (-1, top_k)).sum(1)


def _queues(order, ends, capacity):
    return [queue[:capacity] for queue in order.long().tensor_split(ends[:-1].tolist())]


def _binned_gather(x, order, ends, capacity, top_k):
    queues = _queues(order, ends, capacity)
    SERVED.append(sum(map(len, queues)))
    return torch.stack([torch.nn.functional.pad(x[q // top_k], (0, 0, 0, capacity - len(q))) for q in queues])


def _binned_scatter(x, order, weights, ends, top_k):
    queues = _queues(order, ends, x.shape[1])
    served = torch.cat([rows[: len(queue)] for rows, queue in zip(x, queues, strict=True)])
    rows = x.new_zeros(len(order), x.shape[2]).index_copy(0, torch.cat(queues), served)
    return (rows if weights is None else rows * weights[:, None]).unflatten(0, (-1, top_k)).sum(1)


moe.gather, moe.scatter, moe.binned_gather, moe.binned_scatter = _gather, _scatter, _binned_gather, _binned_scatter
