"""Gather, tile and rescale on a GPU: their values, their accesses and their instructions."""

import pytest
import torch
from torch.export import Dim

import qcompile
from qcompile.lowering.cuda.moves import runs, schedules
from tests.cuda.counts import counted
from tests.cuda.cubins import machine_code, needs_nvcc
from tests.cuda.devices import OnDevice, on_both
from tests.support.graphs import assert_same, codes, dq, q


def gather(x, i):
    return q(dq(x)[i])


@on_both
def test_rows_of_any_width_start_anywhere(target):
    def model(x, i):
        real = dq(x)[i]
        return x[i], q(real), real, real.bfloat16(), q(real.repeat(1, 2)), x[i] > x[:5]

    pool, index = codes(9 * 5000 + 16), torch.tensor([8, -9, 3, 4, 3])
    run = OnDevice(model, (pool[:900].view(9, 100), index), target, ({1: Dim.AUTO}, None))
    for start, width in enumerate([2, 15, 16, 17, 31, 32, 33, 47, 100, 129, 1001, 4999] + [64] * 4):
        x = pool[start : start + 9 * width].view(9, width)
        assert_same(run(x, index), model(x, index))


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_wider_elements_are_shifted_too(target, dtype):
    def model(x):
        return x[:, 1:] * x[:, :-1], x[:, 3:].clone(), x[:, 2:] > 0

    x = torch.randn(9, 77, dtype=dtype)
    assert_same(OnDevice(model, (x,), target)(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("width", [1024, 1001])
def test_a_gather_moves_whole_vectors(width):
    x, index = codes(50, width), torch.randint(50, (4400,))
    result, (*_, counts) = counted(qcompile.compile(gather, (x, index), "cuda-sim"), x, index)
    assert_same(result, gather(x, index))
    assert counts.blocks == -(-4400 * 8 // 256)  # eight threads to a row
    assert counts.stores.bytes == result.numel()
    # Bytes at the ends of a row take up to four requests beside the eight of its vectors.
    assert counts.stores.requests <= 4400 // 4 * (8 if width == 1024 else 12)
    assert counts.stores.efficiency >= (1 if width == 1024 else 0.75)
    # A warp also reads its indices and its share of the table. Shifted vectors take two reads.
    assert counts.loads.requests <= counts.blocks * 8 * (2 + (8 if width == 1024 else 16 + 4))


@pytest.mark.parametrize(("width", "team"), [(384, 8), (128, 2)])
def test_short_rows_of_whole_vectors_are_not_shifted(width, team, monkeypatch):
    monkeypatch.setattr(runs, "_BUSY_THREADS", 64)
    pool, index = codes(50 * width + 3), torch.randint(50, (256,))
    x = pool[: 50 * width].view(50, width)
    compiled = qcompile.compile(gather, (x, index), "cuda-sim")
    result, (*_, counts) = counted(compiled, x, index)
    assert_same(result, gather(x, index))
    assert (counts.blocks, counts.stores.width, counts.stores.efficiency) == (team, 16, 1)
    misaligned = pool[3:].view(50, width)
    assert_same(compiled(misaligned, index), gather(misaligned, index))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "threads"), [(384, 32), (1001, 64)])
def test_a_symbolic_move_takes_more_for_each_thread_as_it_grows(width, threads, monkeypatch):
    monkeypatch.setattr(runs, "_BUSY_THREADS", 64)
    monkeypatch.setattr(schedules, "LARGE_BYTES", 256 * width)

    def model(x, i):
        return q(dq(x)[i].repeat(2, 1))

    x, shapes = codes(50, width), (None, {0: Dim.AUTO})
    compiled = qcompile.compile(model, (x, torch.arange(4)), "cuda-sim", shapes)
    for rows, team in (2, threads), (127, threads), (128, 8), (300, 8):
        result, (*_, counts) = counted(compiled, x, index := torch.randint(50, (rows,)))
        assert_same(result, model(x, index))
        assert counts.blocks == -(-2 * rows * team // 256)


@pytest.mark.slow
@needs_nvcc
def test_16_bytes_take_under_80_instructions():
    def model(even, odd, wide, flat, short, i, batch, other, some):
        fixed = gather(odd, i), even[i], q(dq(wide).repeat(2, 2)), q(dq(flat))
        symbolic = gather(odd, some), gather(short, some), q(dq(batch).repeat(2, 2)), q(dq(other))
        return *fixed, gather(short, i), *symbolic

    tables = codes(9, 1024), codes(9, 1001), *codes(2, 600, 8191), codes(9, 384)
    inputs = *tables, torch.randint(9, (5000,)), codes(4, 384), codes(5, 384), torch.arange(3)
    compiled = qcompile.compile(model, inputs, "cuda", [None] * 6 + [{0: Dim.AUTO}] * 3)
    kernels = machine_code(compiled)
    # A symbolic move also has a kernel for small calls, with one vector for each thread.
    vectors = [8, 8, 8, 8, 3, 1, 8, 1, 3, 1, 3, 1, 8]
    assert [kernel.count("STG.E.128") for kernel in kernels] == vectors * 2
    for kernel, count in zip(kernels, vectors * 2, strict=True):
        # All of the kernel, with its set-up and the ends of its rows.
        instructions = kernel.text.count(";") - kernel.count("NOP")
        assert count == 1 or instructions / count < 80
        assert count == 1 or kernel.count("LDG.E.128") == (16 if count == 8 else count)
        assert kernel.registers <= 128 and not kernel.spilled_bytes
