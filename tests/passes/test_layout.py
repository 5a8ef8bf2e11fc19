"""Channels stay last where an image becomes tokens, and reductions read whole vectors."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from tests.support.graphs import matches_eager, op_names, schedule_of, whole_numbers


@pytest.mark.parametrize("shapes", [None, (dict.fromkeys([0, 2, 3], Dim.AUTO),)])
def test_an_image_becomes_tokens_and_an_image_again_without_a_transpose(shapes):
    first, dense, last = (
        whole_numbers(32, 8, 1, 1),
        whole_numbers(48, 32),
        whole_numbers(8, 48, 3, 3),
    )

    def model(x):
        tokens = F.conv2d(x, first).flatten(2).transpose(1, 2)
        tokens = F.linear(tokens - tokens.amax(-1, keepdim=True), dense)
        return F.conv2d(tokens.transpose(1, 2).reshape(x.shape[0], 48, *x.shape[2:]), last)

    x = whole_numbers(2, 8, 10, 12).contiguous(memory_format=torch.channels_last)
    compiled = matches_eager(model, x, dynamic_shapes=shapes)
    products = [at for at, k in enumerate(compiled.report.kernels) if k.multiplies]
    between = compiled.report.kernels[products[0] : products[-1] + 1]
    assert len(products) == 3 and not any("permute" in k.name for k in between[:-1])


@given(st.data())
def test_any_reshape_of_permuted_sums_keeps_its_values(data):
    shape = data.draw(st.lists(st.sampled_from([2, 1, 3, 4, 6]), min_size=2, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    factors = [f for at in order for f in {4: [2, 2], 6: [3, 2]}.get(shape[at], [shape[at]])]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(factors)), max_size=4)))
    sizes = [math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    def model(x):
        y = x.sum(-1).permute(order).reshape(sizes)
        return y - y.amax(-1, keepdim=True)

    matches_eager(model, whole_numbers(*shape, 5))


def test_a_reshape_that_joins_distant_axes_stays_after_the_permute():
    def model(x):
        return x.sum(-1).permute(2, 0, 1).reshape(12, 5).amax(-1)

    x = whole_numbers(4, 5, 3, 7)
    matches_eager(model, x)
    assert op_names(model, x) == ["reduce", "permute", "reduce"]


def merged_patches(x):
    return F.layer_norm(torch.cat([x[:, ::2], x[:, 1::2]], -1), (96,))


def grouped(x):
    return F.group_norm(x.permute(0, 3, 1, 2), 4)


def pooled(x):
    return F.avg_pool2d(x, 3, 1, 1)


@pytest.mark.parametrize(
    ("model", "move"), [(merged_patches, "concat"), (grouped, "permute"), (pooled, "permute")]
)
def test_a_move_that_would_break_a_reductions_vectors_is_copied_first(model, move):
    x = torch.randn(2, 32, 10, 48)
    compiled = qcompile.compile(model, (x,))
    torch.testing.assert_close(compiled(x), model(x))
    (reduction,) = (k for k in compiled.report.kernels if "reduce" in k.name)
    assert move not in reduction.name and "vector runs" in reduction.schedule


def test_a_few_rows_of_a_transposed_table_are_summed_without_copying_it():
    compiled = matches_eager(
        lambda table, rows: table.t()[rows].sum(0), whole_numbers(40, 500), torch.tensor([7, 0, 7])
    )
    assert len(compiled.report.kernels) == 1 and "transpose" not in schedule_of(compiled)
