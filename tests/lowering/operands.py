"""Sizes and operands for products."""

import torch
from hypothesis import strategies as st

from tests import graphs
from tests.graphs import codes

ROWS = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 50])
COLUMNS = st.sampled_from([1, 7, 8, 15, 16, 17, 31, 32, 33, 70, 272])
DEPTHS = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 64, 130])


@st.composite
def weights(draw, *shape):
    """Full-range, extreme and bell-shaped: the last is what can be paired."""
    torch.manual_seed(draw(st.integers(0, 999)))
    kinds = [
        codes(*shape, dtype=torch.int8),
        torch.where(torch.rand(shape) < 0.5, 127, -128),
        (torch.randn(shape) * 22).clamp(-128, 127),
    ]
    return kinds[draw(st.integers(0, 2))].to(torch.int8)


@st.composite
def data(draw, *shape):
    dtype = draw(st.sampled_from([torch.uint8, torch.int8]))
    low, high = graphs.limits(dtype)
    x = codes(*shape, dtype=dtype) if draw(st.booleans()) else torch.full(shape, high, dtype=dtype)
    return x, draw(st.sampled_from([0, low, high, 37]))
