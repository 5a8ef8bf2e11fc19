"""The reference for an ONNX model is the user's own file, in the real ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import qcompile
from qcompile.exporter.onnx import capture, normalise, registry
from qcompile.ir import build
from qcompile.ir.types import F16, F32
from qcompile.validation.references import onnx_runtime
from tests.support.onnx_graphs import model_of

X = np.random.default_rng(0).standard_normal((4, 8), np.float32)
BESIDE_TIES = ((np.arange(-120, 120) + 0.5) * 0.1001).astype(np.float16)


def validated(model, *inputs):
    return qcompile.validate(qcompile.compile(model), model, inputs)


def plant(monkeypatch, op, wrong):
    """`wrong` takes the right translator, and then that one's arguments."""
    right = registry.TRANSLATORS["", op]
    monkeypatch.setitem(registry.TRANSLATORS, ("", op), lambda *x: wrong(right, *x))


@pytest.mark.parametrize(("factor", "rounding"), [(0.6, "floor"), (1.5, "ceil")])
def test_a_fault_in_the_conversion_of_an_old_opset(factor, rounding, monkeypatch):
    def wrongly(*given):
        model = converted(*given)
        (node,) = (x for x in model.graph.node if x.op_type == "Resize")
        onnx_runtime.remove_attribute(node, "nearest_mode")
        node.attribute.append(helper.make_attribute("nearest_mode", rounding))
        return model

    converted, text = normalise.converted, "(float[4, 8] x) => (float[4, w] y) { y = Resize(x, s) }"
    assert validated(model_of(text, 10, s=np.float32([1, 1.5])), X).ok
    monkeypatch.setattr(normalise, "converted", wrongly)
    (found,) = validated(model_of(text, 10, s=np.float32([1, factor])), X).differences
    assert found.startswith("Resize (node 'y'): its translation differs from ONNX Runtime")


# Before opset 23 ONNX Runtime divides in float32, although onnx's own evaluator does not.
@pytest.mark.parametrize(("opset", "precision"), [(23, F32), (21, F16)])
@pytest.mark.parametrize("after", ["y = Cast<to=1>(q)", "r = Cast<to=1>(q) y = Softmax(r)"])
def test_a_quantize_gets_no_step_of_tolerance(opset, precision, after, monkeypatch):
    def wrongly(translate, call, x, scale, zero):
        quotient = build.math("div", build.cast(x, F32), build.cast(scale, F32))
        quotient = build.cast(build.cast(quotient, precision), F32)
        return translate(call, quotient, build.scalar(1, F32), zero)

    model = model_of(
        f"(float16[n] x) => (float[n] y) {{ q = QuantizeLinear(x, s, z) {after} }}",
        opset,
        s=np.float16(0.10013),
        z=np.int8(0),
    )
    plant(monkeypatch, "QuantizeLinear", wrongly)
    monkeypatch.setattr(capture, "without_inner_rounding", lambda graph: graph)
    (found,) = validated(model, BESIDE_TIES).differences
    assert found.startswith("QuantizeLinear (node 'q')") and "by up to 1;" in found


def test_a_fault_in_what_is_done_to_the_whole_graph(monkeypatch):
    def wrongly(graph):
        def visit(_, node):
            is_rounding = node.op.name == "cast" and node.dtype == F16
            return (
                build.cast(build.math("mul", node.inputs[0], 1.001), F16) if is_rounding else node
            )

        return graph.map_nodes(visit)

    model = model_of("(float[4, 8] x) => (float16[4, 8] y) { y = Cast<to=10>(x) }")
    assert validated(model, X).ok
    monkeypatch.setattr(capture, "without_inner_rounding", wrongly)
    assert validated(model, X).differences[0].startswith("Cast (node 'y')")


def test_a_fault_in_the_inlining_of_a_function(monkeypatch):
    def wrongly(*given):
        model = inline(*given)
        model.graph.node[0].input.reverse()
        return model

    model = model_of(
        "(float[4, 8] a, float[4, 8] b) => (float[4, 8] y) { y = local.Less(a, b) }",
        functions='<domain: "local", opset_import: ["": 21]> Less (p, q) => (r) { r = Sub(p, q) }',
    )
    inline = normalise.inlined
    assert validated(model, X, 2 * X).ok
    monkeypatch.setattr(normalise, "inlined", wrongly)
    assert validated(model, X, 2 * X).differences[0].startswith("Less (node 'y')")


def test_qcompile_is_not_its_own_reference_once_it_replaces_the_session(monkeypatch):
    model = model_of("(float[4, 8] x) => (float[4, 8] y) { y = Sigmoid(x) }")
    monkeypatch.setattr(onnxruntime, "InferenceSession", qcompile.InferenceSession)
    onnx_runtime._onnx_runtime.cache_clear()
    assert "1 of 1 source ops with ONNX Runtime" in validated(model, X).method
    plant(monkeypatch, "Sigmoid", lambda right, *x: build.math("mul", right(*x), 1.01))
    assert "differs from ONNX Runtime" in validated(model, X).differences[0]


def test_a_file_with_external_data(tmp_path):
    model = model_of("(float[4, 8] x) => (float[4, 4] y) { y = MatMul(x, w) }", w=X.T)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    result = validated(tmp_path / "m.onnx", X)
    assert result.ok and "1 of 1 source ops with ONNX Runtime" in result.method
    assert result.method.endswith("dB from ONNX Runtime")


def test_nothing_is_ok_if_no_runtime_runs_it(monkeypatch):
    for runner in "_in_runtime", "_in_evaluator":
        monkeypatch.setattr(onnx_runtime, runner, lambda *_: None)
    result = validated(model_of("(float[4, 8] x) => (float[4, 8] y) { y = Neg(x) }"), X)
    assert not result.ok and str(result).startswith("UNCHECKED")
    assert "nor Neg (node 'y')" in result.differences[0]


def test_an_op_that_no_runtime_runs_alone_is_still_judged_end_to_end(monkeypatch):
    model = model_of(
        """(float[4, 8] x) => (uint8[4, 8] y) {
            a = Tanh(x) b = Softmax(a) y = QuantizeLinear(b, s) }""",
        s=np.float32(0.002),
    )
    monkeypatch.setattr(onnx_runtime.OnnxRuntimes, "answers", lambda *_: ())
    assert validated(model, X).ok
    plant(monkeypatch, "Tanh", lambda right, *x: build.math("mul", right(*x), 0.55))
    assert "the whole is far from ONNX Runtime" in validated(model, X).differences[0]


@pytest.mark.parametrize("body", ["s = Softmax(w) y = Add(x, s)", "y = local.Shifted(x, w)"])
def test_an_op_of_constants_keeps_its_tolerance(body, monkeypatch):
    model = model_of(
        f"(float[4, 8] x) => (float[4, 8] y) {{ {body} }}",
        functions="""<domain: "local", opset_import: ["": 21]>
            Shifted (a, b) => (c) { s = Softmax(b) c = Add(a, s) }""",
        w=X,
    )
    result = validated(model, X)
    assert result.ok and not result.notes, result
    plant(monkeypatch, "Softmax", lambda right, *x: build.math("mul", right(*x), 1.001))
    assert validated(model, X).differences[0].startswith("Softmax")


def test_a_result_in_float8():
    model = model_of("(float[4, 8] x) => (float8e4m3fn[4, 8] y) { y = Cast<to=17>(x) }")
    assert validated(model, X).ok
