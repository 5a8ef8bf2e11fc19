"""Runs ONNX's own tests of single ops, from the installed package."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import qcompile
from tests.support.onnx_graphs import as_written

QUANTIZED = [
    "QuantizeLinear",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "QLinearConv",
    "QLinearMatMul",
    "MatMulInteger",
    "ConvInteger",
]
# Only the shapes and dtypes of their results are compared.
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# The stored result counts what a last window reaches past the padding, and ONNX Runtime does not.
_DISPUTED = ["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"]
# Where the exact result is 0, the stored one has rounding errors above the case's own tolerance.
_CANCELLING = ("test_dft_inverse",)
_PRODUCT_TOLERANCE = 1e-5


def cases_by_op():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = load_model_tests(kind="node")
    by_op = defaultdict(list)
    for case in found:
        if len(case.model.graph.node) == 1:
            by_op[case.model.graph.node[0].op_type].append(case)
    return by_op


def _as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def variants(case):
    """The model as given, and then with every operand but the first made constant.

    Real models give axes, scales and the like as initializers; these tests, as inputs.
    """
    yield case.model
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs = list(map(_as_array, case.data_sets[0][0]))
    first = 0 if model.graph.node[0].op_type == "If" else 1
    if len(inputs) > first and all(isinstance(x, np.ndarray | np.generic) for x in inputs):
        for value, array in zip(model.graph.input[first:], inputs[first:], strict=True):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
        yield model


def check(case, model, target="cpu"):
    compiled = qcompile.compile(model, target=target)
    inputs, expected = (list(map(_as_array, values)) for values in case.data_sets[0])
    if case.name in _DISPUTED:
        expected = [as_written(case.model, *inputs)]
    actual = compiled(*inputs[: len(model.graph.input) - len(model.graph.initializer)])
    for ours, theirs in zip(actual if len(expected) > 1 else [actual], expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), case.name
        if model.graph.node[0].op_type.startswith(_RANDOM):
            continue
        if "float" in theirs.dtype.name:
            # The tolerances of ONNX's own runner.
            rtol = max(case.rtol, 2**-6) if theirs.dtype.name == "bfloat16" else case.rtol
            atol = case.atol
            if case.name.startswith(_CANCELLING):  # what qcompile promises for float products
                rtol, atol = _PRODUCT_TOLERANCE, _PRODUCT_TOLERANCE * np.abs(theirs).max()
            pair = ours.astype(float), theirs.astype(float)
            np.testing.assert_allclose(*pair, rtol, atol, err_msg=case.name)
        else:
            assert ours.tolist() == theirs.tolist(), case.name


def passes(case, target="cpu"):
    """False if it is refused. A wrong result raises an error."""
    for model in variants(case):
        try:
            check(case, model, target)
        except qcompile.UnsupportedError:
            continue
        return True
    return False
