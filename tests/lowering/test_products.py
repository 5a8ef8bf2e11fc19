"""Which route a product takes, and the limits of each."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch.export import Dim

import qcompile
from qcompile.ir import ops
from qcompile.lowering.cpu.products.without_vnni import pairing
from qcompile.targets import find_target
from tests.lowering.operands import weights
from tests.support import c_runner, graphs, programs
from tests.support.graphs import codes, dq, q, schedule_of

needs_avx2 = pytest.mark.skipif(bool(find_target("x86-avx2").missing_here()), reason="needs AVX2")


@pytest.mark.parametrize(
    ("convolve", "shape"),
    [
        (lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 40), (40, 1, 3, 3)),
        (lambda x, w: F.conv2d(x, w, None, 1, 3, (1, 2), 40), (80, 1, 7, 3)),
        (lambda x, w: F.conv1d(x[:, :, 0], w, None, 2, 1), (17, 40, 3)),
        (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2), (40, 5, 3, 4)),
    ],
)
def test_other_convolutions_with_asymmetric_weights(convolve, shape):
    x, w = codes(2, 40, 7, 9), codes(*shape)
    compiled = qcompile.compile(lambda x: convolve(dq(x, 1.0, 200), dq(w, 1.0, 3)), (x,))
    assert "float" not in schedule_of(compiled) and not any(
        "float" in k.result for k in compiled.report.kernels[:1]
    )
    assert torch.equal(compiled(x).double(), convolve(x.double() - 200, w.double() - 3))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
@pytest.mark.parametrize(
    ("product", "weight_shape", "shapes"),
    [
        (F.linear, (70, 64), [(2, 9, 64), (3, 2, 64)]),
        (F.conv2d, (64, 64, 1, 1), [(2, 64, 3, 5), (3, 64, 4, 2)]),
        (lambda x, w: F.conv2d(x, w, None, 1, 1), (64, 32, 3, 3), [(2, 32, 8, 7), (3, 32, 4, 9)]),
        (
            lambda x, w: F.conv2d(x, w, None, (2, 3), (1, 2), (2, 1)),
            (65, 12, 3, 2),
            [(2, 12, 9, 11), (3, 12, 8, 6)],
        ),
    ],
)
def test_weights_with_zero_points_are_multiplied_as_bytes(product, weight_shape, shapes, dtype):
    w, zeros = codes(*weight_shape), codes(weight_shape[0]).long()
    zeros[:2], w.flatten(1)[:2, :2] = torch.tensor([0, 255]), torch.tensor([0, 255])
    centred = w.double() - zeros.reshape(-1, *[1] * (w.ndim - 1))

    def model(x):
        return product(dq(x, 1.0, 100), graphs.dq_channels(w, torch.ones(len(w)), zeros, 0))

    first, second = (codes(*shape, dtype=dtype) for shape in shapes)
    varying = {at: Dim.AUTO for at, (a, b) in enumerate(zip(*shapes, strict=True)) if a != b}
    compiled = qcompile.compile(model, (first,), dynamic_shapes=(varying,))
    for x in (first, second):
        assert torch.equal(compiled(x), product(x.double() - 100, centred).float())
    (node,) = (x for x in graphs.optimized(model, first).nodes if isinstance(x.op, ops.Contraction))
    assert node.inputs[1].dtype == np.int8


@pytest.mark.parametrize(("channels", "is_used"), [(112, True), (128, False)])
def test_winograd_is_used_up_to_its_26_bits_and_no_further(channels, is_used):
    x, w = (
        torch.full((1, channels, 18, 18), 255, dtype=torch.uint8),
        torch.full((32, channels, 3, 3), -128, dtype=torch.int8),
    )
    compiled = qcompile.compile(lambda x: F.conv2d(dq(x, 1.0, 0), dq(w, 1.0, 0)), (x,), "generic")
    assert ("winograd" in str(compiled.report)) == is_used
    assert compiled(x).unique().tolist() == [-255 * 128 * 9 * channels]
    if is_used:  # its weights are transformed at each call
        assert compiled.entry.program.weights.nbytes < 1.1 * w.nbytes


@needs_avx2
@pytest.mark.parametrize(("side", "is_used"), [(7, True), (4, False)])
def test_winograd_serves_a_small_image_and_stores_no_transformed_weights(side, is_used):
    x, w = codes(1, 64, side, side), codes(1024, 64, 3, 3, dtype=torch.int8)
    compiled = qcompile.compile(
        lambda x: F.conv2d(dq(x, 1.0, 9), dq(w, 1.0, 0), padding=1), (x,), "x86-avx2"
    )
    assert ("4 x 4 blocks" in schedule_of(compiled)) == is_used
    assert torch.equal(compiled(x).double(), F.conv2d(x.double() - 9, w.double(), padding=1))
    assert compiled.report.arena_bytes < 4 * w.nbytes  # they would take 8 times


@needs_avx2
@pytest.mark.parametrize(
    ("depth", "spread", "kernel"),
    [(24, 15, "paired"), (24, 999, "16-bit"), (256, 999, "clipped")],
)
def test_the_kernel_is_chosen_by_the_weights(depth, spread, kernel):
    w = (torch.randn(64, depth) * spread).clamp(-128, 127).to(torch.int8)
    compiled = qcompile.compile(
        lambda x: F.linear(dq(x), dq(w, 0.1, 0)), (codes(64, depth),), "x86-avx2"
    )
    assert kernel in schedule_of(compiled)


@needs_avx2
@programs.needs("qemu-x86_64")
def test_clipped_bytes_are_ordered_for_zen_but_run_on_haswell():
    w, x = (torch.randn(64, 256) * 40).clamp(-127, 127).to(torch.int8), codes(4, 25, 256)
    for rows, spread in zip(x, (4, 16, 64), strict=False):  # runs of each length, and then digits
        rows.remainder_(spread)
        rows[0, 0] = 255
    compiled = qcompile.compile(lambda x: F.linear(dq(x, 1.0, 0), dq(w, 1.0, 0)), (x,), "x86-avx2")
    assert "clipped" in schedule_of(compiled)
    result = c_runner.run(compiled, x, emulator=["qemu-x86_64", "-cpu", "Haswell"])
    assert torch.equal(result.long(), x.long() @ w.long().T)


@given(weights(3, 40, 64))
def test_arranged_weights_sum_to_the_originals_and_cannot_saturate(panels):
    steps = pairing.arrange(panels.numpy())
    for (first, pairs, singles), original in zip(steps.panels, panels.numpy(), strict=True):
        own = steps.weights[first : first + 2 * pairs + singles].astype(int)
        rebuilt = np.zeros(original.shape, int)
        np.add.at(rebuilt, steps.words[first : first + len(own)], own)
        assert np.array_equal(rebuilt, original)
        for group in (
            own[: 2 * pairs].reshape(-1, 2, 32, 2),
            own[2 * pairs :].reshape(-1, 1, 32, 2),
        ):
            assert (255 * np.maximum(group, 0).sum((1, 3)) <= 32767).all()
            assert (255 * np.minimum(group, 0).sum((1, 3)) >= -32768).all()


def test_the_longest_sum_that_cannot_overflow_is_exact():
    def compiled(depth):
        w = torch.full((2, depth), -128, dtype=torch.int8)
        return qcompile.compile(
            lambda x: F.linear(dq(x, 1.0, 0), dq(w, 1.0, 127)), (codes(1, depth),)
        )

    assert compiled(33_025)(torch.full((1, 33_025), 255, dtype=torch.uint8))[0, 0] == np.float32(
        -33_025 * 255**2
    )


@pytest.mark.parametrize(("product", "window"), [(F.linear, ()), (F.conv2d, (1, 1))])
def test_subnormal_weights_are_dropped_only_beside_ordinary_ones(product, window):
    w = torch.tensor([[1e-39, 0.5, 2e-38], [1e-39, -1e-40, 1e-20]]).view(2, 3, *window)
    x = torch.eye(3).view(3, 3, *window)
    compiled, expected = qcompile.compile(lambda x: product(x, w), (x,)), product(x, w)
    expected[0, 0] = 0
    assert torch.equal(compiled(x), expected)


def test_bias_residual_activation_and_quantize_join_the_epilogue():
    w, bias, parameters = (
        codes(48, 48, 1, 1, dtype=torch.int8),
        torch.randn(48),
        graphs.channel_parameters(48),
    )

    def block(x):
        sums = F.conv2d(dq(x), graphs.dq_channels(w, parameters[0] / 9, None, 0), bias)
        return q((sums + dq(x)).relu())

    x = codes(2, 48, 9, 9).contiguous(memory_format=torch.channels_last)
    compiled = qcompile.compile(block, (x,))
    assert [k.result[:5] for k in compiled.report.kernels if "convolution" in k.name] == ["uint8"]
    assert "convolution" in compiled.report.kernels[-1].name
    assert (compiled(x).int() - block(x).int()).abs().max() <= 1


def test_an_index_after_a_convolution_moves_codes():
    w, index, x = codes(32, 8, 3, 3, dtype=torch.int8), torch.tensor([31, 0, 7]), codes(1, 8, 9, 9)

    def model(x, index):
        return q(F.conv2d(dq(x), dq(w, 0.001, 0))[:, index])

    compiled = qcompile.compile(model, (x, index))
    assert not any("float" in kernel.result for kernel in compiled.report.kernels)
    assert qcompile.validate(compiled, model, (x, index)).ok


def test_the_bits_depend_on_neither_threads_nor_target():
    w, bias, x = codes(100, 300, dtype=torch.int8), torch.randn(100), codes(333, 300)
    results = []
    for target in ("cpu", "generic"):
        compiled = qcompile.compile(lambda x: F.linear(dq(x), dq(w, 0.0037, 0), bias), (x,), target)
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(compiled(x))
    assert all(torch.equal(results[0], other) for other in results)


@programs.needs(*programs.ARM)
@pytest.mark.parametrize(
    "model",
    [
        lambda x: q(dq(x).t().contiguous()),
        lambda x: q((dq(x) * 5).sin().flip(1)),
        lambda x: q(dq(x) + dq(x).flip(0)),
    ],
)
def test_moves_and_tables_on_arm(model):
    x = codes(37, 70)
    assert torch.equal(c_runner.run(qcompile.compile(model, (x,), "arm-dotprod"), x), model(x))
