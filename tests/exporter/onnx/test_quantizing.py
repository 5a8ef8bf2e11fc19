"""Each attribute and optional input of the quantized ops is honoured or refused."""

import ml_dtypes
import numpy as np
import pytest

import qcompile
from tests.exporter.onnx.single_nodes import agrees, codes, node_model, normal, refused, translated
from tests.support.onnx_graphs import as_written, model_of

NEAR_TIES = ((np.arange(-120, 120) + 0.5) * 0.1001).astype(np.float16)
HALF_SCALE, ZERO = np.float16(0.10013), np.int8(0)


@pytest.mark.parametrize(
    ("opset", "options"), [(21, {}), (23, {}), (23, {"precision": 1}), (25, {"precision": 10})]
)
def test_float16_is_divided_in_the_precision_that_the_opset_names(opset, options):
    model = node_model("QuantizeLinear", [NEAR_TIES, HALF_SCALE, ZERO], opset=opset, **options)
    assert np.array_equal(qcompile.compile(model)(NEAR_TIES), as_written(model, NEAR_TIES))


def test_a_float16_result_is_rounded_before_it_is_quantized():
    graph = "(float16[n] x) => (int8[n] y) { t = Mul(x, f)  y = QuantizeLinear(t, s, z) }"
    model = model_of(graph, f=np.float16(1 / 3), s=HALF_SCALE, z=ZERO)
    x = NEAR_TIES * np.float16(3)
    assert np.array_equal(qcompile.compile(model)(x), as_written(model, x))


def test_float8_without_saturation_overflows_as_the_standard_says():
    x, zero = np.float32([464, 470, 480, 495, 500]), np.zeros((), ml_dtypes.float8_e4m3fn)
    (bits,) = translated(node_model("QuantizeLinear", [x, np.float32(1), zero], saturate=0), x)
    assert np.array_equal(bits.view(zero.dtype).astype("f"), [448, *[np.nan] * 4], equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((), {"axis": 7, "block_size": 0, "saturate": 1, "output_dtype": 0}),
        ((1,), {"axis": 0}),
        ((6,), {}),
        ((5,), {"axis": -1}),
        ((4, 2, 5), {"block_size": 4}),
        ((4, 6, 1), {"axis": 2, "block_size": 16}),
    ],
)
def test_parameters_of_each_form(shape, options):
    parameters = np.asarray(np.abs(normal(*shape)) / 20), codes(*shape)
    agrees("QuantizeLinear", [normal(4, 6, 5), *parameters], 0, **options)
    options = {name: x for name, x in options.items() if name not in ("saturate", "output_dtype")}
    agrees("DequantizeLinear", [codes(4, 6, 5), *parameters], 0, **options)


def test_parameters_that_fit_no_form():
    x = normal(4, 6)
    refused("need a block size", "QuantizeLinear", [x, normal(2, 3)])
    refused("precision=11", "QuantizeLinear", [x, np.float32(1)], opset=23, precision=11)


@pytest.mark.parametrize("scales", [((), (6,)), ((6,), ()), ((4, 1), (1, 6)), ((), (4, 1))])
def test_the_scales_of_a_product_broadcast_against_its_result(scales):
    operands = [codes(4, 9), codes(9, 6), *(normal(*shape) for shape in scales)]
    agrees("ms.MatMulIntegerToFloat", operands)


@pytest.mark.parametrize("scales", [((4, 1), ()), ((1, 1), ()), ((), (1, 1, 6))])
def test_a_bias_that_onnx_runtime_would_scale_is_refused(scales):
    operands = [codes(4, 9), codes(9, 6), *(normal(*shape) for shape in scales)]
    refused("a bias needs", "ms.MatMulIntegerToFloat", [*operands, None, None, normal(6)])


def test_a_product_with_half_of_its_results_parameters():
    operand = codes(4, 4), np.float32(0.1), np.uint8(9)
    refused("both parameters", "ms.QGemm", [*operand, *operand, None, np.float32(2)])


def test_padding_modes():
    operands = [codes(1, 2, 5, 5), codes(3, 2, 2, 2)]
    agrees("ConvInteger", operands, 0, auto_pad="NOTSET", dilations=[1, 1], group=1)
    refused("auto_pad='SAME'", "ConvInteger", operands, auto_pad="SAME")


