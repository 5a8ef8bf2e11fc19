"""Compares many results of one model with eager's or ONNX Runtime's.

Building is slow, so most models are only captured, and evaluated in NumPy.
"""

from functools import partial

import numpy as np
import onnx
import torch
from torch.utils import _pytree as pytree

import qcompile
from qcompile.api import capture
from qcompile.ir import ops
from qcompile.passes.pipeline import optimize
from qcompile.validation.references.as_written import run_as_written
from tests.support.onnx_graphs import model_of


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def randn(*shape):
    return torch.from_numpy(floats(*shape))


def of_calls(inputs, calls, opset=21, **initializers):
    """A model with one output for each call, such as `Relu(x)`."""
    body = " ".join(f"y{at} = {call}" for at, call in enumerate(calls))
    model = model_of(f"({inputs}) => () {{ {body} }}", opset, **initializers)
    inferred = {x.name: x for x in onnx.shape_inference.infer_shapes(model).graph.value_info}
    model.graph.output.extend(inferred[f"y{at}"] for at in range(len(calls)))
    return model


def _in_onnx_runtime(model, *inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {x.name: y for x, y in zip(session.get_inputs(), inputs, strict=True)})


def _array(x):
    if isinstance(x, torch.Tensor):
        x = (x.int_repr() if x.is_quantized else x).detach().resolve_conj().resolve_neg().numpy()
    return x


def assert_agree(actual, expected, steps=0):
    """Floats within the tolerance of float sums, and integers within this many steps."""
    pairs = zip(*(map(_array, pytree.tree_leaves(x)) for x in (actual, expected)), strict=True)
    for at, (ours, theirs) in enumerate(pairs):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {at}"
        relative = 1e-5 * (theirs.dtype.kind == "f")
        absolute = relative * np.abs(theirs[np.isfinite(theirs)]).max(initial=0) or steps
        np.testing.assert_allclose(
            ours.astype(float), theirs.astype(float), relative, absolute, err_msg=f"result {at}"
        )


def check(model, *calls, target=None, shapes=None, steps=0, oracle=None):
    """Each call is a tuple of inputs. With a target, gives the compiled model."""
    is_onnx = isinstance(model, onnx.ModelProto)
    examples = None if is_onnx else calls[0]
    if target:
        run = qcompile.compile(model, examples, target, shapes)
    else:
        run = partial(lambda graph, *x: run_as_written(graph, x), capture(model, examples, shapes))
    oracle = oracle or (partial(_in_onnx_runtime, model) if is_onnx else model)
    for inputs in calls:
        assert_agree(run(*inputs), oracle(*inputs), steps)
    return run


def integer_products(compiled):
    """How many products are left after the passes. None of them may be in float."""
    graph, _ = optimize(compiled.source.captured.graph, compiled.source.captured.functions)
    products = [node for node in graph.nodes if isinstance(node.op, ops.Contraction)]
    assert all(node.inputs[0].dtype.itemsize == 1 for node in products)
    return len(products)
