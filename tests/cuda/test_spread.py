"""Ops that a CPU runs in order get grids that grow with their work, and the same results."""

import pytest
import torch
from torch.export import Dim

import qcompile
from tests.cuda.counts import counted
from tests.cuda.cubins import machine_code, needs_nvcc
from tests.cuda.devices import OnDevice, on_both
from tests.support.graphs import assert_same, codes, schedule_of


@pytest.fixture(autouse=True)
def _eager_writes_in_order():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def blocks_of(compiled, *inputs):
    result, launches = counted(compiled, *inputs)
    return result, [x.blocks for x in launches]


def test_a_whole_sum_takes_more_blocks_as_it_grows():
    def model(x):
        return x.sum(), x.argmax()

    compiled = qcompile.compile(model, (torch.randn(50),), "cuda-sim", ({0: Dim.AUTO},))
    for size in (2, 4096, 4097, 100_000):
        x = torch.rand(size).round(decimals=2)  # with many ties
        (total, best), blocks = blocks_of(compiled, x)
        torch.testing.assert_close(total, x.double().sum().float(), rtol=1e-6, atol=0)
        assert best == x.argmax() and blocks.count(-(-size // 4096)) >= 3


def test_a_softmax_over_a_vocabulary_is_cut_into_parts():
    x = torch.randn(2, 20_001) * 4
    x[1, :9000] = -torch.inf
    result, blocks = blocks_of(qcompile.compile(lambda x: x.softmax(-1), (x,), "cuda-sim"), x)
    torch.testing.assert_close(result, x.softmax(-1), rtol=1e-5, atol=1e-9)
    assert blocks.count(2 * 5) == 2 and max(blocks) >= 2 * 20_001 // 4 // 256


@on_both
def test_long_rows_and_columns(target):
    def model(x, y):
        normed = torch.nn.functional.layer_norm(x, x.shape[-1:])
        return normed, x.amax(1), y.sum(0), y.amin((0, 2)), (y > 0).sum((0, 1))

    inputs = torch.randn(3, 3000), torch.randn(6000, 2, 3)
    inputs[0][1, 2999] = torch.nan
    run = OnDevice(model, inputs, target)
    assert "a block for each row" in schedule_of(run)
    torch.testing.assert_close(run(*inputs), model(*inputs), equal_nan=True, rtol=1e-5, atol=1e-4)


@on_both
def test_scans(target):
    def model(x, rows, columns):
        return x.cumsum(0), x.cummax(0).values, rows.cumsum(1), columns.cumsum(0)

    others = codes(5, 70).long(), codes(300, 3).float()
    run = OnDevice(model, (torch.randn(99), *others), target, ({0: Dim.AUTO}, None, None))
    assert "a warp for each row" in schedule_of(run)
    for x in (codes(2).float(), codes(9000).float() - 100):
        assert_same(run(x, *others), model(x, *others))


def test_a_mask_takes_a_block_for_each_part():
    def model(x):
        return x[x > 99], (x > 250).nonzero(), torch.repeat_interleave(x.long() % 3)

    compiled = qcompile.compile(model, (codes(50),), "cuda-sim", ({0: Dim.AUTO},))
    for x in (codes(2), codes(2048), codes(20_000), codes(5000) // 4, codes(4097) | 128):
        result, blocks = blocks_of(compiled, x)
        assert_same(result, model(x))
        assert blocks.count(-(-len(x) // 2048)) >= 2


def test_writes_by_index_take_more_blocks_as_they_grow():
    def model(x, i, y):
        return x.index_add(0, i, y), x.index_copy(0, i, y)

    def inputs(count):
        return torch.randn(40, 33), torch.randint(40, (count,)), torch.randn(count, 33)

    count = Dim("count")
    compiled = qcompile.compile(model, inputs(9), "cuda-sim", (None, {0: count}, {0: count}))
    for given in map(inputs, (2, 9, 64, 65, 513, 4100)):
        result, blocks = blocks_of(compiled, *given)
        assert_same(result, model(*given))  # eager's order of additions, and so its bits
        assert -(-given[2].numel() // 256) in blocks
    assert blocks[-1] >= 4100 * 8 // 256 and "integer atomics" in schedule_of(compiled)


@on_both
def test_scatters_along_any_axis(target):
    def model(x, i, y, rows):
        return (
            x.scatter(1, i, y),
            x.scatter_add(1, i, y),
            x.scatter_reduce(1, i, y, "prod"),
            x.int().scatter_add(1, i, y.int()),
            x.long().scatter_reduce(1, i, y.long(), "amax"),
            x.index_put((rows, i), y),
            x.index_put((rows, i), y, accumulate=True),
            x.index_add(1, i[0], y),
            x.bfloat16().index_copy(1, i[0], y.bfloat16()),
        )

    x, y = torch.randn(3, 20) * 3, torch.randn(3, 70) * 3
    inputs = x, torch.randint(20, (3, 70)), y, torch.randint(3, (3, 1))
    run = OnDevice(model, inputs, target)
    assert schedule_of(run).count("writes in sorted order") == 4
    assert_same(run(*inputs), model(*inputs))


@on_both
@pytest.mark.parametrize("places", [30, 1 << 21])
def test_writes_in_place_wait_for_their_checks(target, places):
    def model(x, counts, i, y):
        x.index_copy_(1, i, y)
        counts.index_add_(0, i % 7, y[0].float())
        return y + 1

    x, counts, y = codes(2, places), torch.randn(7), codes(2, 100)
    i, device = torch.randint(30, (100,)) * (places // 30), "cuda" if target == "cuda" else "cpu"
    run = OnDevice(model, (x, counts, i, y), target)
    assert ("integer atomics" in schedule_of(run)) == (places == 30)
    assert run.report.arena_bytes < 1 << 16
    own = [each.to(device, copy=True) for each in (x, counts)]
    run(*own, i, y), model(x, counts, i, y)
    i[50] = places
    with pytest.raises(IndexError):
        run(*own, i, y + 1)
    assert_same([each.cpu() for each in own], [x, counts])


def test_a_long_row_is_sorted_by_many_blocks():
    def model(x):
        whole = x.nan_to_num(0, 9, -9).to(torch.int8)
        return *x.topk(40), *x.sort(stable=True), *whole.topk(30, largest=False)

    x = torch.randn(2, 3001).round(decimals=1)
    x[0, :6] = torch.tensor([torch.nan, -torch.inf, -0.0, 0.0, torch.inf, torch.nan])
    result, blocks = blocks_of(qcompile.compile(model, (x,), "cuda-sim"), x)
    assert_same(result, qcompile.compile(model, (x,))(x))  # eager breaks ties in any order
    assert_same(result[2:4], model(x)[2:4])
    assert blocks.count(-(-x.numel() // 256)) >= 3 * 5


@pytest.mark.parametrize(("shape", "count"), [((2048, 64), 8), ((3, 5, 1001), 16), ((70,), 1)])
def test_a_warp_picks_the_best_of_a_row(shape, count):
    def model(x):
        return *x.topk(count), *x.nan_to_num(0, 9, -9).to(torch.int8).topk(count, largest=False)

    x = torch.randn(shape).round(decimals=1)
    x.view(-1)[:6] = torch.tensor([torch.nan, -torch.inf, -0.0, 0.0, torch.inf, torch.nan])
    compiled = qcompile.compile(model, (x,), "cuda-sim")
    result, launches = counted(compiled, x)
    assert_same(result, qcompile.compile(model, (x,))(x))
    assert schedule_of(compiled).count("by a warp") == 2
    assert launches[0].blocks == -(-x[..., 0].numel() // 8) and launches[0].loads.efficiency > 0.75


@pytest.mark.slow
@needs_nvcc
def test_no_float_is_added_atomically():
    def model(x, i, long):
        writes = x.index_add(0, i, x), x.index_copy(0, i, x), i.index_add(0, i, i)
        return *writes, long[long > 0], long.sum()

    inputs = torch.randn(500, 64), torch.randint(500, (500,)), torch.randn(30_000)
    kernels = machine_code(qcompile.compile(model, inputs, "cuda"))
    assert sum(x.count(r"(RED|ATOM)G?\.") for x in kernels) >= 4
    assert not any(x.count(r"(RED|ATOM)\S*\.F\d") or x.spilled_bytes for x in kernels)