def test_low_bit_products():
    sizes = {"K": 40, "N": 5, "block_size": 16}
    operands = [normal(3, 40), codes(5, 3, 8), normal(15)]
    agrees("ms.MatMulNBits", operands, **sizes, bits=4, accuracy_level=0, weight_prepacked=0)
    agrees("ms.MatMulNBits", [*operands, None, np.arange(48, dtype=np.int32) % 3], **sizes)
    refused("weight_prepacked=1", "ms.MatMulNBits", operands, **sizes, weight_prepacked=1)
    refused("cannot reshape", "ms.MatMulNBits", [*operands, codes(5, 3)], **sizes)
    operands = [normal(3, 40), codes(100), normal(13)]
    agrees("ms.MatMulBnb4", operands, **sizes, quant_type=1, transB=1, training_mode=0)
    refused("transB=0", "ms.MatMulBnb4", operands, **sizes, quant_type=1, transB=0)
    refused("quant_type=2", "ms.MatMulBnb4", operands, **sizes, quant_type=2)


def test_reordered_groups_of_2_bits_which_onnx_runtime_misreads():
    x, packed, scales = normal(3, 32), codes(5, 2, 4), normal(5, 2)
    groups = np.arange(32, dtype=np.int32) % 2
    operands = [x, packed, scales, None, groups]
    model = node_model("ms.MatMulNBits", operands, K=32, N=5, block_size=16, bits=2)
    weights = ((packed[..., None] >> np.arange(0, 8, 2) & 3).reshape(5, 32) - 2) * scales[:, groups]
    compiled = qcompile.compile(model)
    np.testing.assert_allclose(compiled(x), x @ weights.T, atol=1e-4)
    assert "misreads a 2-bit" in str(qcompile.validate(compiled, model, (x,)))


def test_a_low_bit_table_gives_zeros_for_rows_that_it_lacks():
    model = model_of(
        """(int32[n] x) => (float[n, 32] y)
        { y = com.microsoft.GatherBlockQuantized<block_size=16>(table, x, scales) }""",
        table=codes(5, 16),
        scales=normal(5, 2),
    )
    x = np.int32([4, 5, -5, -6])
    assert np.array_equal(qcompile.compile(model)(x), as_written(model, x))


def test_experts_with_their_defaults_spelled_out():
    layers = codes(2, 64, 16), normal(2, 64) / 9, None, codes(2, 32, 16), normal(2, 32) / 9
    operands = [normal(3, 32), normal(3, 2), *layers]
    options = {"activation_type": "swiglu", "swiglu_fusion": 1, "use_sparse_mixer": 0}
    defaults = {"quant_type": "int", "weights_prepacked": -1, "fc1_expert_weight_bits": 4}
    agrees("ms.QMoE", operands, 1e-4, **options, **defaults)
    refused("different widths", "ms.QMoE", operands, **options, fc2_expert_weight_bits=8)
    refused("quant_type='fp4'", "ms.QMoE", operands, **options, quant_type="fp4")


# The sizes pass through floats, as `math.ceil(width / 2)` does when PyTorch exports it.
ROUNDED_SIZES = """(float[1, 3, 8] x) => (float[1, 2, a, b] y) {
    up = Ceil(half)
    code = QuantizeLinear(up, scale, zero)
    real = DequantizeLinear(code, scale, zero)
    rows = Cast<to = 7>(real)
    shape = Concat<axis = 0>(one, rows, two, two)
    image = Reshape(x, shape)
    columns = Mul(image, image)
    y = Conv(columns, w)
}"""
MEASURED_SIZES = """(float[1, 6, n] x) => (float[1, 2, a, b] y) {
    size = Shape<start = 2>(x)
    real = Cast<to = 1>(size)
    part = Mul(real, half)
    up = Ceil(part)
    rows = Cast<to = 7>(up)
    shape = Concat<axis = 0>(one, six, rows, two)
    image = Reshape(x, shape)
    y = Conv(image, w)
}"""
SIZES = {"one": np.int64([1]), "two": np.int64([2]), "w": np.ones((2, 6, 1, 1), np.float32)}


def test_a_size_that_a_quantizer_rounded_is_still_constant():
    rounding = {"half": np.float32([5.5]), "scale": np.float32(0.5), "zero": np.uint8(3)}
    model, x = (
        model_of(ROUNDED_SIZES, **SIZES, **rounding),
        np.arange(24, dtype="f").reshape(1, 3, 8),
    )
    assert np.array_equal(qcompile.compile(model)(x), as_written(model, x))


def test_the_constant_entries_of_a_shape_stay_so_beside_measured_ones():
    model = model_of(MEASURED_SIZES, **SIZES, six=np.int64([6]), half=np.float32([0.5]))
    compiled = qcompile.compile(model)
    for length in (4, 10):
        x = np.arange(6 * length, dtype="f").reshape(1, 6, length)
        assert np.array_equal(compiled(x), as_written(model, x))
