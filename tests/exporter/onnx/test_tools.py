"""Files as ONNX Runtime's optimizer and quantizers write them, and ops that have no translator."""

import re

import numpy as np
import onnx
import pytest

import qcompile
from qcompile.testing import assert_ops
from tests.support.onnx_graphs import all_as_written, model_of

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def agrees(model, *inputs, target="cpu"):
    compiled = qcompile.compile(model, target=target)
    results = compiled(*inputs)
    results = results if isinstance(results, tuple) else [results]
    for ours, theirs in zip(results, all_as_written(model, *inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5 * np.abs(theirs).max(), strict=True)
    return compiled


def optimised(model, folder, level):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "fused.onnx")


def network():
    return model_of(
        """(float[n, 16, 4, 4] x) => (float[n, 8] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, wide, bias)  b = Clip(a, low, high)
            c = Conv(b, point)  d = HardSigmoid<alpha = 0.1, beta = 0.4>(c)
            e = Conv(d, point)  f = LeakyRelu<alpha = 0.3>(e)  flat = Flatten(f)
            g = Gemm(flat, dense)  h = Elu<alpha = 0.7>(g)
            turned = Transpose(h)  i = MatMul(square, turned)  j = Mul(i, high)  k = Transpose(j)
            mean = ReduceMean<axes = [-1]>(k)  centred = Sub(k, mean)  squares = Pow(centred, two)
            variance = ReduceMean<axes = [-1]>(squares)  safe = Add(variance, tiny)
            deviation = Sqrt(safe)  unit = Div(centred, deviation)
            scaled = Mul(unit, gain)  y = Add(scaled, gain) }""",
        14,
        wide=normal(16, 16, 3, 3) / 8,
        bias=normal(16),
        point=normal(16, 16, 1, 1),
        dense=normal(256, 8) / 16,
        square=normal(8, 8),
        gain=normal(8),
        **{
            name: np.float32(x)
            for name, x in {"low": -1, "high": 3, "two": 2, "tiny": 1e-5}.items()
        },
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_fused_ops_of_the_extended_level(target, tmp_path):
    model = optimised(network(), tmp_path, "ORT_ENABLE_EXTENDED")
    fused = {"FusedConv", "FusedGemm", "FusedMatMul", "LayerNormalization"}
    assert fused <= {node.op_type for node in model.graph.node}
    agrees(model, normal(3, 16, 4, 4), target=target)


def test_a_layout_for_one_cpu_is_refused_with_the_way_out(tmp_path):
    model = optimised(network(), tmp_path, "ORT_ENABLE_ALL")
    if not any(node.domain.endswith("nchwc") for node in model.graph.node):
        pytest.skip("ONNX Runtime has no blocked layout for this CPU")
    with pytest.raises(qcompile.UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        qcompile.compile(model)


def test_int4_weights_in_a_file_of_an_old_version_with_its_nodes_in_any_order(tmp_path):
    from onnxruntime import quantization

    x = normal(4, 32)

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": x}])

        def get_next(self):
            return next(self.feeds, None)

    source = model_of("(float[n, 32] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(32, 8))
    source.ir_version, path = 8, tmp_path / "int4.onnx"
    quantization.quantize_static(source, path, Samples(), weight_type=quantization.QuantType.QInt4)
    model = onnx.load(path)
    assert model.ir_version == 8
    nodes = list(model.graph.node)[::-1]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    assert re.search("mat_mul.*dequantize", agrees(model, x).report.kernels[-1].name)


def test_functions_inline_whether_operands_are_inputs_results_or_initializers():
    model = model_of(
        """(float[n, 4, 6] x) => (float a, float b, float c, float d) {
            a = GroupNormalization<num_groups = 2>(x, gain, gain)
            fused = com.microsoft.Gelu(x)  b = ReduceLogSumExp(fused, axes)
            c = CenterCropPad<axes = [2]>(b, size)  shrunk = Shrink(gain)  d = Celu(shrunk) }""",
        gain=normal(4),
        axes=np.int64([1]),
        size=np.int64([9]),
    )
    agrees(model, normal(3, 4, 6))


def test_an_op_on_constants_needs_no_translator():
    graph = "(float[2] x) => (float[2] y) { turned = Transpose<perm = [0, 2, 1]>(w)"
    model = model_of(graph + " volumes = Det(turned)  y = Mul(x, volumes) }", w=normal(2, 3, 3))
    assert_ops(agrees(model, normal(2)), ["mul"])


def batched_scan(lengths):
    """Its body has ops that changed between opsets 8 and 11."""
    return model_of(
        f"""(float[n, 2] first, float[n, t, 2] x, int64[n] lengths)
            => (float[n, 2] last, float[n, t, 1] y) {{
            other = Neg(x)
            last, y = Scan({lengths}, first, x, other) <num_scan_inputs = 2, directions = [0, 1],
                body = g (float[2] old, float[2] a, float[2] b) => (float[2] new, float[1] row) {{
                    scaled = Mul(old, b)  sum = Add(scaled, a)  new = Clip<min = -1.0>(sum)
                    row = Slice<starts = [1], ends = [2]>(new) }}> }}""",
        8,
    )


def test_a_scan_of_opset_8_keeps_its_batch_axis():
    agrees(batched_scan('""'), normal(3, 2), normal(3, 5, 2), np.int64([5, 5, 5]))
    with pytest.raises(qcompile.UnsupportedError, match=r"Scan.*sequence_lens"):
        qcompile.compile(batched_scan("lengths"))
