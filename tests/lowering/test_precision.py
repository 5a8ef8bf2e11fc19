"""Float results at lengths and values where a plain formula fails. The oracle is float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import qcompile
from tests.support.graphs import assert_same, dq, schedule_of
from tests.support.op_samples import assert_keeps_tolerance
from tests.support.routes import NATIVE_TARGETS

LONG = 1 << 16


def flat(*shape):
    """Equal terms round the same way at every step, which is the worst case."""
    return torch.full(shape, 0.7)


SUMS = {
    "whole": (lambda x: x.sum(), [(1 << 22,)]),
    "columns": (lambda x: x.mean(0), [(LONG, 40)]),
    "strided": (lambda x: x[::7].sum(), [(7 * LONG,)]),
    "short rows": (lambda x: x.sum((0, 2)), [(LONG, 2, 3)]),
    "long rows": (lambda x: x.sum((0, 2)), [(4000, 2, 40)]),
    "pool": (lambda x: F.avg_pool2d(x, 200), [(1, 8, 200, 200)]),
    "running": (lambda x: x.cumsum(0), [(6000, 2)]),
    "matmul": (torch.mm, [(9, LONG), (LONG, 17)]),
    "one row": (torch.mm, [(1, LONG), (LONG, 17)]),
    "convolution": (F.conv2d, [(1, 400, 9, 9), (4, 400, 7, 7)]),
    "bag": (lambda x: F.embedding_bag(torch.zeros(1, LONG, dtype=torch.long), x), [(2, 16)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_keeps_its_tolerance(name, target):
    model, shapes = SUMS[name]
    inputs = [flat(*shape) for shape in shapes]
    expected = model(*(x.double() for x in inputs)).float()
    assert_keeps_tolerance(qcompile.compile(model, inputs, target)(*inputs), expected)


@pytest.mark.parametrize("rows", [1, 9])
def test_a_long_weight_only_product(rows):
    x, w = flat(rows, LONG), torch.full((16, LONG), 3, dtype=torch.int8)
    compiled = qcompile.compile(lambda x: F.linear(x, dq(w, 0.1, 0)), (x,))
    assert "bit weights" in schedule_of(compiled)
    assert_keeps_tolerance(compiled(x), F.linear(x.double(), dq(w, 0.1, 0).double()).float())


def test_symbolic_lengths_threads_and_infinity():
    def model(x):
        return x.var(1), x.sum(0)

    x = torch.rand(3, 1 << 21) + 100
    compiled = qcompile.compile(
        model, (x[:, :9].clone(),), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},)
    )
    for each in (x, x.view(-1, 3)):
        results = compiled(each)
        for ours, precise in zip(results, model(each.double()), strict=True):
            assert_keeps_tolerance(ours, precise.float())
        torch.set_num_threads(5)
        assert_same(compiled(each), results)
    x[0, 0] = torch.inf
    assert compiled(x.view(-1, 3))[1][0] == torch.inf


def test_log_softmax_of_large_values():
    x = torch.tensor([[1e4, 1e4 + 1, 1e4 - 1, 1e4], [-1e9] * 4])
    assert_keeps_tolerance(qcompile.compile(lambda x: x.log_softmax(1), (x,))(x), x.log_softmax(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 2, 1), (2, 3, 1), (3, 2, 2), (4, 2, 3), (3, 1, 2)]
)
def test_nan_reaches_only_its_own_window_of_a_transposed_convolution(size, stride, dilation):
    x, w, bias = torch.randn(2, 4, 6, 5), torch.randn(4, 3, size, size), torch.randn(6)
    x[0, 0, 2, 3] = torch.nan

    def model(x):
        return F.conv_transpose2d(x, w.to(x.dtype), bias.to(x.dtype), stride, 1, 0, 2, dilation)

    assert_keeps_tolerance(qcompile.compile(model, (x,))(x), model(x.double()).float())


@pytest.mark.slow
@pytest.mark.parametrize("target", NATIVE_TARGETS)
@pytest.mark.parametrize("length", [7, 64, 1000, 70001])
def test_an_extreme_sees_nan_and_infinity_in_any_lane(length, target):
    def model(x):
        return x.amax(1), x.amin(1), x[0].max(), x[-1].min(), x.min()

    x = torch.randn(40, length)
    for row, special in enumerate([torch.nan, torch.inf, -torch.inf] * 12):
        x[row, (row * 37 - 1) % length] = special
    compiled = qcompile.compile(model, (x,), target)
    torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0, equal_nan=True)
