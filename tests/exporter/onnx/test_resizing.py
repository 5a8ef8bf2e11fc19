"""`Resize` and `Upsample` of every opset, against ONNX Runtime or else the standard."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import qcompile
from tests.exporter.onnx.single_nodes import (
    agrees,
    assert_close,
    node_model,
    normal,
    refused,
    translated,
)
from tests.support.onnx_graphs import as_written, model_of

SIZES = st.tuples(st.integers(1, 15), st.integers(1, 15))
FACTORS = st.sampled_from([1 / 3, 0.6, 1, 1.1, 1.5, 2, 3])
TRANSFORMATIONS = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"


@settings(max_examples=150)
@given(
    SIZES,
    SIZES,
    st.none() | st.tuples(FACTORS, FACTORS),
    st.sampled_from(["nearest", "nearest", "linear", "cubic"]),
    st.sampled_from(TRANSFORMATIONS.split()),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    st.booleans(),
)
def test_every_mode(old, new, factors, mode, transformation, rounding, antialias):
    target = [np.float32([1, 1, *factors])] if factors else [None, np.int64([1, 2, *new])]
    agrees(
        "Resize",
        [normal(1, 2, *(n + 2 * bool(factors) for n in old)), None, *target],
        1e-4,
        opset=19,
        mode=mode,
        coordinate_transformation_mode=transformation,
        nearest_mode=rounding,
        antialias=int(antialias and mode != "nearest"),
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    x, scales = normal(1, 2, 5, 10), np.float32([1, 1, 1.5, 2.7])
    agrees("Upsample", [x], opset=7, mode=mode, scales=scales.tolist())
    agrees("Upsample", [x, scales], opset=9, mode=mode)
    agrees("Resize", [x, np.float32([1, 1, 1.5, 0.6])], opset=10, mode=mode)
    agrees(
        "Resize",
        [x, np.float32([]), np.float32([]), np.int64([1, 2, 5, 7])],
        opset=11,
        mode=mode,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    )


def test_opset_10_rounds_up_on_an_axis_that_shrinks():
    graph = "(float[1, 1, h, w] x) => (float[1, 1, ?, ?] y) { y = Resize(x, scales) }"
    model, x = model_of(graph, 10, scales=np.float32([1, 1, 1.5, 0.6])), normal(1, 1, 2, 10)
    assert np.array_equal(qcompile.compile(model)(x), as_written(model, x))


def test_the_nearest_by_sizes_is_found_in_float32():
    graph = """(float[n] x, int64[1] size) => (float[?] y) { y = Resize
        <coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , , size) }"""
    compiled, inexact = qcompile.compile(model := model_of(graph)), 0
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for old, new in np.ndindex(30, 30):
        feeds = {"x": np.arange(old + 1, dtype="f"), "size": np.int64([new + 1])}
        (expected,) = session.run(None, feeds)
        assert np.array_equal(compiled(**feeds), expected)
        inexact += not np.array_equal(expected, np.arange(new + 1) * (old + 1) // (new + 1))
    assert inexact


@pytest.mark.parametrize(
    ("region", "sizes", "options"),
    [
        ([0.1, 0, 0.8, 1.3], [4, 6], {"coordinate_transformation_mode": "tf_crop_and_resize"}),
        ([], [2, 9], {"axes": [-2, -1], "keep_aspect_ratio_policy": "not_smaller"}),
    ],
)
def test_where_onnx_runtime_skips_an_axis_the_standard_is_followed(region, sizes, options):
    x = normal(4, 6)
    model = node_model(
        "Resize", [x, np.float32(region), None, np.int64(sizes)], mode="linear", **options
    )
    assert_close(translated(model, x), ReferenceEvaluator(model).run(None, {"x0": x}))


def test_unknown_modes_and_impossible_factors():
    operands = [normal(4, 6), None, np.float32([2, 2])]
    refused("nearest_mode='round'", "Resize", operands, nearest_mode="round")
    refused("mode='area'", "Resize", operands, mode="area")
    refused("mode='corners'", "Resize", operands, coordinate_transformation_mode="corners")
    refused("cannot resize by", "Resize", [*operands[:2], np.float32([2, 0])])
