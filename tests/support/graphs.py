"""Short ways to write quantized graphs, and to check what became of them."""

import torch
import torch.ao.quantization.fx._decomposed
from torch.utils import _pytree as pytree

import qcompile
from qcompile import api
from qcompile.ir.types import is_float
from qcompile.passes.pipeline import optimize

decomposed = torch.ops.quantized_decomposed
IN, OUT = (0.01215, 112), (0.00785, 33)


def limits(dtype):
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def q(real, scale=OUT[0], zero=OUT[1], dtype=torch.uint8, bounds=None):
    return decomposed.quantize_per_tensor(real, scale, zero, *(bounds or limits(dtype)), dtype)


def dq(codes, scale=IN[0], zero=IN[1], **options):
    return decomposed.dequantize_per_tensor(
        codes, scale, zero, *limits(codes.dtype), codes.dtype, **options
    )


def q_channels(real, scales, zeros, axis, dtype=torch.uint8):
    return decomposed.quantize_per_channel(real, scales, zeros, axis, *limits(dtype), dtype)


def dq_channels(codes, scales, zeros, axis):
    return decomposed.dequantize_per_channel(
        codes, scales, zeros, axis, *limits(codes.dtype), codes.dtype
    )


def codes(*shape, dtype=torch.uint8):
    low, high = limits(dtype)
    return torch.randint(low, high + 1, shape).to(dtype)


def whole_numbers(*shape):
    """Small enough that float sums of them are exact."""
    return torch.randint(-3, 4, shape).float()


def channel_parameters(count, dtype=torch.float32):
    return (torch.rand(count) * 0.03 + 0.002).to(dtype), torch.randint(0, 100, (count,))


def native(*shape, scale=0.1, zero=3, dtype=torch.uint8):
    return torch._make_per_tensor_quantized_tensor(codes(*shape, dtype=dtype), scale, zero)


def assert_same(actual, expected):
    """Bit for bit. Written apart from the package's own comparison, which is under test too."""
    (ours, our_structure), (theirs, their_structure) = map(pytree.tree_flatten, (actual, expected))
    assert our_structure == their_structure
    for a, b in zip(ours, theirs, strict=True):
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.is_quantized:
            assert a.qscheme() == b.qscheme()
            assert_same(parts(a), parts(b))
        elif b.is_floating_point():
            assert torch.equal(a.isnan(), b.isnan())
            assert torch.equal(a[~a.isnan()], b[~b.isnan()])
            assert torch.equal(a[~a.isnan()].signbit(), b[~b.isnan()].signbit())
        else:
            assert torch.equal(a, b)


def parts(x):
    if x.qscheme() == torch.per_tensor_affine:
        return x.int_repr(), x.q_scale(), x.q_zero_point()
    return (
        x.int_repr(),
        x.q_per_channel_scales(),
        x.q_per_channel_zero_points(),
        x.q_per_channel_axis(),
    )


def matches_eager(source, *inputs, **options):
    compiled = qcompile.compile(source, inputs, **options)
    with torch.no_grad():
        assert_same(compiled(*inputs), source(*inputs))
    return compiled


def assert_one_folded_kernel(compiled):
    report = compiled.report
    qcompile.testing.assert_fully_folded(compiled)
    assert report.folded, report
    assert len(report.kernels) == 1, report
    assert "dequantize" not in report.kernels[0].name, report


def optimized(source, *inputs):
    captured = api.capture(source, inputs)
    return optimize(captured.graph, captured.functions)[0]


def op_names(source, *inputs):
    names = (node.op.name for node in optimized(source, *inputs).nodes)
    return [name for name in names if name not in ("input", "constant", "check_index", "reshape")]


def computed_floats(source, *inputs):
    """The float tensors that the optimised graph computes."""
    nodes = optimized(source, *inputs).nodes
    return [node for node in nodes if node.inputs and node.rank and is_float(node.dtype)]


def schedule_of(compiled):
    return "; ".join(kernel.schedule for kernel in compiled.report.kernels)
