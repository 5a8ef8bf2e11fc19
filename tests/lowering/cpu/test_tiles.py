"""The shapes of a product's tiles, and the margins that it writes between."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import qcompile
from qcompile.lowering.cpu.isa import instruction_set_for
from qcompile.targets import find_target
from tests.support.graphs import codes, dq, matches_eager, schedule_of, whole_numbers
from tests.support.routes import NATIVE_TARGETS, every_choice

WIDE = "x86-avx512vnni"


def linear(columns, is_float, terms=20):
    """A layer, and a function that makes its input."""
    if is_float:
        w = whole_numbers(columns, terms)
        return lambda x: F.linear(x, w), lambda rows: whole_numbers(rows, terms)
    w = codes(columns, terms, dtype=torch.int8)
    return lambda x: F.linear(dq(x, 1.0, 7), dq(w, 1.0, 0)), lambda rows: codes(rows, terms)


@pytest.mark.skipif(bool(find_target(WIDE).missing_here()), reason="needs AVX-512 VNNI")
@pytest.mark.parametrize("is_float", [True, False])
@pytest.mark.parametrize(("rows", "columns"), [(1, 24), (13, 17), (36, 24), (25, 72)])
def test_two_rows_share_a_vector_where_half_of_one_would_be_padding(rows, columns, is_float):
    model, data = linear(columns, is_float)
    assert "x 24 tiles" in schedule_of(matches_eager(model, data(rows), target=WIDE))


@pytest.mark.parametrize("target", NATIVE_TARGETS)
@pytest.mark.parametrize(("columns", "is_float"), [(64, True), (24, False)])
def test_the_last_tile_is_only_as_high_as_its_rows_need(target, columns, is_float):
    model, data = linear(columns, is_float)
    compiled = qcompile.compile(model, (data(40),), target, ({0: Dim.AUTO},))
    assert "the last of" in schedule_of(compiled) or "amx" in schedule_of(compiled)
    for x in map(data, range(26)):
        assert torch.equal(compiled(x), model(x))


LOW_TILES = [
    x
    for x in every_choice()
    if x.target.name in ("x86-avx2", "x86-avx512vnni", "arm-dotprod")
    and x.route.endswith(("float", "clipped bytes", "vnni", "dot product"))
    and not x.route.startswith("centred")
]


@pytest.mark.slow
@pytest.mark.parametrize("choice", LOW_TILES, ids=str)
@pytest.mark.parametrize("columns", [128, 8 * 128 + 37])
def test_one_row_takes_several_panels_at_once(choice, columns):
    model, data = linear(columns, choice.route == "float", terms=70)
    x, several = data(1), data(2)
    compiled = choice.compile(model, x)
    (width,) = re.findall(r"1 x (\d+) tiles", schedule_of(compiled))
    assert int(width) == 8 * instruction_set_for(choice.target).floats.n
    assert torch.equal(compiled(x), model(x))
    compiled = choice.compile(model, several, shapes=({0: Dim.AUTO},))
    assert re.search(r"the last of .*\b1 row", schedule_of(compiled))
    for x in map(data, (1, 2, 25)):
        assert torch.equal(compiled(x), model(x))


def test_one_row_of_bfloat16_takes_one_panel_as_many_rows_do():
    w = whole_numbers(1024, 64).bfloat16()

    def width(rows):
        x = whole_numbers(rows, 64).bfloat16()
        compiled = qcompile.compile(lambda x: F.linear(x, w), (x,), "x86-avx512bf16")
        (found,) = re.findall(r"bfloat16 pairs, \d+ x (\d+) tiles", schedule_of(compiled))
        return found

    assert width(1) == width(48)


FIRST, SECOND = whole_numbers(16, 16, 1, 1), whole_numbers(16, 16, 3, 3)


def test_margins_hold_their_own_values_at_any_size():
    def model(x):
        padded = F.pad(F.pad(F.conv2d(x, FIRST).relu(), (2, 1), value=5), (0, 0, 3, 0), value=-2)
        return F.conv2d(padded, SECOND)

    shapes = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    compiled = qcompile.compile(model, (whole_numbers(2, 16, 5, 6),), dynamic_shapes=shapes)
    (padding,) = (x for x in compiled.report.kernels if "pad" in x.name)
    assert "convolution" in padding.name and "margins" in padding.schedule
    for batch, *sides in (1, 1, 1), (0, 4, 4), (3, 70, 33):
        x = whole_numbers(batch, 16, *sides)
        assert torch.equal(compiled(x), model(x))


def test_a_result_that_is_also_needed_whole_is_copied_into_its_margins():
    def model(x):
        inner = F.conv2d(x, FIRST)
        return inner + F.conv2d(inner, SECOND, padding=1)

    assert "margins" not in schedule_of(matches_eager(model, whole_numbers(1, 16, 5, 6)))


@pytest.mark.parametrize(("axis", "is_direct"), [(1, True), (2, False), (3, False)])
def test_margins_that_would_cut_a_row_of_sums_are_copied(axis, is_direct):
    w, second = whole_numbers(64, 20), whole_numbers(5, 8)

    def model(x):
        heads = F.linear(x, w).view(2, 9, 4, 2, 8).relu()
        return F.linear(F.pad(heads, (0, 0) * (4 - axis) + (1, 2)), second)

    assert ("margins" in schedule_of(matches_eager(model, whole_numbers(2, 9, 20)))) == is_direct
