"""Sizes and operands for products."""

import torch
from hypothesis import strategies as st

from tests.support import graphs
from tests.support.graphs import codes, dq_channels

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


def grouped_weights(draw, columns, depth, bits, groups=(8, 16, 32, 64, 256)):
    """Codes of some width, and a function that dequantizes them in groups, exactly."""
    group, reach = draw(st.sampled_from(groups)), 2 ** draw(bits) // 2
    groups = -(-depth // group)
    w = torch.randint(-reach, reach, (columns, groups, group), dtype=torch.int8)
    w[0], w[-1] = -reach, reach - 1
    scales = 2.0 ** torch.randint(-1, 2, (columns * groups,))
    zeros = torch.randint(-reach, reach, scales.shape) * draw(st.booleans())
    return groups * group, lambda: dq_channels(w.flatten(0, 1), scales, zeros, 0).view(columns, -1)
