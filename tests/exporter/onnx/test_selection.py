"""Selection, combining writes and Einsum from ONNX, against ONNX Runtime."""

import numpy as np
import pytest

import qcompile
from qcompile.testing import assert_fully_folded
from tests.support.onnx_graphs import all_as_written, model_of

TARGETS = pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
rng = np.random.default_rng(0)


def tied(*shape):
    """Their sums and products are exact."""
    return np.float32(rng.integers(-2, 3, shape) / 2)


def agrees(model, target, *cases):
    compiled = qcompile.compile(model, target=target)
    for inputs in cases:
        for ours, theirs in zip(compiled(*inputs), all_as_written(model, *inputs), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    return compiled


@pytest.mark.slow
@TARGETS
def test_distinct_elements_and_rows(target):
    model = model_of(
        """(float[n, 2] x) => (float[?] a, int64[?] b, int64[?] c, int64[?] d,
                               float[?, 2] e, int64[?] f, int64[?] g, int64[?] h) {
            a, b, c, d = Unique<sorted = 0>(x)  e, f, g, h = Unique<axis = 0>(x) }"""
    )
    agrees(model, target, *([tied(n, 2)] for n in (1, 7, 200)))


@TARGETS
def test_writes_that_combine(target):
    model = model_of(
        """(float[n, 20] x, int64[m, 20] at, int64[m, 1] rows, float[m, 20] new)
            => (float[n, 20] a, float[n, 20] b, float[n, 20] c, float[n, 20] d) {
            a = ScatterElements<reduction = "max">(x, at, new)
            b = ScatterElements<reduction = "mul">(x, at, new)
            c = ScatterND<reduction = "min">(x, rows, new)
            d = ScatterND<reduction = "mul">(x, rows, new) }"""
    )
    cases = [
        (tied(n, 20), rng.integers(-n, n, (m, 20)), rng.integers(-n, n, (m, 1)), tied(m, 20))
        for n, m in [(3, 3), (40, 30)]
    ]
    agrees(model, target, *cases)


@TARGETS
def test_marks_diagonals_and_bit_patterns(target):
    model = model_of(
        """(float[n, m] x) => (float[n, m] a, float[n, m] b, int32[n, m] c, int32[n, m] d) {
            a = Hardmax(x)  b = Hardmax<axis = 0>(x)
            c = EyeLike<k = -1, dtype = 6>(x)  d = BitCast<to = 6>(x) }""",
        26,
    )
    agrees(model, target, [tied(3, 5)], [tied(40, 1)])


def test_an_old_hardmax_marks_one_element_of_all_later_axes():
    graph = "(float[2, 3, 4] x) => (float a, float b) { a = Hardmax(x)  b = Hardmax<axis = -1>(x) }"
    agrees(model_of(graph, 11), "cpu", [tied(2, 3, 4)])


@TARGETS
def test_sequences_of_codes_are_reversed_and_cached_as_codes(target):
    model = model_of(
        """(uint8[n, 2, 6, 8] cache, uint8[n, 2, m, 8] new, int64[n] at)
            => (uint8 a, uint8 b, uint8 c) {
            old = DequantizeLinear(cache, s, z)  real = DequantizeLinear(new, t, z)
            line = TensorScatter(old, real, at)  a = QuantizeLinear(line, t, z)
            far = Mul(at, five)  ring = TensorScatter<mode = "circular">(old, real, far)
            b = QuantizeLinear(ring, s, z)
            back = ReverseSequence<batch_axis = 0, time_axis = 1>(old, at)
            c = QuantizeLinear(back, t, z) }""",
        24,
        s=np.float32(0.03),
        t=np.float32(0.02),
        z=np.uint8(100),
        five=np.int64(5),
    )

    def case(length, *at):
        shapes = (len(at), 2, 6, 8), (len(at), 2, length, 8)
        return *(rng.integers(0, 256, shape, np.uint8) for shape in shapes), np.int64(at)

    compiled = agrees(model, target, case(1, 2), case(4, 0, 2, 1))
    assert_fully_folded(compiled)
    for bad in (case(5, 2), case(1, 3), case(1, -1)):
        with pytest.raises(IndexError):
            compiled(*bad)


@TARGETS
def test_einsum_with_ellipses_diagonals_broadcasts_and_three_operands(target):
    equations = {
        "...ii->...i": "x",
        "...ji": "x",
        "bii": "x",
        "...ij,...jk->...ik": "x, y",
        "bij,bjk->bik": "x, y",
        "bij,bij->bj": "x, column",
        "bij,cjk,bkl->bil": "x, y, x",
        "iij,bjk,bkk->k": "cube, x, x",
    }
    nodes = [f'r{n} = Einsum<equation = "{e}">({equations[e]})' for n, e in enumerate(equations)]
    model = model_of(
        "(float[n, 3, 3] x, float[1, 3, 3] y, float[n, 3, 1] column, float[3, 3, 3] cube) => "
        f"({', '.join(f'float r{n}' for n in range(len(nodes)))}) {{ {' '.join(nodes)} }}"
    )
    agrees(
        model,
        target,
        *([tied(n, 3, 3), tied(1, 3, 3), tied(n, 3, 1), tied(3, 3, 3)] for n in (1, 4)),
    )
