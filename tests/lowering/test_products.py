"""Every micro-kernel against exact integer arithmetic, below, at and above its tile."""

import dataclasses
import re
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from qcompile.ir.types import I32
from qcompile.lowering.products import clipping, microkernels, pairing, prepare
from qcompile.lowering.tir import shuffle
from qcompile.targets import find_target
from tests import c_runner, graphs
from tests.graphs import codes, dq, q, schedule_of

ROWS = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 50])
COLUMNS = st.sampled_from([1, 7, 8, 15, 16, 17, 31, 32, 33, 70, 272])
DEPTHS = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 64, 130])
needs_avx2 = pytest.mark.skipif(not find_target("cpu").has_avx2, reason="needs AVX2")
KERNELS = [
    "portable",
    *(
        pytest.param(name, marks=needs_avx2)
        for name in ("avx2 16-bit", "avx2 paired", "avx-vnni", "avx-512 vnni")
    ),
    pytest.param(
        "arm dot",
        marks=pytest.mark.skipif(
            not c_runner.HAS_ARM, reason="needs qemu-user and a cross compiler"
        ),
    ),
]


def software_vnni(sums, data, weights):
    products = data.to(I32) * weights.to(I32)
    return sum((shuffle([products], range(at, products.lanes, 4)) for at in range(4)), sums)


def run_with(kernel, model, x, **options):
    """VNNI runs on the CPU if that has it, and otherwise with the one instruction in software."""
    with pytest.MonkeyPatch.context() as patch:
        target = {
            "portable": "generic",
            "arm dot": "arm-dotprod",
            "avx-vnni": "x86-avxvnni",
            "avx-512 vnni": "x86-avx512vnni",
        }.get(kernel, "x86-avx2")
        if "vnni" in kernel and find_target(target).missing_here():
            emulated = dataclasses.replace(microkernels.BYTE_KERNELS[target], step=software_vnni)
            patch.setitem(microkernels.BYTE_KERNELS, target := "x86-avx2", emulated)
        chosen = microkernels.PAIRED if kernel == "avx2 paired" else None
        patch.setattr(prepare.Preparation, "_avx2_byte_kernel", lambda _: chosen)
        compiled = qcompile.compile(model, (x,), target, **options)
    assert kernel in schedule_of(compiled)
    return (lambda x: c_runner.run(compiled, x)) if kernel == "arm dot" else compiled


@st.composite
def weights(draw, *shape):
    """Full-range, extreme and bell-shaped: the last is what can be paired."""
    torch.manual_seed(draw(st.integers(0, 999)))
    kinds = [
        codes(*shape, dtype=torch.int8),
        torch.where(torch.rand(shape) < 0.5, 127, -128),
        (torch.randn(shape) * 22).clamp(-128, 127),
    ]
    return kinds[draw(st.integers(0, 2))].to(torch.int8)


@st.composite
def data(draw, *shape):
    dtype = draw(st.sampled_from([torch.uint8, torch.int8]))
    low, high = graphs.limits(dtype)
    x = codes(*shape, dtype=dtype) if draw(st.booleans()) else torch.full(shape, high, dtype=dtype)
    return x, draw(st.sampled_from([0, low, high, 37]))


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=12)
@given(draws=st.data(), rows=ROWS, columns=COLUMNS, depth=DEPTHS)
def test_linear(kernel, draws, rows, columns, depth):
    w, (x, zero) = draws.draw(weights(columns, depth)), draws.draw(data(rows, depth))
    result = run_with(kernel, lambda x: F.linear(dq(x, 1.0, zero), dq(w, 1.0, 0)), x)(x)
    assert torch.equal(result.long(), (x.long() - zero) @ w.long().T)


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=12)
@given(
    draws=st.data(),
    channels=st.sampled_from([2, 3, 4, 9, 16]),
    columns=st.sampled_from([2, 16, 19]),
    groups=st.sampled_from([1, 1, 3]),
)
def test_convolution(kernel, draws, channels, columns, groups):
    size, stride, dilation, padding = (
        draws.draw(st.tuples(*[st.integers(low, high)] * 2))
        for low, high in ((1, 3), (1, 2), (1, 2), (0, 2))
    )
    w, (x, zero) = (
        draws.draw(weights(columns * groups, channels, *size)),
        draws.draw(data(2, channels * groups, 6, 7)),
    )

    def convolve(x, w):
        return F.conv2d(x, w, None, stride, padding, dilation, groups)

    shapes = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},) if draws.draw(st.booleans()) else None
    compiled = run_with(
        kernel, lambda x: convolve(dq(x, 1.0, zero), dq(w, 1.0, 0)), x, dynamic_shapes=shapes
    )
    for each in [x, *([codes(3, x.shape[1], 11, 9, dtype=x.dtype)] if shapes else [])]:
        assert torch.equal(compiled(each).double(), convolve(each.double() - zero, w.double()))


