import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from tests.support import c_runner, programs
from tests.support.graphs import assert_same, codes, dq, native, q, schedule_of
from tests.support.onnx_graphs import as_written, model_of

TARGETS = pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.int8, torch.int64]


def stable(x, count, dim=-1, largest=True):
    """Eager's sort can keep equal elements in order, and its topk cannot."""
    return [part.narrow(dim, 0, count) for part in x.sort(stable=True, dim=dim, descending=largest)]


@pytest.mark.slow
@TARGETS
@given(st.data(), st.sampled_from([1, 2, 7, 33, 200]), st.sampled_from(DTYPES), st.booleans())
def test_values_and_positions(target, draws, length, dtype, largest):
    count, dim = draws.draw(st.integers(0, length)), draws.draw(st.integers(0, 2))
    x = (torch.randn(3, 2, length) * 9).round().movedim(2, dim).contiguous()
    special = torch.tensor([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0])[torch.randint(6, x.shape)]
    x = (
        x.where(torch.rand(x.shape) < 0.9, special).to(dtype)
        if dtype.is_floating_point
        else x.long().to(dtype)
    )
    compiled = qcompile.compile(lambda x: list(x.topk(count, dim, largest)), (x,), target)
    assert_same(compiled(x), stable(x, count, dim, largest))
    if target == "cuda-sim" and length > 32 and dtype.itemsize < 8:
        wanted = "by a warp" if count <= 16 else "merged in runs"
    else:
        wanted = "heap" if count > 12 or dtype.itemsize == 8 else "registers"
    assert not count or wanted in schedule_of(compiled)
    assert qcompile.validate(compiled, lambda x: list(x.topk(count, dim, largest)), (x,)).ok


@TARGETS
def test_symbolic_sizes_and_one_unused_result(target):
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    compiled = qcompile.compile(
        lambda x: x.topk(3).indices + 1, (torch.randn(4, 9),), target, shapes
    )
    for x in (
        torch.randn(1, 3),
        torch.randn(300, 1000),
        torch.arange(99.0)[None],
        torch.randn(0, 5),
    ):
        assert_same(compiled(x), x.topk(3).indices + 1)
    with pytest.raises(qcompile.InputError):
        compiled(torch.randn(4, 2))


@pytest.mark.parametrize(("scale", "folds"), [(0.03, True), (-0.03, False), (0.0, False)])
@pytest.mark.filterwarnings("ignore:.*its scale is zero")
def test_codes_are_ranked_only_where_they_keep_the_order(scale, folds):
    def model(x):
        values, positions = dq(x, scale).topk(5)
        return [q(values), positions]

    x = codes(6, 500)
    compiled = qcompile.compile(model, (x,))
    values, positions = stable(dq(x, scale), 5)
    assert_same(compiled(x), [q(values), positions])
    assert ("float" not in str([kernel.result for kernel in compiled.report.kernels])) == folds
    assert "screened" in schedule_of(compiled)


def test_a_native_tensor():
    x = native(4, 50)
    assert_same(qcompile.compile(lambda x: x.topk(4).values, (x,))(x), x.topk(4).values)


@TARGETS
def test_onnx_with_a_count_that_is_an_input(target):
    model = model_of(
        "(float[n, 3] x, int64[1] k) => (int64[m, 3] at) { y, at = TopK<axis=0, largest=0>(x, k) }"
    )
    compiled, x = (
        qcompile.compile(model, target=target),
        np.random.default_rng(0).integers(0, 5, (40, 3)).astype(np.float32),
    )
    for count in (1, 17, 40):
        assert np.array_equal(
            compiled(x, np.int64([count])), as_written(model, x, np.int64([count]))
        )
    for count in (-1, 41):
        with pytest.raises(qcompile.InputError):
            compiled(x, np.int64([count]))


@programs.needs(*programs.ARM)
def test_on_arm():
    x = torch.randn(3, 500)
    compiled = qcompile.compile(lambda x: x.topk(9).indices, (x,), "arm-dotprod")
    assert torch.equal(c_runner.run(compiled, x), x.topk(9).indices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.int32])
@pytest.mark.parametrize("largest", [True, False])
def test_hundreds_are_screened_above_a_bar(dtype, largest):
    def model(x):
        return list(x.topk(100, largest=largest))

    shapes = ({1: Dim.AUTO},)
    compiled = qcompile.compile(model, (torch.ones(7, 900, dtype=dtype),), dynamic_shapes=shapes)
    assert "above a bar" in schedule_of(compiled)
    ends = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    for length in (100, 799, 800, 3001):
        x = (torch.rand(7, length) * 250).to(dtype)
        x[1], x[2], x[3] = x[1].sort().values, ends.min, ends.max
        x[4, ::192], x[5, :99], x[6, -99:] = 251, ends.max, ends.min  # few groups hold the best
        if dtype.is_floating_point:
            x[0, ::50] = np.nan
        assert_same(compiled(x), stable(x, 100, -1, largest))
