"""Sums of squares by layer."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from internal_metrics.parameters.norms import WeightedSums, sums_of_squares


def test_mixed_and_empty_tensors_keep_their_order():
    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.float32, torch.bfloat16]
    tensors = [torch.randn(size).to(dtype) for size, dtype in zip([3, 0, 5, 7, 2], dtypes, strict=True)]
    expected = [tensor.double().square().sum().item() for tensor in tensors]
    assert sums_of_squares(tensors, torch.device("cpu")).tolist() == pytest.approx(expected, rel=1e-5)


def test_off_the_cpu_the_operations_do_not_grow_with_the_layers():
    class Operations(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **(kwargs or {}))

    def operations(layers):
        tensors = [torch.empty(4, dtype=dtype, device="meta") for dtype in (torch.bfloat16, torch.float32) * layers]
        groups = {layer: [(2 * layer, 1.0), (2 * layer + 1, 0.5)] for layer in range(layers)}
        with Operations() as mode:
            sums = WeightedSums(groups, tensors[0].device)(sums_of_squares(tensors, tensors[0].device))
        assert len(sums) == layers
        return mode.count

    assert 0 < operations(2) == operations(20)


def test_off_the_cpu_any_number_of_tensors_is_read():
    tensors = [torch.empty(4, 4, device="meta")] * 1030 + [torch.empty(4, 4, device="meta")[:, :2]]
    assert sums_of_squares(tensors, tensors[0].device).shape == (1031,)
