"""Sorting, searching, counting and combining writes, against eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import qcompile
from tests.support.graphs import assert_same, codes, dq, matches_eager, native, q, schedule_of

TARGETS = pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
ANY_SIZES = {0: Dim.AUTO, 1: Dim.AUTO}


def tied(*shape, nan=0.0):
    x = torch.randint(-4, 5, shape).float() / 2
    return x.masked_fill(torch.rand(shape) < nan, torch.nan)


def agrees_at_any_size(model, target, shapes, first, *others):
    compiled = qcompile.compile(model, first, target, shapes)
    for inputs in (first, *others):
        assert_same(compiled(*inputs), model(*inputs))
    return compiled


@pytest.mark.slow
@TARGETS
def test_sorts_and_medians(target):
    def model(x):
        found = x.sort(dim=0, descending=True, stable=True), x.median(1), x[:, 1:].nanmedian()
        return [*found[0], *found[1], found[2], x.argsort(stable=True), *x.isnan().long().median(0)]

    cases = (tied(5, 8),), (tied(1, 3),), (tied(7, 41, nan=0.03),)
    agrees_at_any_size(model, target, (ANY_SIZES,), *cases)


def test_modes_and_kth_values_come_with_a_position_that_holds_them():
    def model(x):
        return [*x.mode(0, keepdim=True), *x.kthvalue(9, 0, keepdim=True)]

    x = tied(50, 6)
    found = qcompile.compile(model, (x,))(x)
    assert_same(found[::2], model(x)[::2])
    assert_same([x.gather(0, at) for at in found[1::2]], found[::2])


def test_codes_are_sorted_as_codes():
    def model(x):
        real = dq(x)
        return [q(real.sort(0).values), q(real.median(1).values), q(real.kthvalue(3).values)]

    compiled = matches_eager(model, codes(9, 40))
    assert "float" not in str([kernel.result for kernel in compiled.report.kernels])
    matches_eager(lambda x: x.sort().values, native(3, 20))


@TARGETS
def test_searches(target):
    def model(rows, values):
        edges = rows[0]
        return [
            torch.searchsorted(rows, values),
            torch.searchsorted(rows.flip(1), values, side="right", sorter=order(rows)),
            torch.bucketize(values.double(), edges, right=True, out_int32=True),
            torch.searchsorted(edges, 0.5),
        ]

    def order(rows):
        return torch.arange(rows.shape[1]).flip(0).expand_as(rows).contiguous()

    cases = [
        (tied(count, length, nan=nan).sort().values, tied(count, 7, nan=0.2))
        for count, length, nan in [(3, 9, 0), (1, 1, 0), (2, 0, 0), (4, 300, 0.3)]
    ]
    compiled = agrees_at_any_size(model, target, (ANY_SIZES, ANY_SIZES), *cases)
    assert "binary search" in schedule_of(compiled)


@pytest.mark.slow
@TARGETS
def test_distinct_elements(target):
    def model(x):
        extras = {"return_inverse": True, "return_counts": True}
        return [*x.unique(**extras), *x.unique_consecutive(**extras), *x.unique(dim=0, **extras)]

    cases = [(torch.randint(-1, 2, (count, 3)),) for count in (5, 1, 60)]
    agrees_at_any_size(model, target, ({0: Dim.AUTO},), *cases)


@pytest.mark.slow
@TARGETS
def test_counts(target):
    def model(x, experts):
        return [
            x.histc(7, -1, 1.5),
            x.histc(5),
            experts.bincount(minlength=3) * 2,
            F.one_hot(experts, 6),
            torch.isin(experts, experts[:2]),
            torch.isin(1 / x, (x / x)[:2] * 2),
        ]

    cases = [(tied(n), torch.randint(top, (n,))) for n, top in [(9, 6), (2, 1), (500, 6)]]
    compiled = agrees_at_any_size(model, target, ({0: Dim.AUTO},) * 2, *cases)
    for bad in (-1, 6):
        with pytest.raises(IndexError):
            compiled(tied(2), torch.tensor([0, bad]))


def test_histograms_with_elements_on_their_edges():
    def model(x):
        uneven = torch.histogram(x, torch.tensor([-1.0, 0, 0.5, 2]), weight=x)
        return [*uneven, *torch.histogram(x, 8), *torch.histogram(x, 4, range=(-1, 1))]

    matches_eager(model, tied(300))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype"), [("cpu", torch.float32), ("cpu", torch.int8), ("cuda-sim", torch.float32)]
)
@pytest.mark.filterwarnings("ignore:.*(beta|deprecated)")
def test_writes_that_combine(target, dtype):
    def model(x, at, values):
        rows = at[:, 0]
        return [
            *(x.scatter_reduce(0, at, values, how, include_self=False) for how in ("mean", "amin")),
            x.scatter(0, at, 2, reduce="multiply"),
            x.index_reduce(0, rows, values, "amax"),
            x.index_reduce(0, rows, values, "prod", include_self=False),
            x.index_add(0, rows, values, alpha=3),
            x.put(at, values, accumulate=True),
        ]

    def case(rows, count):
        x, values = ((2 * tied(n, 20, nan=0.02)).to(dtype) for n in (rows, count))
        return x, torch.randint(rows, (count, 20)), values

    compiled = qcompile.compile(model, case(5, 7), target, ({0: Dim.AUTO},) * 3)
    for inputs in (case(5, 7), case(2, 6), case(900, 1000)):
        torch.testing.assert_close(
            compiled(*inputs), model(*inputs), rtol=0, atol=0, equal_nan=True
        )


def test_a_buffer_keeps_its_greatest_values_and_codes_are_combined_as_values():
    def model(best, at, x):
        best.scatter_reduce_(0, at, dq(x), "amax")
        return q(dq(x).scatter_reduce(0, at, dq(x, 0.05), "prod"))

    best, at, x = torch.zeros(9), torch.randint(4, (9,)), codes(9)
    ours = best.clone()
    assert_same(qcompile.compile(model, (best, at, x))(ours, at, x), model(best, at, x))
    assert_same(ours, best)


def test_an_op_on_constants_needs_no_translator():
    square, weight = torch.randn(4, 4) + 4 * torch.eye(4), codes(64, 64)

    def model(x):
        rows, columns = torch.tril_indices(4, 4)
        return (x + torch.linalg.inv(square * 2))[rows, columns]

    matches_eager(model, torch.randn(4, 4))
    for refused in (
        lambda x: torch.linalg.inv(x),
        lambda x: x + torch.poisson(square.abs()),
        lambda x: x + torch.linalg.inv(dq(weight))[:4, :4],
        lambda x: x + torch.linalg.inv(weight.float() * 0.1)[:4, :4],
    ):
        with pytest.raises(qcompile.UnsupportedError, match=r"linalg_inv|poisson"):
            qcompile.compile(refused, (square.clone(),))


def test_runs_along_an_axis_that_pytorch_traces_wrongly_are_refused():
    with pytest.raises(qcompile.UnsupportedError, match="give dim=1"):
        qcompile.compile(lambda x: x.unique_consecutive(dim=-1), (tied(3, 4),))
