import ctypes
import mmap
import multiprocessing
import os
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import qcompile
from tests.support.graphs import assert_same, codes, dq, matches_eager, q

INDEX = torch.randint(0, 64, (512,), generator=torch.Generator().manual_seed(0))


def rows(table, index):
    return q(dq(table)[index])


@pytest.fixture(scope="module")
def compiled():
    return matches_eager(rows, codes(64, 1000), INDEX)


def test_any_layout_in_any_order_of_calls(compiled):
    pool = codes(200_000)
    unaligned_index = torch.from_numpy(
        np.frombuffer(bytearray(b"\0" + INDEX.numpy().tobytes()), np.int64, offset=1)
    )
    for table in 2 * [
        pool[1:64001].view(64, 1000),
        pool[:64000].view(1000, 64).T,
        pool[:128000].view(64, 2000)[:, ::2],
        pool[:1000].expand(64, 1000),
    ]:
        for index in (INDEX, unaligned_index, INDEX.repeat_interleave(2)[::2]):
            assert_same(compiled(table, index), rows(table, INDEX))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,)])
def test_scalars_and_empty_tensors(shape):
    matches_eager(
        lambda x: (q(dq(x).unsqueeze(0).repeat_interleave(2, 0)), q(dq(x)), x), codes(*shape)
    )


def test_results_are_fresh_memory():
    x = codes(4)
    compiled = qcompile.compile(lambda x: (x, x.view(2, 2), y := x.flip(0), y), (x,))
    results = [*compiled(x), *compiled(x), *compiled(x)]
    assert len({each.data_ptr() for each in (x, *results)}) == 13


def test_numpy_in_gives_numpy_out(compiled):
    table = codes(64, 1000)
    result = compiled(np.asfortranarray(table.numpy()), INDEX.numpy())
    assert isinstance(result, np.ndarray)
    assert np.array_equal(result, rows(table, INDEX).numpy())


def test_repeated_calls_on_arrays_give_fresh_aligned_results_in_the_examples_order():
    def model(x):
        return x.flip(1), x[:0], x[0, 0, 0, 0], x.to(torch.bfloat16)

    example = codes(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    compiled, results = qcompile.compile(model, (example,)), []
    for start in range(1, 4):
        memory = np.frombuffer(codes(124).numpy().tobytes(), np.uint8, 120, start)  # read-only
        x = memory.reshape(2, 4, 5, 3).transpose(0, 3, 1, 2)
        results.append(compiled(x))
        for ours, theirs in zip(results[-1], model(torch.tensor(x)), strict=True):
            np.testing.assert_array_equal(ours.astype(np.float32), theirs.float(), strict=True)
    assert compiled.shortcut_for((x,))
    assert {x.strides for x, *_ in results} == {example.stride()}
    addresses = {x.ctypes.data for each in results for x in each if x.size}
    assert len(addresses) == 9
    assert {x % 64 for x in addresses} == {0}


def test_the_report_of_bad_indices_tells_of_one_of_them():
    count, tables = 1 << 16, (codes(5), codes(1000))
    good = torch.zeros(count, dtype=torch.int64)
    compiled = qcompile.compile(lambda x, y, i, j: x[i] ^ y[j], (*tables, good, good.clone()))
    assert len(compiled.report.kernels) == 1
    with pytest.raises(IndexError, match="index 5 is out of range"):  # the first, as in eager
        compiled(*tables, torch.cat([torch.tensor([5, 6]), good[2:]]), good)
    early = torch.arange(count) < count // 2  # so that two threads meet different ones
    for _ in range(200):
        with pytest.raises(IndexError, match=r"index (7 .* size 5|-2000 .* size 1000)$"):
            compiled(*tables, early * 7, ~early * -2000)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (torch.zeros(64, 1000, dtype=torch.int8), "dtype uint8, not int8"),
        (torch.zeros(64, 999, dtype=torch.uint8), r"shape \(64, 1000\), not \(64, 999\)"),
        (torch.zeros(64000, dtype=torch.uint8), "shape"),
        (torch.zeros(64, 1000, dtype=torch.uint8, device="meta"), "on meta"),
        (torch.zeros(64, 1000, dtype=torch.uint8).to_sparse(), "dense"),
        ([1, 2], "must be a tensor, not list"),
        (None, "must be a tensor"),
    ],
)
def test_a_wrong_input_is_named(compiled, table, message):
    for _ in range(3):  # so that the shortcut for repeated calls is in place
        compiled(codes(64, 1000), INDEX)
    with pytest.raises(qcompile.InputError, match=f"input 'table' .*{message}"):
        compiled(table, INDEX)


def test_gradients_are_not_silently_dropped():
    x = torch.rand(3)
    compiled = qcompile.compile(torch.neg, (x,))
    compiled(x), compiled(x)
    with torch.no_grad():
        assert_same(compiled(x.requires_grad_()), -x)
    with pytest.raises(qcompile.InputError, match="requires gradients"):
        compiled(x)


