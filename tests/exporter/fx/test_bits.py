"""`view(dtype)`."""

import pytest
import torch
from torch.export import Dim

import qcompile
from qcompile import api
from tests.support.graphs import assert_same, codes, matches_eager, schedule_of

DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_pair_keeps_the_bits(dtype):
    def model(x):
        views = [x.view(other) for other in DTYPES]
        return views, [each.view(torch.uint8) for each in views]

    raw = codes(5, 64)
    compiled = matches_eager(model, raw[:3].view(dtype), dynamic_shapes=({0: Dim("rows")},))
    assert_same(compiled(raw.view(dtype)), model(raw.view(dtype)))


def test_booleans_scalars_and_float8():
    def model(x):
        odd = (x & 1).view(torch.bool)
        floats = x.view(torch.float8_e4m3fn).float(), x.view(torch.float8_e5m2).float()
        return odd, odd.view(torch.int32), x[200].view(torch.int8), floats

    matches_eager(model, torch.arange(256).to(torch.uint8))


def test_a_weight_in_blocks_of_bytes_stays_narrow():
    blocks = codes(64, 2, 34)
    blocks[..., :2] = torch.rand(64, 2, 1).half().view(torch.uint8)

    def layer(x):
        scales = blocks[..., :2].view(torch.float16).float()
        return x @ (blocks[..., 2:].view(torch.int8) * scales).flatten(1).T

    x = torch.randn(3, 64)
    compiled = qcompile.compile(layer, (x,))
    torch.testing.assert_close(compiled(x), layer(x), rtol=1e-5, atol=1e-3)
    assert "8-bit weights" in schedule_of(compiled)


def test_a_view_sees_a_later_write_but_takes_none():
    def model(x):
        y = x.clone()
        bits = y.view(torch.int32)
        y.neg_()
        return bits

    matches_eager(model, torch.randn(4))
    with pytest.raises(qcompile.UnsupportedError, match="not a plain move"):
        api.capture(lambda x: x.view(torch.int32).add_(1), (torch.randn(4),))
