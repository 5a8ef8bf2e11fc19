"""What ONNX Runtime's quantizers write, against ONNX Runtime."""

import collections

import ml_dtypes
import numpy as np
import onnx
import pytest

import qcompile
from tests.support.graphs import schedule_of
from tests.support.onnx_graphs import as_written, decibels, model_of

RANDOM = np.random.default_rng(0)
PARAMETERS = {
    "r": np.float32(0.05),
    "s": np.float32(0.031),
    "t": np.float32(0.07),
    "z": np.uint8(120),
}


def codes(*shape, low=0, high=256, dtype=np.uint8):
    return RANDOM.integers(low, high, shape).astype(dtype)


def weights(*shape):
    return codes(*shape, low=-64, high=65, dtype=np.int8)


def reals(*shape, scale=1.0):
    return RANDOM.standard_normal(shape, "f") * np.float32(scale)


def both(call, result, x, **constants):
    kind = {"float32": "float"}.get(x.dtype.name, x.dtype.name)
    graph = f"({kind}[{', '.join(map(str, x.shape))}] x) => ({result}[] y) {{ {call} }}"
    model = model_of(graph, **PARAMETERS | constants)
    compiled = qcompile.compile(model)
    ours, theirs = compiled(x), as_written(model, x)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return ours.astype(float), theirs.astype(float)


@pytest.mark.parametrize(
    "call",
    [
        "QLinearAdd(x, r, z, other, s, z, t, z)",
        "QLinearMul(x, r, z, other, s, z, t, z)",
        "QLinearSigmoid(x, r, z, tiny, nought)",
        "QLinearLeakyRelu<alpha = 0.1>(x, r, z, s, z)",
        "QLinearSoftmax<axis = 1, opset = 13>(x, r, z, tiny, nought)",
        "QLinearGlobalAveragePool(x, r, z, s, z)",
        "QLinearGlobalAveragePool<channels_last = 1>(x, r, z, s, z)",
        "QLinearAveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(x, r, "
        "z, s, z)",
        "QLinearConcat<axis = 3>(t, z, x, r, z, other, s, z)",
        "QLinearWhere(mask, x, r, z, other, s, z, t, z)",
        "QLinearConv<channels_last = 1, pads = [1, 0, 1, 0]>(x, r, z, w, tiny, signed, t, z, bias)",
    ],
)
def test_operators_on_codes_are_within_one_step(call):
    ours, theirs = both(
        f"y = com.microsoft.{call}",
        "uint8",
        codes(2, 6, 7, 9),
        other=codes(2, 6, 7, 9),
        mask=codes(2, 6, 7, 9) > 128,
        tiny=np.float32(1 / 256),
        nought=np.uint8(0),
        signed=np.int8(0),
        w=weights(5, 9, 3, 3),
        bias=codes(5, low=-999, high=999, dtype=np.int32),
    )
    assert np.abs(ours - theirs).max() <= 1 and (ours != theirs).mean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "x"),
    [
        ("QGemm<transB = 1, alpha = 0.5>(x, r, z, square, scales, zeros, whole)", codes(5, 48)),
        ("MatMulIntegerToFloat(x, square, r, scales, z, zeros, bias)", codes(2, 5, 48)),
        ("DynamicQuantizeMatMul(x, square, scales, zeros, bias)", reals(2, 5, 48)),
        ("QAttention<num_heads = 2>(x, square, bias, r, small, keys, z)", codes(2, 5, 48)),
        ("Attention<num_heads = 4, unidirectional = 1>(x, real, bias, lengths)", reals(2, 5, 48)),
        ("SkipLayerNormalization<epsilon = 1e-5>(x, x, scales, bias, bias)", reals(2, 5, 48)),
        ("FusedMatMul<transB = 1, alpha = 2.0>(x, real)", reals(2, 5, 48)),
        ("BiasGelu(x, bias)", reals(5, 48)),
        ("FastGelu(x, bias)", reals(5, 48)),
        ("QuickGelu(x)", reals(5, 48)),
    ],
)
def test_operators_that_give_floats(call, x):
    ours, theirs = both(
        f"y = com.microsoft.{call}",
        "float",
        x,
        square=weights(48, 48),
        real=reals(48, 48, scale=0.2),
        scales=np.abs(reals(48, scale=0.01)),
        small=np.float32(0.002),
        zeros=np.zeros(48, np.int8),
        whole=codes(48, dtype=np.int32),
        bias=reals(48),
        keys=np.int32([[1, 1, 0, 1, 0], [1] * 5]),
        lengths=np.int32([5, 3]),
    )
    assert decibels(ours, theirs) > 100


