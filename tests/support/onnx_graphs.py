"""Short ways to write ONNX models, and to run them as written."""

import os

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def model_of(graph, opset=21, functions="", **initializers):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} g {graph} {functions}")
    for name, value in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def as_written(model, *inputs):
    return all_as_written(model, *inputs)[0]


def all_as_written(model, *inputs):
    """ONNX Runtime with no optimisation. Its integer products are exact for weights within 64."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [entry.name for entry in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def lookup_model():
    """Rows of a table, rescaled: one folded chain, with a symbolic length."""
    return model_of(
        """(int64[count] rows) => (uint8[count, 300] picked) {
            real = DequantizeLinear(table, s, z)  some = Gather(real, rows)
            picked = QuantizeLinear(some, t, z) }""",
        table=np.random.default_rng(0).integers(0, 256, (50, 300), np.uint8),
        s=np.float32(0.03),
        t=np.float32(0.02),
        z=np.uint8(100),
    )


def decibels(actual, expected):
    return 10 * np.log10(np.square(expected).sum() / max(np.square(actual - expected).sum(), 1e-30))