def test_no_kernel_reads_outside_its_input():
    """The input fills a page whose neighbours fault."""
    page, libc = mmap.PAGESIZE, ctypes.CDLL(None)
    region = mmap.mmap(-1, 3 * page)
    x = torch.frombuffer(region, dtype=torch.uint8, count=page, offset=page).view(64, -1)
    x.copy_(codes(*x.shape))
    for start in (x.data_ptr() - page, x.data_ptr() + page):
        assert libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(page), 0) == 0

    def model(x, i):
        views = x.flip(0, 1), x[:, 1::2], x.flatten()[3::4], x.t().contiguous(), x[:, i], x[i, -37:]
        return [q(dq(view)) for view in (*views, F.pad(x, (3, 3, 1, 1)), x.roll(5))]

    matches_eager(model, x, INDEX[:70] - 64)


def test_threads_follow_torch_and_add_none(compiled):
    table = codes(64, 1000)
    expected = rows(table, INDEX)
    threads = len(os.listdir("/proc/self/task"))
    assert_same(compiled(table, INDEX), expected)
    assert len(os.listdir("/proc/self/task")) <= threads

    def threads_started(count):  # each calling thread has an OpenMP team of its own
        torch.set_num_threads(count)
        before = set(os.listdir("/proc/self/task"))
        result = compiled(table, INDEX)
        return len(set(os.listdir("/proc/self/task")) - before), result

    for count in (1, 3, 5):
        with ThreadPoolExecutor(1) as pool:
            started, result = pool.submit(threads_started, count).result()
        assert started == count - 1
        assert_same(result, expected)


def test_concurrent_calls_share_no_state():
    def model(table, mask, index):
        return q(dq(table)[index][mask])

    compiled = qcompile.compile(model, (codes(64, 1000), INDEX > 9, INDEX))

    def call(number):
        inputs = codes(64, 1000), number < INDEX, INDEX
        if number % 5 == 0:
            with pytest.raises(IndexError):
                compiled(*inputs[:2], INDEX + 64)
        return torch.equal(compiled(*inputs), model(*inputs))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(60)))


@pytest.fixture
def many_launches():
    def model(table, index):
        for _ in range(6):
            table = table[index].T.contiguous().cumsum(0).to(torch.uint8)
        return table

    table, index = codes(256, 256), torch.randperm(256)
    compiled, expected = qcompile.compile(model, (table, index)), model(table, index)
    assert len(compiled.report.kernels) >= 6
    return compiled, table, index, expected


def test_calls_do_without_a_pool_that_keeps_them_waiting(many_launches, monkeypatch):
    (compiled, table, index, expected), uses = many_launches, []
    body_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

    @ctypes.CFUNCTYPE(None, body_type, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    def parallel(body, data, *_):
        start = time.perf_counter()
        uses[-1] += 1
        body(data)
        time.sleep(0.003 + 2 * (time.perf_counter() - start))

    entries = parallel, ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    words = array("q", [*(ctypes.cast(x, ctypes.c_void_p).value for x in entries), 2])
    monkeypatch.setattr("qcompile.runtime.calls.threads.pool", lambda _=0: words)
    while len(uses) < 100 and 0 not in uses:
        uses.append(0)
        assert torch.equal(compiled(table, index), expected)
    assert uses[0] > 1 and uses[1:9] == [1] * 8 and uses[-1] == 0
    time.sleep(1.1)
    assert torch.equal(compiled(table, index), expected) and uses[-1] == 1


def test_a_call_of_many_launches_keeps_its_threads_in_step(many_launches):
    compiled, table, index, expected = many_launches

    def calls(threads):  # far more threads than cores, so that helpers arrive late
        torch.set_num_threads(threads)
        with pytest.raises(IndexError):
            compiled(table, index + 1)
        return all(torch.equal(compiled(table, index), expected) for _ in range(30))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(calls, (2, 7, 12)))


def test_a_forked_child_does_not_wait_for_its_parents_threads(compiled):
    table = codes(64, 1000)
    expected = compiled(table, INDEX).numpy()

    def child():
        os._exit(0 if np.array_equal(compiled(table, INDEX).numpy(), expected) else 1)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_dataloader_workers(compiled):
    tables = [codes(64, 1000) for _ in range(4)]
    loader = torch.utils.data.DataLoader(
        tables,
        batch_size=None,
        collate_fn=lambda x: compiled(x, INDEX),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert_same(list(loader), [rows(table, INDEX) for table in tables])


def test_repeated_calls_with_sizes_and_tensors_that_are_replaced_whole():
    def model(count, x, total, rows):
        total.add_(x.sum())
        rows[1:2] = x
        return x * count + total

    ours, theirs = ([torch.zeros(()), torch.zeros(3, 4)] for _ in range(2))
    x, shapes = torch.randn(4).round(), (torch.export.Dim.DYNAMIC, None, None, None)
    compiled = qcompile.compile(model, (3, x, *ours), dynamic_shapes=shapes)
    for count in 3, 3, 3, 5, 5, 3:
        assert torch.equal(compiled(count, x + count, *ours), model(count, x + count, *theirs))
        assert all(map(torch.equal, ours, theirs))
    assert len(compiled._shortcuts) == 2
    with pytest.raises(qcompile.InputError, match="64-bit int"):
        compiled(3.0, x, *ours)
