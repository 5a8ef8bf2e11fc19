"""3-d convolution and pooling, resizing by filters, and norms."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qcompile
from tests.support.oracles import check, floats, integer_products, of_calls, randn

VOLUMES = [(floats(2, 4, 7, 6, 9),), (floats(2, 4, 5, 9, 8),)]
IMAGES = [(floats(2, 3, 9, 11),), (floats(2, 3, 20, 6),)]
WEIGHTS = {"w": floats(6, 2, 3, 2, 3), "t": floats(4, 3, 3, 2, 1), "b": floats(6)}
WINDOW = "kernel_shape = [3, 2, 3], strides = [2, 1, 3], pads = [1, 0, 1, 1, 1, 0]"


def in_torch(model, calls, **options):
    calls = [(torch.from_numpy(x),) for (x,) in calls]
    shapes = (dict.fromkeys(range(2, calls[0][0].dim()), torch.export.Dim.DYNAMIC),)
    with torch.no_grad():
        return check(model, *calls, shapes=shapes, **options)


def test_onnx_volumes():
    calls = [
        f"Conv<group = 2, {WINDOW}, dilations = [2, 1, 1]>(x, w, b)",
        'Conv<group = 2, auto_pad = "SAME_LOWER", strides = [2, 2, 1]>(x, w)',
        "ConvTranspose<group = 2, strides = [2, 1, 2], pads = [1, 0, 0, 0, 1, 0]>(x, t, b)",
        "ConvTranspose<strides = [4, 2, 1], dilations = [3, 1, 1],"
        " output_padding = [3, 1, 0]>(x, t)",
        f"MaxPool<{WINDOW}, ceil_mode = 1, dilations = [2, 1, 1]>(x)",
        *(f"AveragePool<{WINDOW}, count_include_pad = {flag}>(x)" for flag in (0, 1)),
        *(f"LpPool<{WINDOW}, p = {p}>(x)" for p in (1, 2, 3)),
        "GlobalLpPool<p = 3>(x)",
    ]
    check(of_calls("float[2, 4, d, h, v] x", calls, **WEIGHTS), *VOLUMES)


def test_torch_volumes():
    w, t, b = map(torch.from_numpy, WEIGHTS.values())

    def model(x):
        return (
            F.conv3d(x, w, b, (2, 1, 3), 1, (2, 1, 1), 2),
            F.conv3d(x[0], w[:, :, :, :1], padding="same", groups=2),
            F.conv_transpose3d(x, t, b, 2, (1, 0, 0), 1, 2, (2, 1, 1)),
            F.max_pool3d(x, (3, 2, 3), 2, 1, return_indices=True),
            F.avg_pool3d(x, 3, 2, 1, count_include_pad=False),
            F.adaptive_max_pool3d(x, (2, 4, 3), return_indices=True),
            F.interpolate(x, (3, 2, 4), mode="area"),
        )

    in_torch(model, VOLUMES)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_integer_volume_convolutions_reach_the_integer_kernels(target):
    random = np.random.default_rng(0)
    calls = [
        f"QLinearConv<group = 2, {WINDOW}>(x, s, z, w, scales, zeros, s, z)",
        "ConvInteger<group = 2>(x, w, z)",
    ]
    model = of_calls(
        "uint8[1, 4, d, 5, 6] x",
        calls,
        w=random.integers(-60, 60, (6, 2, 3, 2, 3), np.int8),
        s=np.float32(0.1),
        z=np.uint8(120),
        scales=np.linspace(0.001, 0.003, 6, dtype=np.float32),
        zeros=np.zeros(6, np.int8),
    )
    inputs = [(random.integers(0, 256, (1, 4, depth, 5, 6), np.uint8),) for depth in (3, 8)]
    compiled = check(model, *inputs, target=target, steps=1)
    assert integer_products(compiled) == 2


def test_onnx_unpooling_and_folding():
    window = "kernel_shape = [2, 3], strides = [2, 3]"
    model = of_calls(
        "float[2, 3, 4, 9] x, float[2, 12, 20] columns",
        [
            f"Relu(x) top, at = MaxPool<{window}>(y0)"
            f" unused, turned = MaxPool<{window}, storage_order = 1>(y0)",
            "Identity(turned)",
            f"MaxUnpool<{window}>(top, at)",
            "Col2Im<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>"
            "(columns, size, block)",
        ],
        size=np.int64([6, 8]),
        block=np.int64([2, 3]),
    )
    check(model, (floats(2, 3, 4, 9), floats(2, 12, 20)))


def resizes(*choices):
    return [
        f"Resize<{', '.join(filter(None, attributes))}>(x, {operands})"
        for *attributes, operands in itertools.product(*choices)
    ]


SIZES = {"up": np.float32([1, 1, 1.7, 0.4]), "fixed": np.int64([2, 3, 4, 13])}


def transformations(*names):
    return [f'coordinate_transformation_mode = "{name}"' for name in names]


def test_onnx_resizing_by_filters():
    calls = resizes(
        [
            'mode = "cubic"',
            'mode = "linear", antialias = 1',
            'mode = "cubic", antialias = 1, cubic_coeff_a = -0.5',
        ],
        ["", "exclude_outside = 1"],
        transformations("half_pixel", "asymmetric", "align_corners"),
        [", up", ", , fixed"],
    )
    check(of_calls("float[2, 3, h, w] x", calls, **SIZES), *IMAGES)


def test_onnx_resizing_a_region_or_in_proportion():
    modes = [f'mode = "{name}"' for name in ("nearest", "linear", "cubic")]
    crop = transformations("tf_crop_and_resize"), ["extrapolation_value = 7.0"]
    policies = [f'keep_aspect_ratio_policy = "not_{name}"' for name in ("larger", "smaller")]
    calls = [
        *resizes(modes, *crop, ["region, , fixed", "region, up"]),
        *resizes(modes, policies, ["axes = [2, 3]"], [", , box"]),
    ]
    model = of_calls("float[2, 3, 9, 11] x, float[8] region", calls, box=np.int64([7, 6]), **SIZES)
    check(model, (*IMAGES[0], np.float32([0, 0, 0.2, -0.3, 1, 1, 1.3, 0.9])))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_onnx_resizing_of_codes(target):
    calls = resizes(['mode = "linear"'], ["", "antialias = 1"], [", , fixed"])
    model = of_calls("uint8[2, 3, h, 11] x", calls, **SIZES)
    x = np.random.default_rng(0).integers(0, 256, (2, 3, 9, 11), np.uint8)
    assert qcompile.validate(check(model, (x,), target=target, steps=1), model, (x,)).ok


def test_torch_antialiasing():
    def model(x):
        return [
            F.interpolate(x, mode=mode, align_corners=corners, antialias=True, **size)
            for mode in ("bilinear", "bicubic")
            for corners in (False, True)
            for size in ({"size": (4, 13)}, {"size": (1, 6)}, {"scale_factor": (0.45, 1.1)})
        ]

    in_torch(model, IMAGES)


def test_onnx_norms():
    calls = [
        "LRN<size = 3, alpha = 0.5, bias = 2.0>(x)",
        "LpNormalization<p = 1, axis = 1>(x)",
        "Relu(x)",
        "LpNormalization<axis = 0>(y2)",
        "MeanVarianceNormalization<axes = [0, 2]>(x)",
        "Neg(x) normal, mean, spread = BatchNormalization<training_mode = 1>(x, a, b, c, d)",
        *(f"Identity({name})" for name in ("normal", "mean", "spread")),
    ]
    # Four tensors, since ONNX Runtime writes the new statistics over the old ones.
    vectors = {name: np.float32([1, 2, 3]) + at for at, name in enumerate("abcd")}
    check(of_calls("float[2, 3, h, w] x", calls, **vectors), *IMAGES)


def test_torch_norms():
    layers = [
        nn.InstanceNorm2d(3, affine=True),
        nn.BatchNorm2d(3, track_running_stats=False),
        nn.LocalResponseNorm(2, 0.5),
    ]
    for parameter in nn.ModuleList(layers).eval().parameters():
        nn.init.normal_(parameter)

    def model(x):
        return (
            [layer(x) for layer in layers],
            [x.norm(order, (1, 3)) for order in (3, 0.5, -1, -torch.inf)],
            (x.relu().norm(0), F.normalize(x, 1.5), x.dist(x[0], 3)),
            (torch.cdist(x[0], x[1, :1], 1), F.pdist(x[0, :, 0])),
        )

    in_torch(model, IMAGES)


def test_instance_norm_that_updates_its_statistics_is_refused():
    with pytest.raises(qcompile.UnsupportedError, match="instance_norm"):
        check(nn.InstanceNorm1d(3, track_running_stats=True), (randn(2, 3, 5),))


@pytest.mark.slow
def test_torch_resizing_of_symbolic_sizes():
    """A factor of 1.1 leaves the smaller axes as they are, and eager then ignores it."""

    theta = randn(2, 2, 3)

    def model(x):
        image = x[:, :, 0]
        return (
            F.interpolate(x, scale_factor=1.1, mode="trilinear"),
            F.interpolate(x, (3, 1, 13), mode="trilinear", align_corners=True),
            F.interpolate(image, scale_factor=1.1, mode="bilinear"),
            F.interpolate(image, (4, 13), mode="bicubic", align_corners=True),
            F.interpolate(image, scale_factor=1.7, mode="bicubic"),
            [F.affine_grid(theta, image.shape, corners) for corners in (False, True)],
        )

    in_torch(model, [(floats(2, 2, 7, 6, 12),), (floats(2, 2, 11, 21, 8),)])
    check(model, (randn(2, 2, 7, 6, 12),))


def test_onnx_upsample_of_old_opsets():
    calls = ['Upsample<mode = "linear">(x, up)', "Upsample(x, up)"]
    check(of_calls("float[2, 3, 9, 11] x", calls, 9, up=np.float32([1, 1, 2, 1.5])), IMAGES[0])


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_windows_over_channels_last_run_in_vectors(target):
    def model(image, volume, points):
        results = (
            F.interpolate(image, (3, 4), mode="bicubic", antialias=True),
            F.grid_sample(image, points, align_corners=False),
            F.max_pool3d(volume, 2),
            F.avg_pool3d(volume, 2),
        )
        return [x.movedim(1, -1).contiguous() for x in results]

    inputs = (
        randn(1, 7, 9, 16).movedim(-1, 1),
        randn(1, 4, 4, 6, 16).movedim(-1, 1),
        randn(1, 5, 8, 2),
    )
    kernels = check(model, inputs, target=target).report.kernels
    slow = [x for x in kernels if x.result.endswith("16]") and "single" in x.schedule]
    assert target != "cpu" or not slow
