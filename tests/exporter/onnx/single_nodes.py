"""Models of one ONNX node, and their comparison with ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper, shape_inference

import qcompile
from qcompile.exporter.onnx.capture import capture
from qcompile.ir.evaluate import evaluate_nodes
from tests.support.onnx_graphs import all_as_written

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def codes(*shape, high=256, dtype=np.uint8):
    return RANDOM.integers(0, high, shape).astype(dtype)


def node_model(op, operands, *, opset=21, outputs=1, **attributes):
    """The first operand is the input, and the others are weights. `ms.` is Microsoft's domain."""
    name = op.removeprefix("ms.")
    names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    results, first = [f"y{at}" for at in range(outputs)], operands[0]
    graph = helper.make_graph(
        [
            helper.make_node(
                name, names, results, domain="com.microsoft" * (name != op), **attributes
            )
        ],
        "g",
        [
            helper.make_tensor_value_info(
                "x0", helper.np_dtype_to_tensor_dtype(first.dtype), first.shape
            )
        ],
        [helper.make_tensor_value_info(y, 0, None) for y in results],
        [
            numpy_helper.from_array(np.asarray(x), n)
            for n, x in zip(names, operands, strict=True)
            if n
        ][1:],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = shape_inference.infer_shapes(
        helper.make_model(graph, opset_imports=imports, ir_version=11)
    )
    for y in model.graph.output:
        y.type.tensor_type.elem_type = y.type.tensor_type.elem_type or helper.TensorProto.FLOAT
    return model


def translated(model, x):
    """The results of the translation in NumPy, which takes far less time than a compilation."""
    graph = capture(model, None, None).graph
    return evaluate_nodes(graph.outputs, {graph.inputs[0]: x})


def assert_close(ours, theirs, tolerance=1e-5):
    for a, b in zip(ours, theirs, strict=True):
        size = float(np.abs(b[np.abs(b.astype(float)) < 1e3]).max(initial=0))
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * size, strict=True)


def agrees(op, operands, tolerance=1e-5, **options):
    model = node_model(op, operands, **options)
    assert_close(translated(model, operands[0]), all_as_written(model, operands[0]), tolerance)


def refused(cause, op, operands, **options):
    with pytest.raises(qcompile.UnsupportedError, match=cause):
        qcompile.compile(node_model(op, operands, **options))
