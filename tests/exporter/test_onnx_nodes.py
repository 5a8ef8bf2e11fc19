"""ONNX's own tests of single ops, from the installed package."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import qcompile
from qcompile.exporter.onnx import capture  # noqa: F401  (registers the translators)
from qcompile.exporter.onnx.registry import TRANSLATORS

QUANTIZED = [
    "QuantizeLinear",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "QLinearConv",
    "QLinearMatMul",
    "MatMulInteger",
    "ConvInteger",
]
TRANSLATED = sorted({name for domain, name in TRANSLATORS if not domain} - set(QUANTIZED))
SHARDS = 8


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = load_model_tests(kind="node")
    by_op = defaultdict(list)
    for case in found:
        if len(case.model.graph.node) == 1:
            by_op[case.model.graph.node[0].op_type].append(case)
    return by_op


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def with_constant_operands(case):
    """Real models give axes, scales and the like as initializers; these tests, as inputs."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs = list(map(as_array, case.data_sets[0][0]))
    first = 0 if model.graph.node[0].op_type == "If" else 1
    if len(inputs) <= first or not all(isinstance(x, np.ndarray | np.generic) for x in inputs):
        return None
    for value, array in zip(model.graph.input[first:], inputs[first:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
    return model


def check(case, model):
    compiled = qcompile.compile(model)
    inputs, expected = (list(map(as_array, values)) for values in case.data_sets[0])
    actual = compiled(*inputs[: len(model.graph.input) - len(model.graph.initializer)])
    for ours, theirs in zip(actual if len(expected) > 1 else [actual], expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), case.name
        if "float" in theirs.dtype.name:
            # The tolerances of ONNX's own runner.
            rtol = max(case.rtol, 2**-6) if theirs.dtype.name == "bfloat16" else case.rtol
            pair = ours.astype(float), theirs.astype(float)
            np.testing.assert_allclose(*pair, rtol, case.atol, err_msg=case.name)
        else:
            assert ours.tolist() == theirs.tolist(), case.name


def passes(case):
    for model in filter(None, (case.model, with_constant_operands(case))):
        try:
            check(case, model)
        except qcompile.UnsupportedError:
            continue
        return True
    return False


def test_there_are_43_quantized_cases(cases):
    assert sum(len(cases[op]) for op in QUANTIZED) >= 43


@pytest.mark.parametrize("op", QUANTIZED)
def test_quantized_ops_pass_with_run_time_and_with_constant_parameters(cases, op):
    assert cases[op]
    for case in cases[op]:
        for model in filter(None, (case.model, with_constant_operands(case))):
            check(case, model)


@pytest.mark.parametrize("op", TRANSLATED)
def test_translated_ops_pass_or_are_refused(cases, op):
    results = list(map(passes, cases[op]))
    assert any(results) or not results


@pytest.mark.parametrize("shard", range(SHARDS))
def test_other_ops_pass_by_their_definitions_or_are_refused(cases, shard):
    others = sorted(cases.keys() - {*QUANTIZED, *TRANSLATED})[shard::SHARDS]
    results = [passes(case) for op in others for case in cases[op]]
    assert any(results)
