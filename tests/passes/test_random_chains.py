"""Random chains against eager, bit for bit."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from tests.support import chains, graphs
from tests.support.graphs import assert_one_folded_kernel, assert_same, dq, matches_eager, q

pytestmark = pytest.mark.slow

ALL_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32)
TARGETS = st.sampled_from(["cpu", "cpu", "generic"])


def per_tensor_chain(data, x, chain, dtypes):
    dtype = data.draw(st.sampled_from(dtypes))
    before = data.draw(chains.parameters(x.dtype))
    same = dtype == x.dtype and data.draw(st.booleans())
    after = before if same else data.draw(chains.parameters(dtype))
    if x.dtype == torch.int32:
        before = (before[0] / 2**22, before[1])
    bounds = data.draw(st.sampled_from([None, None, (3, 100)]))
    return lambda x, *rest: q(chain(dq(x, *before), *rest), *after, dtype, bounds)


@given(st.data(), chains.inputs(), TARGETS)
def test_eight_bit_chains_are_one_integer_kernel(data, x, target):
    chain = data.draw(chains.chains(x.shape))
    model = per_tensor_chain(data, x, chain, (torch.uint8, torch.int8))
    compiled = matches_eager(model, x, *chain.operands, target=target)
    assert_one_folded_kernel(compiled)
    assert compiled.report.arena_bytes == 0


@given(st.data(), chains.inputs(ALL_DTYPES), TARGETS)
def test_chains_between_any_dtypes(data, x, target):
    chain = data.draw(chains.chains(x.shape))
    model = per_tensor_chain(data, x, chain, ALL_DTYPES)
    assert_one_folded_kernel(matches_eager(model, x, *chain.operands, target=target))


@given(st.data(), chains.inputs())
def test_chains_that_write(data, x):
    chain = data.draw(chains.chains(x.shape, ("write", "read", "write", "unary")))
    model = per_tensor_chain(data, x, chain, (torch.uint8, torch.int8))
    assert_one_folded_kernel(matches_eager(model, x, *chain.operands))


@given(st.data(), chains.inputs(), st.sampled_from([torch.float32, torch.float64]))
def test_per_channel_chains(data, x, scale_dtype):
    chain = data.draw(chains.chains(x.shape, ("read", "read", "write", "unary")))
    axis, result_axis = (
        data.draw(st.integers(0, len(s) - 1)) for s in (x.shape, chain.result_shape)
    )
    before = graphs.channel_parameters(x.shape[axis], scale_dtype)
    after = graphs.channel_parameters(chain.result_shape[result_axis], scale_dtype)
    sides = data.draw(st.sampled_from(["in", "out", "both"]))

    def model(x, scales, zeros, *rest):
        real = chain(dq(x) if sides == "out" else graphs.dq_channels(x, scales, zeros, axis), *rest)
        return q(real) if sides == "in" else graphs.q_channels(real, *after, result_axis)

    assert_one_folded_kernel(matches_eager(model, x, *before, *chain.operands))


@given(st.data(), chains.inputs())
def test_a_second_tensor_in_the_chain_stops_the_fold_and_not_the_result(data, x):
    chain = data.draw(chains.chains(x.shape))
    assume(chain.steps)
    other = torch.randn(chain.result_shape)
    compiled = matches_eager(
        lambda x, y, *rest: q(chain(dq(x), *rest) + y), x, other, *chain.operands
    )
    assert all("add combines" in each.reason for each in compiled.report.unfolded)
    assert "lookup" not in compiled.report.kernels[-1].name
    assert "quantize" in compiled.report.kernels[-1].name


@given(st.data(), chains.inputs())
def test_symbolic_sizes_give_the_right_result_or_a_refusal(data, x):
    chain = data.draw(chains.chains(x.shape, ("read", "read", "write", "unary")))
    model = per_tensor_chain(data, x, chain, (torch.uint8, torch.int8))
    given = (x, *chain.operands)
    shapes = [dict.fromkeys(range(each.dim()), Dim.AUTO) for each in given]
    compiled = matches_eager(model, *given, dynamic_shapes=shapes)
    for _ in range(6):
        sizes = [
            data.draw(st.sampled_from([size, size, 0, 1, size + 1, 2 * size, 37]))
            for size in x.shape
        ]
        other = graphs.codes(*sizes, dtype=x.dtype)
        try:
            actual = compiled(other, *chain.operands)
        except (qcompile.InputError, IndexError):
            continue
        try:
            expected = model(other, *chain.operands)
        except (RuntimeError, IndexError):
            assert other.numel() == 0  # eager refuses some empty tensors for no need
            continue
        assert_same(actual, expected)


@given(st.data(), chains.inputs((torch.uint8, torch.int8, torch.int32)))
def test_native_chains_move_the_codes(data, x):
    chain = data.draw(chains.chains(x.shape, ("read",)))
    assume(not any("F.pad" in step.code or "interpolate" in step.code for step in chain.steps))
    tensor = torch._make_per_tensor_quantized_tensor(x, 0.1, 3)
    compiled = qcompile.compile(chain, (tensor, *chain.operands))
    expected = torch._make_per_tensor_quantized_tensor(chain(x, *chain.operands), 0.1, 3)
    assert_same(compiled(tensor, *chain.operands), expected)
    assert not any("quantize" in k.name or "rescale" in k.name for k in compiled.report.kernels)
