"""Each fold, beside a neighbour that must not fold."""

import pytest
import torch
import torch.nn.functional as F

from qcompile import testing
from tests.support import graphs
from tests.support.graphs import (
    IN,
    codes,
    computed_floats,
    dq,
    dq_channels,
    matches_eager,
    op_names,
    q,
    q_channels,
)

INDEX = torch.tensor([2, 0, 2, -1])
ALL = torch.arange(256).to(torch.uint8)


def folds_to(expected, model, *inputs):
    compiled = matches_eager(model, *inputs)
    testing.assert_ops(compiled, expected)
    assert not computed_floats(model, *inputs)
    graphs.assert_one_folded_kernel(compiled)


def stays(reason, model, *inputs):
    (chain,) = matches_eager(model, *inputs).report.unfolded
    assert reason in chain.reason


def test_equal_parameters_leave_only_the_moves():
    folds_to(["gather", "tile"], lambda x, i: q(dq(x)[i].repeat(1, 2), *IN), codes(3, 40), INDEX)


@pytest.mark.parametrize(
    "result",
    [
        {"scale": IN[0] * 1.01, "zero": IN[1]},
        {"scale": IN[0], "zero": 111},
        {"scale": IN[0], "zero": IN[1], "bounds": (0, 254)},
        {"scale": IN[0], "zero": -16, "dtype": torch.int8},
    ],
)
def test_any_other_parameters_need_a_table(result):
    folds_to(["lookup", "slice"], lambda x: q(dq(x).flip(0), **result), ALL)


def test_equal_parameters_are_not_trusted_without_proof():
    folds_to(["lookup", "slice"], lambda x: q(dq(x, 1e38, 0).flip(0), 1e38, 0), ALL)
    folds_to(
        ["lookup", "slice"], lambda x: q(dq(x, out_dtype=torch.bfloat16).flip(0) * 1, 0.001, 0), ALL
    )
    big = torch.tensor([5243409, 7], dtype=torch.int32)
    folds_to(["rescale", "slice"], lambda x: q(dq(x, 0.1, 0).flip(0), 0.1, 0, torch.int32), big)


def test_sixteen_bit_identity_is_proved_on_every_code():
    folds_to(
        ["slice"],
        lambda x: q(dq(x, 0.1, 5).flip(0), 0.1, 5, torch.int16),
        codes(70, dtype=torch.int16),
    )


def test_dequantize_of_quantize_never_cancels():
    def model(x):
        return dq(q(x, 0.5, 0), 0.5, 0).flip(0)

    assert op_names(model, torch.rand(9)) == ["quantize", "slice", "dequantize"]
    matches_eager(model, torch.rand(9) * 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        F.relu,
        torch.sigmoid,
        torch.tanh,
        F.gelu,
        F.silu,
        F.hardswish,
        F.elu,
        lambda x: x * torch.sigmoid(1.7 * x),
    ],
)
def test_a_unary_chain_is_one_table(function):
    folds_to(["lookup", "tile"], lambda x: q(function(dq(x).repeat(2))), ALL)


def test_two_tables_around_a_move_become_one():
    folds_to(["lookup", "slice"], lambda x: q(dq(q(dq(x), 0.02, 7).flip(0), 0.02, 7).relu()), ALL)


def test_a_second_tensor_stays_in_float():
    stays("add combines several tensors", lambda x, y: q(dq(x).flip(0) + dq(y)), ALL, codes(256))


def test_overwriting_folds_and_accumulating_does_not():
    def model(accumulate):
        return lambda x, i, v: q(dq(x).index_put((i,), v, accumulate))

    inputs = codes(5, 9), torch.tensor([4, 1]), torch.randn(2, 9)
    assert op_names(model(False), *inputs) == ["lookup", "quantize", "scatter"]
    stays("accumulates", model(True), *inputs)


def test_each_part_of_a_concat_is_rounded_once():
    def model(a, b):
        return q(torch.cat([dq(a, 0.1, 0), dq(b, *graphs.OUT)]))

    folds_to(["lookup", "concat"], model, ALL, ALL.clone())


def test_a_concat_with_floats_and_no_quantize_stays():
    stays("no quantize follows", lambda x, y: torch.cat([dq(x), y]), ALL, torch.rand(3))


def test_zero_padding_is_the_zero_point_and_other_padding_is_not_a_code():
    assert op_names(lambda x: F.pad(dq(x), (1, 0)), ALL) == ["broadcast", "concat", "dequantize"]
    stays("no quantize follows", lambda x: F.pad(dq(x), (1, 0), value=0.001), ALL)


def test_a_chain_that_ends_in_float_dequantizes_only_what_it_picked():
    table = codes(1000, 16)
    assert op_names(lambda i: dq(table)[i], INDEX) == ["gather", "dequantize"]
    assert matches_eager(lambda i: dq(table)[i], INDEX).report.arena_bytes == 0


