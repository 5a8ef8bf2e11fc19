"""Grid sampling, pooling in boxes, and deformable convolution."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.oracles import check, floats, of_calls, randn
from tests.support.vision_ops import vision_ops

PADDINGS = ("zeros", "border", "reflection")
BOXES = np.float32(
    [
        [0, 1.2, 0.5, 14, 9.3],
        [1, -6, -5, 30, 25],
        [1, 5, 5, 5, 5],
        [0, 9, 7, 3, 2],
        [0, 40, 40, 50, 50],
    ]
)


def grid(*shape):
    """Some points lie far outside, and some exactly between two pixels."""
    points = floats(*shape) * 1.5
    points[0] = np.round(points[0] * 4) / 4
    return points


def test_onnx_grid_sampling():
    calls = [
        f'GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}>({x})'
        for mode, padding, corners, x in itertools.product(
            ("linear", "nearest", "cubic"), PADDINGS, (0, 1), ("image, plane", "volume, space")
        )
        if (mode, x) != ("cubic", "volume, space")
    ]
    inputs = (
        "float[2, 3, h, w] image, float[2, 5, n, 2] plane, "
        "float[2, 2, 3, h, w] volume, float[2, 2, 3, n, 3] space"
    )
    examples = [
        (floats(2, 3, h, w), grid(2, 5, n, 2), floats(2, 2, 3, h, w), grid(2, 2, 3, n, 3))
        for h, w, n in [(4, 5, 9), (7, 2, 1)]
    ]
    check(of_calls(inputs, calls), *examples)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(4, 5), (1, 8), (3, 4, 5)])
def test_torch_grid_sampling(size):
    modes = ("bilinear", "nearest", "bicubic")[: 5 - len(size)]

    def model(x, points):
        choices = itertools.product(modes, PADDINGS, (False, True))
        return [F.grid_sample(x, points, *choice) for choice in choices]

    inputs = floats(2, 3, *size), grid(2, *[6] * len(size), len(size))
    check(model, tuple(map(torch.from_numpy, inputs)))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_a_warp_and_its_boxes_compile(target):
    calls = [
        "AffineGrid(theta, size)",
        'GridSample<padding_mode = "reflection">(x, y0)',
        "RoiAlign<output_height = 2, output_width = 3>(y1, boxes, images)",
    ]
    inputs = "float[2, 3, h, 7] x, float[2, 2, 3] theta, float[n, 4] boxes, int64[n] images"
    model = of_calls(inputs, calls, size=np.int64([2, 3, 9, 8]))
    given = floats(2, 3, 6, 7), floats(2, 2, 3)
    examples = [(*given, BOXES[:n, 1:].copy(), BOXES[:n, 0].astype(np.int64)) for n in (5, 1, 0)]
    compiled = check(model, *examples, target=target)
    with pytest.raises(IndexError):
        compiled(*given, BOXES[:1, 1:].copy(), np.int64([2]))
    wild = np.float32([[[np.nan, np.inf, 1e30], [-np.inf, 0, -1e30]]] * 2)
    assert compiled(given[0], wild, *examples[0][2:])[2].shape == (5, 3, 2, 3)


def test_onnx_boxes():
    calls = [
        f'RoiAlign<output_height = 3, output_width = 2, spatial_scale = 0.5, mode = "{mode}", '
        f'sampling_ratio = {ratio}, coordinate_transformation_mode = "{way}">(x, boxes, images)'
        for mode, ratio, way in itertools.product(
            ("avg", "max"), (0, 2), ("half_pixel", "output_half_pixel")
        )
    ]
    calls.append("MaxRoiPool<pooled_shape = [3, 2], spatial_scale = 0.5>(x, rows)")
    inputs = "float[2, 3, h, w] x, float[n, 4] boxes, int64[n] images, float[n, 5] rows"
    example = floats(2, 3, 9, 11), BOXES[:, 1:].copy(), BOXES[:, 0].astype(np.int64), BOXES
    check(of_calls(inputs, calls), example)


def test_onnx_deformable_convolution():
    attributes = (
        "group = 2, offset_group = 3, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 1, 0]"
    )
    model = of_calls(
        "float[n, 6, 7, 8] x, float[n, 36, 4, 6] offsets, float[n, 18, 4, 6] mask",
        [f"DeformConv<{attributes}>(x, w, offsets{rest})" for rest in ("", ", b, mask")],
        w=floats(4, 3, 3, 2),
        b=floats(4),
    )
    check(model, (floats(2, 6, 7, 8), floats(2, 36, 4, 6) * 2, floats(2, 18, 4, 6)))


def test_torchvision_ops(monkeypatch):
    vision, weight = vision_ops(monkeypatch), randn(4, 3, 3, 2)

    def model(x, rows, offsets, mask):
        choices = itertools.product((-1, 2), (False, True))
        geometry = (2, 1), (1, 0), (1, 2)
        return (
            [vision.roi_align(x, rows, (3, 2), 0.5, *choice) for choice in choices],
            vision.roi_pool(x, rows, (3, 2), 0.5),
            [vision.deform_conv2d(x, offsets, weight, None, *geometry, m) for m in (None, mask)],
        )

    inputs = randn(2, 6, 7, 8), torch.from_numpy(BOXES), randn(2, 36, 4, 6), randn(2, 18, 4, 6)
    check(model, inputs)