def test_quantized_embedding_layer():
    ours, theirs = both(
        "y, n = com.microsoft.QEmbedLayerNormalization(x, x, table, table, table, row, row, x, "
        "r, s, t, r, s, z, z, z, z, z)",
        "float",
        codes(2, 5, high=2, dtype=np.int32),
        table=codes(9, 32),
        row=codes(32),
    )
    assert decibels(ours, theirs) > 100


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    ("bits", "depth", "zeros"),
    [(4, 96, ""), (4, 80, "packed"), (8, 64, "packed"), (2, 64, ""), (4, 64, "real")],
)
def test_low_bit_matmul(rows, bits, depth, zeros):
    blocks = -(-depth // 32)
    ours, theirs = both(
        f"y = com.microsoft.MatMulNBits<K = {depth}, N = 24, bits = {bits}, block_size = 32>(x, "
        f"w, scales, {zeros}, , bias)",
        "float",
        reals(rows, depth),
        w=codes(24, blocks, 4 * bits),
        scales=reals(24, blocks, scale=0.1),
        packed=codes(24, -(-blocks * bits // 8)),
        real=reals(24, blocks) + 8,
        bias=reals(24),
    )
    assert decibels(ours, theirs) > 100


@pytest.mark.parametrize(
    ("table", "zeros", "bits"),
    [
        (codes(9, 32), None, 4),
        (codes(9, 32), codes(9, 2), 4),
        (codes(9, 64), codes(9, 4), 8),
        (codes(9, 64, low=-8, high=8, dtype=ml_dtypes.int4), None, 4),
        (
            codes(9, 64, high=16, dtype=ml_dtypes.uint4),
            codes(9, 4, high=16, dtype=ml_dtypes.uint4),
            4,
        ),
    ],
)
def test_low_bit_tables(table, zeros, bits):
    call = f"<bits = {bits}, block_size = 16>(table, x, scales{'' if zeros is None else ', zeros'})"
    given = {} if zeros is None else {"zeros": zeros}
    ours, theirs = both(
        f"y = com.microsoft.GatherBlockQuantized{call}",
        "float",
        np.int64([[8, 0], [-2, 3]]),
        table=table,
        scales=reals(9, 4),
        **given,
    )
    assert np.array_equal(ours, theirs)


NETWORK = """(float[n, 3, 20, 20] x) => (float[n, 10] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<pads = [1, 1, 1, 1], group = 32>(c, w2)  e = Conv(d, w3, b1)  f = Add(c, e)
    g = Sigmoid(f)  h = Mul(f, g)  i = Concat<axis = 1>(h, c)  j = GlobalAveragePool(i)
    k = Flatten(j)  y = Gemm<transB = 1>(k, w4, b4) }"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("QDQ", "QuantizeLinear"),
        ("QOperator", "QLinearGlobalAveragePool"),
        ("dynamic", "ConvInteger"),
    ],
)
def test_a_network_from_onnx_runtimes_quantizer(form, expected, tmp_path):
    from onnxruntime import quantization

    shapes = {
        "w1": (32, 3, 3, 3),
        "b1": (32,),
        "w2": (32, 1, 3, 3),
        "w3": (32, 32, 1, 1),
        "w4": (10, 64),
        "b4": (10,),
    }
    model = model_of(
        NETWORK, 17, **{name: reals(*shape, scale=0.2) for name, shape in shapes.items()}
    )
    x, path = reals(3, 3, 20, 20), tmp_path / "model.onnx"

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": x}])

        def get_next(self):
            return next(self.feeds, None)

    if form == "dynamic":
        quantization.quantize_dynamic(
            model, path, weight_type=quantization.QuantType.QUInt8, reduce_range=True
        )
    else:
        quantization.quantize_static(
            model,
            path,
            Samples(),
            quantization.QuantFormat[form],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    assert collections.Counter(node.op_type for node in onnx.load(path).graph.node)[expected]
    compiled = qcompile.compile(path)
    assert "float," not in schedule_of(compiled)
    assert decibels(compiled(x), as_written(path, x)) > 40
    assert qcompile.validate(compiled, path, (x,)).ok
