"""ONNX graphs: folds, symbolic sizes and the narrow types."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qcompile
from tests.support.graphs import schedule_of
from tests.support.onnx_graphs import as_written, lookup_model, model_of

RANDOM = np.random.default_rng(0)
SCALES = st.floats(2**-10, 0.5, width=32)
MOVES = [
    "Transpose<perm = [1, 0, 2]>({})",
    "Tile({}, twice)",
    "Gather<axis = 2>({}, picks)",
    "Slice({}, last, before_first, axis_1, last)",
    "Pad({}, widths)",
    'Pad<mode = "edge">({}, widths)',
    "Concat<axis = 1>({0}, {0})",
    "Relu({})",
]


def codes(*shape, dtype=np.uint8):
    return RANDOM.integers(0, 256, shape).astype(dtype)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(MOVES), min_size=1, max_size=4),
    SCALES,
    SCALES,
    st.sampled_from([np.uint8, np.int8]),
)
def test_random_chains_fold_to_one_exact_kernel(moves, before, after, dtype):
    steps = " ".join(f"v{at + 1} = {move.format(f'v{at}')}" for at, move in enumerate(moves))
    name = np.dtype(dtype).name
    model = model_of(
        f"""({name}[n, 5, 37] x) => ({name}[?, ?, ?] y) {{
            v0 = DequantizeLinear(x, s, z)  {steps}  y = QuantizeLinear(v{len(moves)}, t, w) }}""",
        s=np.float32(before),
        t=np.float32(after),
        z=dtype(101),
        w=dtype(7),
        twice=[1, 2, 1],
        picks=[2, -1, 0],
        last=[-1],
        before_first=[-(2**63)],
        axis_1=[1],
        widths=[0, 1, 2, 0, 0, 1],
    )
    compiled = qcompile.compile(model)
    assert compiled.report.folded and not compiled.report.unfolded
    assert len(compiled.report.kernels) == 1
    for x in (codes(1, 5, 37, dtype=dtype), codes(4, 5, 37, dtype=dtype)):
        assert np.array_equal(compiled(x), as_written(model, x))


@settings(max_examples=10)
@given(SCALES, SCALES, SCALES, st.integers(0, 255), st.booleans())
def test_a_sum_of_codes_has_the_sources_bits_for_every_pair(
    a_scale, b_scale, scale, zero, rectified
):
    model = model_of(
        f"""(uint8[256, 1] a, uint8[256] b) => (uint8[256, 256] y) {{
            p = DequantizeLinear(a, r, z)  q = DequantizeLinear(b, s)  sum = Add(p, q)
            kept = {"Relu" if rectified else "Identity"}(sum)  y = QuantizeLinear(kept, t, z) }}""",
        r=np.float32(a_scale),
        s=np.float32(b_scale),
        t=np.float32(scale),
        z=np.uint8(zero),
    )
    b = np.arange(256, dtype=np.uint8)
    assert np.array_equal(qcompile.compile(model)(b[:, None], b), as_written(model, b[:, None], b))


def test_a_sum_of_codes_needs_no_division():
    model = model_of(
        """(uint8[64] a, uint8[64] b) => (uint8[64] y) {
            y = com.microsoft.QLinearAdd(a, r, z, b, s, z, t, z) }""",
        r=np.float32(0.07671943),
        s=np.float32(0.14028511),
        t=np.float32(0.04663177),
        z=np.uint8(132),
    )
    assert [kernel.name for kernel in qcompile.compile(model).report.kernels] == [
        "dequantize+fma+quantize"
    ]


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
)
def test_narrow_floats_round_as_ml_dtypes_does(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    to = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    compiled = qcompile.compile(
        model_of(
            "(float[n] x) => (float[n] y) "
            f"{{ b = Cast<to = {to}, saturate = 0>(x)  y = Cast<to = 1>(b) }}",
            23,
        )
    )
    # Every value, every tie, and the floats on both sides of each.
    exact = np.unique(
        np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype("f")
    )
    exact = exact[np.isfinite(exact)]
    x = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, exact * np.float32(1.07)])
    x = np.concatenate(
        [x, np.nextafter(x, np.float32(np.inf)), np.nextafter(x, np.float32(-np.inf))]
    )
    np.testing.assert_array_equal(compiled(x), x.astype(dtype).astype("f"))


def test_four_bit_inputs_are_read_from_their_low_bits():
    model = model_of("(int4[4] x) => (float[4] y) { y = DequantizeLinear(x, s) }", s=np.float32(2))
    x = np.uint8([0x0F, 0xFF, 0x08, 0x77]).view(ml_dtypes.int4)
    assert qcompile.compile(model)(x).tolist() == [-2, -2, -16, 14]


HEADS = """(float[batch, length, 12] x) => (float[batch, 3, length, 4] y) {
    shape = Shape(x)  b = Gather(shape, zero)  n = Gather(shape, one)
    b1 = Unsqueeze(b, first)  n1 = Unsqueeze(n, first)
    heads = Concat<axis = 0>(b1, n1, rest)  split = Reshape(x, heads)
    turned = Transpose<perm = [0, 2, 1, 3]>(split)
    steps = Range(zero, n, one)  real = Cast<to = 1>(steps)  column = Unsqueeze(real, last)
    y = Add(turned, column) }"""


def heads_model():
    return model_of(HEADS, zero=0, one=1, first=[0], last=[-1], rest=[3, -1])


def test_shape_arithmetic_becomes_symbolic_sizes_even_with_examples():
    model = heads_model()
    compiled = qcompile.compile(model, (np.zeros((2, 5, 12), "f"),))
    assert [kernel.result for kernel in compiled.report.kernels][
        -1
    ] == "float32[batch, 3, length, 4]"
    assert compiled.entry.program.layout.stages == 1
    for shape in ((2, 5, 12), (1, 1, 12), (3, 40, 12)):
        x = RANDOM.standard_normal(shape, "f")
        assert np.array_equal(compiled(x), as_written(model, x))
    assert compiled(np.zeros((2, 0, 12), "f")).shape == (2, 3, 0, 4)


@pytest.mark.parametrize(
    "limits",
    [
        {"batch": 2, "length": (3, 9)},
        {"x": {0: 2, 1: torch.export.Dim("n", min=3, max=9)}},
        ([2, torch.export.Dim("n", min=3, max=9), None],),
    ],
)
def test_dimensions_can_be_pinned_and_bounded(limits):
    compiled = qcompile.compile(heads_model(), dynamic_shapes=limits)
    assert compiled(np.zeros((2, 9, 12), "f")).shape == (2, 3, 9, 4)
    for shape, cause in (
        ((1, 5, 12), r"shape \(2, length"),
        ((2, 10, 12), "at most 9"),
        ((2, 2, 12), "at least 3"),
    ):
        with pytest.raises(qcompile.InputError, match=cause):
            compiled(np.zeros(shape, "f"))


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"width": 2}, "no dimension 'width'"),
        ({"length": (9, 3)}, "needs a size"),
        ({"x": {2: 5}}, "fixes axis 2"),
        (7, "must be a dict"),
    ],
)
def test_wrong_limits_are_refused(limits, cause):
    with pytest.raises(qcompile.InputError, match=cause):
        qcompile.compile(heads_model(), dynamic_shapes=limits)


def test_inputs_go_by_name_and_results_follow_their_library():
    model = model_of(
        "(float[2] self, float[2] b) => (float[2] y, float[2] z) { y = Sub(self, b)  z = Neg(b) }"
    )
    compiled, a, b = qcompile.compile(model), np.float32([5, 7]), np.float32([1, 2])
    for _ in range(2):  # the second call takes the shortcut
        y, z = compiled(b=b, self=a)
        assert (type(y), y.tolist(), z.tolist()) == (np.ndarray, [4, 5], [-1, -2])
    assert compiled(a[::-1], b=b)[0].tolist() == [6, 3]
    assert isinstance(compiled(torch.tensor(a), torch.tensor(b))[0], torch.Tensor)
    with pytest.raises(qcompile.InputError, match="must have dtype float32"):
        compiled(a.view(np.int32), b)


def test_a_bad_index_names_its_node():
    compiled = qcompile.compile(lookup_model())
    with pytest.raises(IndexError, match=r"Gather .*'some'.*index -51 is out of range"):
        compiled(np.int64([-51]))


def test_dynamic_quantization_multiplies_bytes():
    model = model_of(
        """(float[n, 40, 512] x) => (int32[n, 40, 64] y) {
            turned = Transpose<perm = [1, 0, 2]>(x)  codes, s, z = DynamicQuantizeLinear(turned)
            y = MatMulInteger(codes, w, z, w_zero) }""",
        w=RANDOM.integers(100, 160, (512, 64), np.uint8),
        w_zero=np.uint8(128),
    )
    compiled, x = qcompile.compile(model, target="cpu"), RANDOM.standard_normal((3, 40, 512), "f")
    assert np.array_equal(compiled(x), as_written(model, x))
    assert "16-bit" not in schedule_of(compiled) or compiled.entry.program.target.name == "generic"
    # The least and the greatest of each row come from one pass.
    assert compiled.report.kernels[0].result == "float32[40*n, 2, 1]"


def test_softmax_divides_after_the_product_that_follows_it():
    model = model_of(
        "(float[2, 3, 9, 40] x, float[2, 3, 40, 8] v) => (float[2, 3, 9, 8] y) { p = Softmax(x) "
        " y = MatMul(p, v) }"
    )
    compiled = qcompile.compile(model)
    assert (
        compiled.report.kernels[-1].name.endswith("mul")
        and "mat_mul" in compiled.report.kernels[-1].name
    )
    inputs = (
        RANDOM.standard_normal((2, 3, 9, 40), "f") * 9,
        RANDOM.standard_normal((2, 3, 40, 8), "f"),
    )
    np.testing.assert_allclose(compiled(*inputs), as_written(model, *inputs), 1e-5, 1e-5)


def test_one_error_lists_every_unknown_op():
    model = model_of(
        """(float[3, 3] x) => (float y) {
            a = com.microsoft.Inverse(x)  b = Det(a)  y = com.microsoft.Gelu<odd = 1>(b)
            c = com.microsoft.Gelu<odd = 1>(x) }"""
    )
    with pytest.raises(
        qcompile.UnsupportedError, match=r"(?s)Inverse \(node 'a'\).*Det.*attribute 'odd'"
    ):
        qcompile.compile(model)


def test_validation_compares_with_the_graph_as_written():
    model, rows = lookup_model(), (np.arange(50),)
    assert qcompile.validate(qcompile.compile(model), model, rows).ok
    other = lookup_model()
    other.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(np.float32(0.021), "t"))
    assert not qcompile.validate(qcompile.compile(other), model, rows).ok


def test_float64_is_no_narrow_float():
    model = model_of("(float[3] x) => (double[3] y) { d = Cast<to = 11>(x)  y = Mul(d, d) }")
    x = np.float32([0.1, -3, 1e30])
    assert np.array_equal(qcompile.compile(model)(x), x.astype(float) ** 2)


@pytest.mark.parametrize("shapes", [[(1, 3), (3, 1)], [(2, 3), (3, 2)], [(1, 0), (3, 0)]], ids=str)
def test_operands_must_agree_on_each_axis_and_not_only_in_their_elements(shapes):
    model = model_of("(float[a, b] x, float[c, d] y) => (float[?, ?] z) { z = Add(x, y) }")
    x, y = (RANDOM.random(shape, np.float32) for shape in shapes)
    compiled = qcompile.compile(model)
    assert np.array_equal(compiled(x, x), x + x)
    with pytest.raises(qcompile.InputError, match="only equal sizes"):
        compiled(x, y)
    if 1 in x.shape:
        session = qcompile.InferenceSession(model.SerializeToString())
        (result,) = session.run(None, {"x": x, "y": y})
        assert result.shape == (x + y).shape and np.array_equal(result, x + y)


@pytest.mark.parametrize(
    "call", ["Concat<axis = 2>(x, y)", 'Einsum<equation = "ijk,ijk->ijk">(x, y)']
)
def test_other_ops_check_each_axis_too(call):
    model = model_of(f"(float[a, b, 2] x, float[c, d, 2] y) => (float[?, ?, ?] z) {{ z = {call} }}")
    compiled, x = qcompile.compile(model), RANDOM.random((1, 3, 2), np.float32)
    assert np.array_equal(compiled(x, x), as_written(model, x, x))
    with pytest.raises(qcompile.InputError, match="only equal sizes"):
        compiled(x, x.reshape(3, 1, 2))


def test_a_feature_pyramid_of_any_size_stays_channels_last():
    model = model_of(
        """(float[1, 16, h, w] x) => (float[1, 16, ?, ?] y) {
            fine = Conv(x, kernel)
            coarse = Conv<strides = [2, 2]>(fine, kernel)
            up = Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(
                coarse, , twice)
            both = Add(fine, up)
            y = Conv(both, kernel)
        }""",
        kernel=RANDOM.integers(-3, 4, (16, 16, 1, 1)).astype(np.float32),
        twice=np.float32([1, 1, 2, 2]),
    )
    compiled, x = qcompile.compile(model), RANDOM.integers(-3, 4, (1, 16, 6, 10)).astype(np.float32)
    assert np.array_equal(compiled(x), as_written(model, x))
    assert not any("permute" in kernel.name for kernel in compiled.report.kernels[1:-1])