def test_a_constant_table_is_rescaled_once_at_compile_time():
    table = codes(1000, 16)
    folds_to(["gather"], lambda i: q(dq(table)[i]), INDEX)


def test_a_value_with_several_users_folds_for_each():
    def model(x, i):
        picked = dq(x)[i]
        return q(picked), q(picked.repeat(2, 1), *IN), picked

    report = matches_eager(model, codes(3, 40), INDEX).report
    assert (len(report.folded), report.unfolded, report.arena_bytes) == (2, [], 0)


def test_per_channel_parameters_follow_a_run_time_index():
    before, after = graphs.channel_parameters(3), graphs.channel_parameters(4)

    def model(x, i):
        return q_channels(dq_channels(x, *before, 0)[i], *after, 0)

    compiled = matches_eager(model, codes(3, 40), INDEX)
    graphs.assert_one_folded_kernel(compiled)
    assert "rescale" in compiled.report.kernels[0].name


def test_equal_per_channel_parameters_vanish_only_if_the_channels_stay():
    both = graphs.channel_parameters(3)

    def model(axis):
        return lambda x: q_channels(dq_channels(x, *both, 0).flip(axis), *both, 0)

    folds_to(["slice"], model(1), codes(3, 40))
    folds_to(["slice", "rescale"], model(0), codes(3, 40))


def test_tensor_parameters_may_change_between_calls():
    def model(x, s, z, t, w):
        real = graphs.decomposed.dequantize_per_tensor.tensor(x, s, z, 0, 255, torch.uint8)
        return graphs.decomposed.quantize_per_tensor.tensor(
            real.flip(0), t, w, -128, 127, torch.int8
        )

    def inputs(*values):
        return ALL, *map(torch.tensor, values)

    compiled = matches_eager(model, *inputs(0.1, 3, 0.07, -5))
    graphs.assert_one_folded_kernel(compiled)
    for values in [(0.5, 200, 1.0, 0), (torch.inf, 7, 0.3, 9), (0.1, 3, 0.07, 40000)]:
        graphs.assert_same(compiled(*inputs(*values)), model(*inputs(*values)))


def test_a_run_time_mask_folds():
    def model(x, mask):
        return q(dq(x)[mask].repeat(1, 2))

    x = codes(9, 40)
    compiled = matches_eager(model, x, torch.rand(9) < 0.5)
    graphs.assert_one_folded_kernel(compiled)
    for mask in (torch.zeros(9, dtype=torch.bool), torch.ones(9, dtype=torch.bool)):
        graphs.assert_same(compiled(x, mask), model(x, mask))


@pytest.mark.slow
def test_a_very_long_chain_is_cut_into_integer_kernels():
    def model(x):
        x = dq(x)
        for step in range(150):
            x = torch.cat([x[3:], x[:3]]) if step % 10 == 0 else x.t().reshape(6, 10).roll(1, 0)
        return q(x)

    report = matches_eager(model, codes(6, 10)).report
    assert report.folded and not report.unfolded
    assert all(kernel.result.startswith("uint8") for kernel in report.kernels)


def test_sums_in_different_layouts_may_meet():
    def model(x):
        sums = x.amax(0)
        return sums.permute(1, 2, 0) + sums.permute(2, 0, 1) + sums

    matches_eager(model, torch.rand(2, 5, 5, 5))


def test_the_whole_graph_of_a_folded_chain(graph_snapshot):
    def model(x, i):
        return q(F.pad(dq(x)[:, i], (1, 2), value=0.5).repeat(2, 1).relu())

    graph_snapshot(matches_eager(model, ALL.view(4, 64), INDEX))


def rounded(real, scale, zero=0):
    return dq(q(real, scale, zero), scale, zero)


def rounded_silu(x):
    return q(dq(x) * rounded(dq(x).sigmoid(), 1 / 256))


def rounded_gelu(x):
    root, one = (dq(torch.tensor(255, dtype=torch.uint8), top / 255, 0) for top in (2**0.5, 1))
    gate = rounded(rounded(dq(x) / root, 0.011, 100).erf() + one, 2 / 255)
    return q(rounded(dq(x) * gate, 0.02, 30) * 0.5)


@pytest.mark.parametrize("model", [rounded_silu, rounded_gelu])
def test_an_activation_whose_steps_are_rounded_is_one_table(model):
    folds_to(["lookup"], model, ALL)


@pytest.mark.parametrize(
    "gate", [lambda x, y: dq(y), lambda x, y: dq(x).flip(0), lambda x, y: dq(x) * ALL.float()]
)
def test_a_gate_from_other_values_is_no_table(gate):
    def model(x, y):
        return q(dq(x) * rounded(gate(x, y).abs(), 1 / 64))

    matches_eager(model, ALL, codes(256))
    assert "mul" in op_names(model, ALL, codes(256))