@given(st.data(), ROWS, COLUMNS, DEPTHS, st.booleans())
@settings(max_examples=12)
def test_batched_products_of_two_activations(draws, rows, columns, depth, symbolic):
    (a, a_zero), (b, b_zero) = draws.draw(data(3, rows, depth)), draws.draw(data(3, depth, columns))
    shapes = [dict.fromkeys(range(3), Dim.AUTO)] * 2 if symbolic else None
    compiled = qcompile.compile(
        lambda a, b: dq(a, 1.0, a_zero) @ dq(b, 1.0, b_zero), (a, b), dynamic_shapes=shapes
    )
    assert "16-bit" in schedule_of(compiled)
    assert torch.equal(compiled(a, b).long(), (a.long() - a_zero) @ (b.long() - b_zero))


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


@pytest.mark.parametrize("target", [pytest.param("x86-avx2", marks=needs_avx2), "generic"])
@settings(max_examples=6)
@given(draws=st.data(), channels=st.sampled_from([32, 48, 112]), outputs=st.sampled_from([32, 40]))
def test_winograd(target, draws, channels, outputs):
    w, (x, zero) = (
        draws.draw(weights(outputs, channels, 3, 3)),
        draws.draw(data(2, channels, 12, 15)),
    )
    shapes = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    compiled = qcompile.compile(
        lambda x: F.conv2d(dq(x, 1.0, zero), dq(w, 1.0, 0), padding=1), (x,), target, shapes
    )
    assert "winograd_input" in str(compiled.report)
    for each in [
        x,
        *(codes(1, channels, *size, dtype=x.dtype) for size in [(2, 3), (4, 5), (9, 8)]),
    ]:
        assert torch.equal(
            compiled(each), F.conv2d(each.double() - zero, w.double(), padding=1).float()
        )


@pytest.mark.parametrize(("channels", "is_used"), [(112, True), (128, False)])
def test_winograd_is_used_up_to_its_26_bits_and_no_further(channels, is_used):
    x, w = (
        torch.full((1, channels, 18, 18), 255, dtype=torch.uint8),
        torch.full((32, channels, 3, 3), -128, dtype=torch.int8),
    )
    compiled = qcompile.compile(lambda x: F.conv2d(dq(x, 1.0, 0), dq(w, 1.0, 0)), (x,), "generic")
    assert ("winograd" in str(compiled.report)) == is_used
    assert compiled(x).unique().tolist() == [-255 * 128 * 9 * channels]


@needs_avx2
@pytest.mark.parametrize(
    ("depth", "spread", "kernel"),
    [(24, 15, "paired"), (24, 999, "16-bit"), (256, 9, "groups of 8"), (256, 999, "groups of 1")],
)
def test_the_kernel_is_chosen_by_the_weights(depth, spread, kernel):
    w = (torch.randn(64, depth) * spread).clamp(-128, 127).to(torch.int8)
    compiled = qcompile.compile(
        lambda x: F.linear(dq(x), dq(w, 0.1, 0)), (codes(64, depth),), "x86-avx2"
    )
    assert kernel in schedule_of(compiled)


