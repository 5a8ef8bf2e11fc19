"""Each schedule is chosen for its kind of shape, and is right below, at and above its tile."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import qcompile
from qcompile.lowering.cpu.schedules import runs
from tests.lowering.cpu.machine_code import assembly
from tests.support.graphs import (
    assert_same,
    codes,
    dq,
    matches_eager,
    q,
    schedule_of,
    whole_numbers,
)

SIZES = [1, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130]


def picks(x, axis, *shape):
    return torch.randint(-x.shape[axis], x.shape[axis], shape)


KINDS = {
    "rows": ("vector runs", lambda x, i: x[i], lambda x: [picks(x, 0, 9)]),
    "reversed": ("vector runs", lambda x: x.flip(1), lambda x: []),
    "every third": ("vector runs", lambda x: x[:, ::3], lambda x: []),
    "tile": ("vector runs", lambda x: x.repeat(2, 3), lambda x: []),
    "padding": ("vector runs", lambda x: F.pad(x, (2, 1, 0, 1)), lambda x: []),
    "upsampling": ("interleave 3", lambda x: x.repeat_interleave(3, 1), lambda x: []),
    "stack": ("interleave 2", lambda x: torch.stack([x, -x], -1), lambda x: []),
    "transpose": ("transpose", lambda x: x.t().contiguous(), lambda x: []),
    "columns": ("column gather", lambda x, i: x[:, i], lambda x: [picks(x, 1, x.shape[1] + 3)]),
    "turned columns": (
        "column gather",
        lambda x, i: x[:, i].t().contiguous(),
        lambda x: [picks(x, 1, x.shape[1])],
    ),
    "few columns": ("8 rows", lambda x, i: x[:, i], lambda x: [picks(x, 1, 11)]),
    "elements": (
        "single",
        lambda x, i: x.gather(1, i),
        lambda x: [picks(x, 1, x.shape[0], 21) % x.shape[1]],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_static_sizes(kind, dtype):
    schedule, move, operands = KINDS[kind]
    x = codes(333, 1021, dtype=dtype)  # large enough for several threads
    compiled = matches_eager(lambda x, *rest: q(move(dq(x), *rest), dtype=dtype), x, *operands(x))
    # A 16-bit rescale is float arithmetic, which repays filling vectors lane by lane instead.
    assert ("single" if (kind, dtype) == ("few columns", torch.int16) else schedule) in schedule_of(
        compiled
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_symbolic_sizes_around_every_tile(kind):
    schedule, move, operands = KINDS[kind]

    def model(x, *rest):
        return q(move(dq(x), *rest))

    x = codes(40, 50)
    shapes = [dict.fromkeys(range(each.dim()), Dim.AUTO) for each in (x, *operands(x))]
    compiled = matches_eager(model, x, *operands(x), dynamic_shapes=shapes)
    assert schedule in schedule_of(compiled) or kind == "few columns"
    for shape in [*((a, b) for a in SIZES[1:] for b in SIZES[1:]), (2, 70_001), (5000, 40), (1, 5)]:
        inputs = (x := codes(*shape), *operands(x))
        assert_same(compiled(*inputs), model(*inputs))


@pytest.mark.parametrize("width", [3, 8, 21])
def test_single_elements_are_rescaled_in_vectors(width):
    inputs = (x := codes(40, 300), picks(x, 1, 40, width) % 300)
    compiled = matches_eager(lambda x, i: q(dq(x).gather(1, i), 0.0147, 58), *inputs)
    assert "joined into vectors, fixed-point rescale" in schedule_of(compiled)


@pytest.mark.parametrize(("width", "rows"), [(1000, 64), (1024, 32), (2048, 16), (4096, 16)])
def test_rows_that_share_cache_sets_are_turned_in_narrower_bands(width, rows):
    def model(x, i):
        return q(dq(x)[:, i])

    inputs = (x := codes(70, width), picks(x, 1, width))
    wide = qcompile.compile(model, inputs, "x86-avx512vnni")
    assert f"bands of {rows} rows" in schedule_of(wide)
    matches_eager(model, *inputs)


def test_pixel_shuffle_weaves_vectors():
    compiled = matches_eager(lambda x: q(F.pixel_shuffle(dq(x), 2)), codes(2, 8, 5, 45))
    assert schedule_of(compiled) == "interleave 2 streams, fixed-point rescale"


def test_channels_last_moves_whole_pixels():
    x = codes(2, 48, 9, 9).contiguous(memory_format=torch.channels_last)
    compiled = matches_eager(lambda x: q(F.interpolate(dq(x), scale_factor=2)), x)
    assert "vector runs of 48" in schedule_of(compiled)
    assert compiled(x).is_contiguous(memory_format=torch.channels_last)


def test_many_parts():
    parts = [codes(3, 1 + at % 40) for at in range(100)]
    compiled = matches_eager(lambda xs: q(torch.cat([dq(x) for x in xs], 1)), parts)
    assert len(compiled.report.kernels) == 1


@pytest.mark.slow
def test_a_tensor_past_two_to_the_31():
    x = torch.zeros(2**15 + 2, 2**16, dtype=torch.uint8)
    x[-2:] = codes(2, 2**16)
    index = torch.tensor([-1, 2**15, 0])
    matches_eager(lambda x, i: (x[i], x.take(i * 2**16 + 5)), x, index)
    small = x[-1:]
    tiled = qcompile.compile(lambda x: q(dq(x).repeat(2**15 + 2, 1)), (small,))(small)
    assert tiled.numel() > 2**31
    assert_same(tiled[::4097], q(dq(small)).expand(8, -1))
    assert_same(tiled[-1:], q(dq(small)))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("axis", [0, 1])
def test_scans_take_one_pass(target, axis):
    def model(x):
        return x.cumsum(axis), x.sign().cumprod(axis), x.cummax(axis), (x > 0).cumsum(axis)

    x = torch.randint(-99, 99, (70, 37)).float()
    compiled = qcompile.compile(model, (x,), target)
    assert_same(compiled(x), model(x))
    assert schedule_of(compiled).count("one pass") >= 4


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_long_plain_runs_are_copied_as_blocks_at_any_length_and_alignment(dtype):
    def model(x, index):
        return x[index]

    index, shapes = torch.tensor([2, 0, 2, -1]), ({1: Dim.AUTO}, None)
    compiled = qcompile.compile(model, (codes(5, 9024).to(dtype), index), dynamic_shapes=shapes)
    assert "block copies" in schedule_of(compiled)
    for length in 3, 2047, 2048, 8192, 8193, 70_016:
        x = codes(5, length).to(dtype)
        assert torch.equal(compiled(x, index), model(x, index))


@pytest.mark.parametrize("length", [3, 16, 21])
def test_a_short_row_has_the_same_bits_in_vectors_as_one_by_one(length):
    x, model = torch.randn(40, length), lambda x: x.softmax(-1)
    fixed, varying = (
        qcompile.compile(model, (x,), dynamic_shapes=s) for s in (None, [{1: Dim.AUTO}])
    )
    torch.testing.assert_close(fixed(x), model(x))
    assert_same(fixed(x), varying(x))


def test_a_short_softmax_takes_its_powers_in_vectors():
    code = assembly(lambda x: x.softmax(-1), (torch.randn(40, 16),))
    assert re.search(r"vfmadd\d+ps", code) and not re.search(r"vfmadd\d+ss", code)


@pytest.mark.parametrize("length", [9, 49, 4099, Dim.AUTO])
def test_a_softmax_keeps_its_powers_and_has_the_bits_of_one_that_computes_them_twice(
    length, monkeypatch
):
    def model(x):
        return x.softmax(-1), q((x * 2).softmax(-1), 1 / 255, 0)

    def scores(length):
        x = torch.randn(3, 5, length) * 9
        x[0, :, 1:3], x[1, 0, -1] = -torch.inf, torch.nan
        return x

    is_symbolic = length is Dim.AUTO
    examples = [*map(scores, [40, *SIZES, 8192, 8193] if is_symbolic else [length])]
    shapes = [{2: length}] if is_symbolic else None
    once = qcompile.compile(model, examples[:1], dynamic_shapes=shapes)
    monkeypatch.setattr(runs, "repeated_terms", lambda *_: None)
    twice = qcompile.compile(model, examples[:1], dynamic_shapes=shapes)
    assert [schedule_of(x).count("terms kept") for x in (once, twice)] == [2, 0]
    for x in examples:
        torch.testing.assert_close(once(x)[0], model(x)[0], equal_nan=True)
        assert_same(once(x), twice(x))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize(("rows", "columns"), [(1024, 70), (1024, 1024), (1019, 45)])
def test_crowded_rows_get_whole_lines_at_once(rows, columns, dtype):
    compiled = matches_eager(
        lambda x: F.pad(x.T, (0, 1024 - rows)).contiguous(), codes(rows, columns).to(dtype)
    )
    assert "16 in a row" in schedule_of(compiled)


@pytest.mark.parametrize(("rows", "height"), [(512, 16), (1024, 8), (3072, 8), (1000, 16)])
def test_a_tile_writes_no_more_rows_than_their_cache_sets_hold(rows, height):
    def model(x):
        return x.T.contiguous()

    x = torch.randn(rows, 37)
    wide = qcompile.compile(model, (x,), "x86-avx512vnni")
    assert f"transpose {height} x 4 tiles" in schedule_of(wide)
    matches_eager(model, x)


def test_rows_of_a_symbolic_length_may_be_crowded_or_not():
    def model(x):
        return x.T.contiguous()

    compiled = matches_eager(model, torch.randn(50, 21), dynamic_shapes=[{0: Dim.AUTO}])
    assert "16 in a row" in schedule_of(compiled)
    for x in (torch.randn(rows, 21) for rows in (0, 3, 255, 256, 257, 4096)):
        assert torch.equal(compiled(x), model(x))


def test_sums_of_columns_take_several_vectors_at_once():
    def model(x):
        return x.sum(0)

    example = whole_numbers(300, 96)
    loads = re.findall(r"vaddps\s+(\d*)\(.*%ymm", assembly(model, (example,)))
    assert {"32", "64", "96"} <= set(loads)
    compiled = qcompile.compile(model, (example,), dynamic_shapes=[{1: Dim.AUTO}])
    for x in (whole_numbers(300, columns) for columns in SIZES):
        assert torch.equal(compiled(x), model(x))
