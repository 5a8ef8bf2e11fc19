"""Float and quantized layers against eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import qcompile
from qcompile.ir import ops
from tests.support.graphs import assert_same, codes, dq, matches_eager, q, schedule_of

FLOAT_LAYERS = [
    "x @ x.mT, x[0] @ x[1, 0, 0], x[0, 0, 0] @ x.mT, x[:1] @ x.mT[:, :1], F.linear(x, "
    "w[:7, :40], w[0, :7])",
    "torch.addmm(w[0, :9], x[0, 0], x[0, 1].T, beta=0.5, alpha=2), "
    "torch.einsum('abcd,abed->ace', x, x)",
    "F.conv2d(x, k, w[0, :6], 2, 1, 1, 2), F.conv2d(x[0], k[:, :1].repeat(2, 1, 1, 1), groups=4)",
    "F.conv2d(x, k.repeat(1, 2, 1, 1)[..., :2], padding='same', dilation=(2, 3))",
    "F.conv1d(x[0, :, :2], k[:, :, 0], stride=3, padding=4), F.conv_transpose1d(x[0, :, "
    ":6], k[:, :, 0], stride=2)",
    "F.conv_transpose2d(x, k[:4], w[0, :4], (2, 3), 1, (1, 2), 2), F.conv_transpose2d(x, "
    "k[:4], None, 2, 0, 2, 1, 3)",
    "F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 1, 1, 2, "
    "return_indices=True), F.max_pool1d(x[0], 3)",
    "F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, False, False), "
    "F.avg_pool1d(x[0], 7, 3)",
    "F.avg_pool2d(x, 50, 50, 0, True), F.avg_pool2d(x, (30, 7), 30, (2, 1), True)",
    "F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x[0], (4, 7)), "
    "F.adaptive_max_pool2d(x, (2, 6), True)",
    "F.interpolate(x, (20, 13), mode='bilinear'), F.interpolate(x, scale_factor=1.7, "
    "mode='bilinear', align_corners=True)",
    "F.layer_norm(x, (40,), w[0], w[1]), F.layer_norm(x, (9, 40)), F.rms_norm(x, (40,), "
    "w[0]), F.group_norm(x, 2)",
    "F.batch_norm(x, w[0, :4], w[1, :4].abs(), w[2, :4], w[3, :4]), F.normalize(x, dim=1)",
    "x.softmax(-1), x.softmax(1), x.log_softmax(-1), x.cumsum(2), (x > 0).cumsum(-1)",
    "x.sum(), x.mean((0, 3)), x.amax(2), x.min(), x.var(-1), x.std(1), x.argmax(-1), "
    "x.max(1), (x > 2).any(1)",
    "F.scaled_dot_product_attention(x, x.flip(0), x, is_causal=True), "
    "F.scaled_dot_product_attention(x, x, x, w[:9, :9])",
    "F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], w[:9, :1] > 0, enable_gqa=True)",
]


@pytest.mark.slow
@pytest.mark.parametrize("code", FLOAT_LAYERS)
def test_float_layers(code):
    def model(x, w, k):
        return eval(code, {"torch": torch, "F": F, "x": x, "w": w, "k": k})

    inputs = torch.randn(2, 4, 9, 40), torch.randn(40, 40), torch.randn(6, 2, 3, 3)
    torch.testing.assert_close(
        qcompile.compile(model, inputs)(*inputs), model(*inputs), rtol=1e-4, atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("code", [FLOAT_LAYERS[at] for at in (2, 6, 7, 10, 14)])
def test_float_layers_under_the_backend(code):
    model = eval(f"lambda x, w, k: ({code})", {"torch": torch, "F": F})
    inputs = torch.randn(2, 4, 9, 40), torch.randn(40, 40), torch.randn(6, 2, 3, 3)
    compiled = torch.compile(model, backend="qcompile", options={"strict": True})
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


def test_layer_norm_and_softmax_are_one_kernel_each():
    x = torch.randn(50, 96)
    for layer in (lambda x: q(F.layer_norm(x, (96,))), lambda x: (x * 0.5).softmax(-1)):
        report = qcompile.compile(layer, (x,)).report
        assert [x.schedule.split(",")[0] for x in report.kernels] == ["vector runs of 96"]
        assert report.arena_bytes == 0


def test_max_pooling_runs_on_the_codes():
    x = codes(2, 40, 11, 12).contiguous(memory_format=torch.channels_last)
    shapes = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)

    def model(x):
        return q(F.max_pool2d(dq(x), 3, 2, 1))

    compiled = matches_eager(model, x, dynamic_shapes=shapes)
    assert "quantize" not in compiled.report.kernels[0].name and "vector runs of 40" in schedule_of(
        compiled
    )
    other = codes(3, 40, 20, 7)
    assert torch.equal(compiled(other), model(other))


@pytest.mark.parametrize("window", [(5, 1, 2), ((9, 4), (2, 1), (4, 1), 2, True)])
def test_large_windows_are_pooled_one_axis_at_a_time(window):
    def model(x, real):
        return q(F.max_pool2d(dq(x), *window)), F.max_pool2d(real, *window, return_indices=True)

    def images(*shape):
        real = torch.randint(-9, 1, shape).float()
        real[(real == 0) & (torch.randn(shape) > 0)] = -0.0  # eager keeps the first zero's sign
        real[0, 0, 3, 4] = torch.nan
        return codes(*shape), real

    shapes = [{2: Dim.AUTO, 3: Dim.AUTO}] * 2
    compiled = matches_eager(model, *images(2, 9, 20, 13), dynamic_shapes=shapes)
    steps = (x.op for x in compiled.source.captured.graph.nodes if isinstance(x.op, ops.Reduce))
    assert [len(x.axes) for x in steps if x.function == "max"] == [1] * 4
    other = images(2, 9, 17, 30)
    assert_same(compiled(*other), model(*other))


def test_the_position_of_a_maximum_is_found_in_32_bits():
    x = torch.randint(-3, 4, (7, 100)).float()
    x[2, 50] = x[2, 70] = torch.nan
    graph = matches_eager(lambda x: (x.argmax(1), x.min(0)), x).source.captured.graph
    assert {x.dtype.name for x in graph.nodes if isinstance(x.op, ops.Reduce)} == {
        "float32",
        "int32",
    }


def test_a_negative_scale_turns_the_order_round():
    matches_eager(lambda x: F.max_pool2d(dq(x, -0.5, 3), 2), codes(1, 3, 4, 4))


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.1, 0.0123, 0.7])
@pytest.mark.parametrize(
    "average",
    [
        lambda x: F.avg_pool2d(x, 2),
        lambda x: F.avg_pool2d(x, (2, 3), padding=1),
        lambda x: F.adaptive_avg_pool2d(x, (4, 6)),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    ],
)
def test_an_average_that_is_a_tie_rounds_to_even(average, scale):
    x = codes(2, 9, 12, 12)
    exact = (average(x.double() - 100) * 2**20).round() / 2**20
    assert (exact % 1 == 0.5).sum() > 20
    compiled = qcompile.compile(lambda x: q(average(dq(x, scale, 100)), scale, 100), (x,))
    assert torch.equal(compiled(x).double(), exact.round() + 100)