@needs_avx2
@settings(max_examples=14)
@given(
    draws=st.data(),
    group=st.sampled_from([1, 2, 3, 4, 6, 8]),
    channels=st.sampled_from([32, 35, 64, 100]),
    columns=st.sampled_from([48, 49, 272, 300]),
    window=st.sampled_from([(1, 1, 1), (3, 2, 1), (2, 1, 2)]),
)
def test_clipped_bytes_are_exact_for_any_share_of_outliers(draws, group, channels, columns, window):
    size, stride, groups = window
    w = draws.draw(weights(columns * groups, channels, size, size))

    def convolve(x, w):
        return F.conv2d(x, w, None, stride, 0, 1, groups)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clipping, "_GROUPS", (group,))
        compiled = qcompile.compile(
            lambda x: convolve(dq(x, 1.0, 128), dq(w, 1.0, 0)),
            (codes(1, channels * groups, 9, 9),),
            dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},),
        )
    assert f"groups of {group}" in schedule_of(compiled) or "vnni" in schedule_of(compiled)
    for width, (centre, share) in enumerate(
        [(0, 0.01), (128, 0.02), (255, 0.003), (90, 1), (0, 0)], 5
    ):
        x = (
            (torch.randn(1, channels * groups, 5, width) * 20 + centre)
            .clamp(0, 255)
            .to(torch.uint8)
        )
        x = torch.where(torch.rand(x.shape) < share, codes(*x.shape) // 85 * 85, x)
        assert torch.equal(compiled(x), convolve(x.double() - 128, w.double()).float())


@given(weights(3, 40, 64), st.sampled_from([2, 3, 8]))
def test_grouped_weights_sum_to_the_originals_and_cannot_overflow(panels, group):
    arranged = clipping.arrange(panels.numpy(), group)
    rebuilt = arranged.weights.astype(int)
    for steps, most in (
        (rebuilt.reshape(-1, group, 32, 2), 128),
        (arranged.extras.reshape(-1, 1, 32, 2), 255),
    ):
        assert (most * np.maximum(steps, 0).sum((1, 3)) <= 32767).all()
        assert (most * np.minimum(steps, 0).sum((1, 3)) >= -32768).all()
    owners = np.arange(3).repeat(np.diff(arranged.first_extras))
    np.add.at(rebuilt, (owners, arranged.extra_words), arranged.extras)
    assert np.array_equal(rebuilt[:, :40], panels) and not rebuilt[:, 40:].any()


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


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("x86-avxvnni", "vpdpbusd.*ymm"), ("x86-avx512vnni", "vpdpbusd.*zmm")],
)
@needs_avx2
def test_the_vnni_targets_use_the_instruction(target, instruction, tmp_path):
    w = codes(64, 64, dtype=torch.int8)
    compiled = qcompile.compile(lambda x: F.linear(dq(x), dq(w, 0.1, 0)), (codes(20, 64),), target)
    (tmp_path / "model.so").write_bytes(compiled._program.library)
    assert re.search(
        instruction, subprocess.check_output(["objdump", "-d", tmp_path / "model.so"], text=True)
    )


def test_a_sum_that_could_overflow_is_refused_and_the_longest_that_cannot_is_exact():
    def compiled(depth):
        w = torch.full((2, depth), -128, dtype=torch.int8)
        return qcompile.compile(
            lambda x: F.linear(dq(x, 1.0, 0), dq(w, 1.0, 127)), (codes(1, depth),)
        )

    assert compiled(33_025)(torch.full((1, 33_025), 255, dtype=torch.uint8))[0, 0] == np.float32(
        -33_025 * 255**2
    )
    with pytest.raises(qcompile.UnsupportedError, match="at most 33,025 terms"):
        compiled(33_026)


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


@pytest.mark.skipif(not c_runner.HAS_ARM, reason="needs qemu-user and a cross compiler")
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
