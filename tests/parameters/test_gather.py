"""A grid's elements are the same however a tensor is cut and laid out."""

import math

import pytest
import torch

from internal_metrics.parameters.gather import Gather, Grid, Request, even_sample

CPU = torch.device("cpu")


def cuts(whole):
    """Several ways to cut a tensor into pieces."""
    flat, third = whole.flatten(), whole.numel() // 3 + 1
    yield [(flat[start : start + third].clone(), start) for start in range(0, len(flat), third)]
    for dim in range(whole.ndim):
        pieces, step = whole.chunk(3, dim), math.ceil(whole.shape[dim] / 3)
        corners = [tuple(n * step * (d == dim) for d in range(whole.ndim)) for n in range(len(pieces))]
        yield list(zip(pieces, corners, strict=True))
        yield [
            (piece.transpose(0, -1).contiguous().transpose(0, -1), at)
            for piece, at in zip(pieces, corners, strict=True)
        ]


@pytest.mark.parametrize("shape", [(5,), (1000,), (300, 7), (7, 300), (130, 96), (4, 33, 20), (200, 1)])
def test_pieces_add_up_to_the_whole_sample(shape):
    whole = torch.arange(1.0, math.prod(shape) + 1).view(shape)
    grid = even_sample(shape, 64)
    expected = whole.flatten()[:: grid.column_step].double()
    assert min(32, whole.numel()) <= len(expected) <= 64
    gather = Gather([Request(shape, grid, 0)], grid.columns)
    for pieces in cuts(whole):
        assert torch.equal(sum(gather([piece], CPU) for piece in pieces), expected)


def test_rows_and_columns():
    whole = torch.arange(1.0, 20 * 30 + 1).view(20, 30)
    gather = Gather([Request((20, 30), Grid(8, 4, 7, 3 * 30), 0, 9)], 7 * 9)
    for pieces in cuts(whole):
        found = sum(gather([piece], CPU) for piece in pieces).view(7, 9)
        assert torch.equal(found[:, :8], whole[::3, ::4].double())
        assert not found[:, 8].any()
