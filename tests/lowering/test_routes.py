"""Every route of every target against exact arithmetic: below, at and above its tile."""

import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from qcompile.ir.types import F32, I8, U8
from qcompile.lowering.cpu.isa import INSTRUCTION_SETS
from qcompile.lowering.products.instruction import MatrixInstruction
from qcompile.targets import CPU_TARGETS
from tests.lowering.operands import COLUMNS, DEPTHS, ROWS, data, grouped_weights, weights
from tests.support import programs
from tests.support.graphs import codes, dq, dq_channels, q, schedule_of
from tests.support.routes import every_choice

CHOICES = list(every_choice())
MIDDLES = [(torch.int8, 0), (torch.uint8, 128)]


def whole_numbers(*shape):
    """Small enough that float sums of them are exact."""
    return torch.randint(-9, 10, shape).float()


def linear(choice, draw):
    depth = draw(DEPTHS) + 32 * ("clipped" in choice.route)
    w, (x, zero) = draw(weights(draw(COLUMNS), depth)), draw(data(draw(ROWS), depth))
    compiled = choice.compile(lambda x: F.linear(dq(x, 1.0, zero), dq(w, 1.0, 0)), x)
    assert torch.equal(compiled(x).long(), (x.long() - zero) @ w.long().T)
    assert choice.route in schedule_of(compiled)


def convolves(choice, draw, w, channels, geometry, size=(8, 9)):
    x, zero = draw(data(2, channels, *size))
    shapes = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},) if draw(st.booleans()) else None
    compiled = choice.compile(
        lambda x: F.conv2d(dq(x, 1.0, zero), dq(w, 1.0, 0), None, *geometry), x, shapes=shapes
    )
    for each in [x, *([codes(3, channels, 11, 9, dtype=x.dtype)] if shapes else [])]:
        expected = F.conv2d(each.double() - zero, w.double(), None, *geometry)
        assert torch.equal(compiled(each), expected.float())
    return compiled


def windows(draw):
    """A size, a stride, padding and a dilation."""
    limits = ((1, 3), (1, 2), (0, 2), (1, 2))
    return (draw(st.tuples(*[st.integers(low, high)] * 2)) for low, high in limits)


def convolution(choice, draw):
    size, *geometry = windows(draw)
    channels = draw(st.sampled_from([2, 3, 4, 9, 16])) + 32 * ("clipped" in choice.route)
    columns, groups = draw(st.sampled_from([2, 16, 19])), draw(st.sampled_from([1, 1, 3]))
    w = draw(weights(columns * groups, channels, *size))
    compiled = convolves(choice, draw, w, channels * groups, (*geometry, groups))
    assert choice.route in schedule_of(compiled)


def depthwise(choice, draw):
    (size, *geometry), channels = windows(draw), draw(st.sampled_from([2, 17, 40]))
    w = draw(weights(channels * draw(st.integers(1, 2)), 1, *size))
    convolves(choice, draw, w, channels, (*geometry, channels))


def depthwise_tiles(choice, draw):
    _, *geometry = windows(draw)
    size = draw(st.tuples(st.sampled_from([3, 1, 4, 5]), st.sampled_from([3, 1, 5])))
    channels, outputs = draw(st.sampled_from([(17, 17), (8, 16), (40, 40), (300, 300)]))
    w, image = draw(weights(outputs, 1, *size)), (9, draw(st.sampled_from([31, 9])))
    compiled = convolves(choice, draw, w, channels, (*geometry, channels), image)
    assert choice.route in schedule_of(compiled)


def float_depthwise_tiles(choice, draw):
    (size, *geometry), channels = windows(draw), draw(st.sampled_from([19, 64]))
    w, x = whole_numbers(channels, 1, *size), whole_numbers(2, channels, 7, 23)

    def model(x):
        return F.conv2d(x, w, None, *geometry, channels)

    compiled = choice.compile(model, x, shapes=({3: Dim.AUTO},) if draw(st.booleans()) else None)
    assert torch.equal(compiled(x), model(x))


def winograd(choice, draw):
    channels = draw(st.sampled_from([48, 16, 112]))
    size = draw(st.sampled_from([(21, 27), (2, 3), (12, 15)]))  # the first has several bands
    w = draw(weights(draw(st.sampled_from([40, 8, 24])), channels, 3, 3))
    assert "4 x 4 blocks" in schedule_of(convolves(choice, draw, w, channels, (1, 1), size))


def two_activations(choice, draw):
    rows, columns, depth = draw(ROWS), draw(COLUMNS), draw(DEPTHS)
    (a, a_zero), (b, b_zero) = draw(data(3, rows, depth)), draw(data(3, depth, columns))
    shapes = [dict.fromkeys(range(3), Dim.AUTO)] * 2 if draw(st.booleans()) else None
    compiled = choice.compile(
        lambda a, b: dq(a, 1.0, a_zero) @ dq(b, 1.0, b_zero), a, b, shapes=shapes
    )
    assert torch.equal(compiled(a, b).long(), (a.long() - a_zero) @ (b.long() - b_zero))


def floats(choice, draw):
    depth = draw(DEPTHS)
    a, b = whole_numbers(2, draw(ROWS), depth), whole_numbers(2, depth, draw(COLUMNS))
    assert torch.equal(choice.compile(torch.bmm, a, b)(a, b), a @ b)


def weight_only(choice, draw):
    depth, w = grouped_weights(draw, draw(COLUMNS), draw(DEPTHS), st.integers(1, 8))
    x = whole_numbers(draw(ROWS), depth)
    compiled = choice.compile(lambda x: F.linear(x, w()), x)
    assert torch.equal(compiled(x), F.linear(x, w()))


def bfloat16_pairs(choice, draw):
    depth = draw(DEPTHS) + 256
    w, x = whole_numbers(draw(COLUMNS) + 64, depth).bfloat16(), whole_numbers(draw(ROWS), depth)
    compiled = choice.compile(lambda x: F.linear(x.float(), w.float()), x.bfloat16())
    assert choice.route in schedule_of(compiled)
    for each in x, x * 2.0**-130:  # subnormal data, which the instruction takes for zero
        assert torch.equal(compiled(each.bfloat16()), F.linear(each.double(), w.double()).float())


def grouped(choice, draw):
    depth, w = grouped_weights(draw, draw(COLUMNS) + 1, draw(DEPTHS) + 256, st.integers(2, 8))
    (x, zero), shapes = draw(data(draw(ROWS) + 1, depth)), ({0: Dim.DYNAMIC},)
    compiled = choice.compile(lambda x: F.linear(dq(x, 1.0, zero), w()), x, shapes=shapes)
    assert choice.route in schedule_of(compiled)
    for rows in x, x[:1]:
        expected = (rows.double() - zero) @ w().double().T
        torch.testing.assert_close(compiled(rows), expected.float(), rtol=3e-7, atol=0.5)


def symmetric(choice, draw):
    reach, (dtype, zero) = 2 ** draw(st.integers(1, 7)), draw(st.sampled_from(MIDDLES))
    w = torch.randint(-reach, reach, (draw(COLUMNS) * 9 + 9, 32), dtype=torch.int8)
    scales, x = 2.0 ** (torch.arange(len(w)) % 2), codes(draw(ROWS) + 2, 288, dtype=dtype)

    def real():
        return dq_channels(w, scales, torch.zeros(len(w), dtype=torch.long), 0).view(-1, 288)

    shapes = ({0: Dim.DYNAMIC},)
    compiled = choice.compile(lambda x: F.linear(dq(x, 1.0, zero), real()), x, shapes=shapes)
    assert "symmetric" in schedule_of(compiled)
    for rows in x, x[:1]:
        assert torch.equal(compiled(rows).double(), (rows.double() - zero) @ real().double().T)


def narrow_integers(choice, draw):
    depth, reach = draw(DEPTHS), 2 ** draw(st.integers(0, 5))
    w = torch.randint(-reach, reach, (draw(COLUMNS), depth), dtype=torch.int8)
    x, zero = draw(data(draw(ROWS), depth))
    compiled = choice.compile(lambda x: F.linear(dq(x, 1.0, zero), dq(w, 1.0, 0)), x)
    assert torch.equal(compiled(x).long(), (x.long() - zero) @ w.long().T)


def empty(choice, draw):
    a, b = torch.ones(draw(ROWS), 0), torch.ones(0, 3)
    assert torch.equal(choice.compile(lambda a: (a + 1) @ b, a)(a), a @ b)


# The products that each route must accept. Any route that is not named multiplies bytes.
KINDS = {
    "empty": [empty],
    "amx grouped": [],  # these two take only some shapes, and are in `test_matrices.py`
    "amx weight-only": [],
    "two activations": [two_activations],
    "depthwise tiles": [depthwise_tiles, float_depthwise_tiles],
    "depthwise": [depthwise],
    "winograd": [winograd],
    "bfloat16 pairs": [bfloat16_pairs],
    "float": [floats],
    "unpacked": [floats],
    "weight-only": [weight_only],
    "grouped": [grouped, symmetric, narrow_integers],
    "limbs": [two_activations],
    "16-bit": [linear, convolution, two_activations],
}
CASES = [
    pytest.param(choice, kind, id=f"{choice}, {kind.__name__}")
    for choice in CHOICES
    for kind in next(
        (x for name, x in KINDS.items() if name in choice.route), [linear, convolution]
    )
]


def margins(choice, draw):
    """The route's result is padded for a second convolution, which reads the margins."""
    groups, side = 48 if "depthwise" in choice.route else 1, draw(st.sampled_from([6, 1, 9]))
    first, second = (draw(weights(48, 48 // groups, 3, 3)) for _ in range(2))
    x, zero = draw(data(2, 48, side + 2, 11))
    padding = draw(st.sampled_from([(1, 1), (2, 0), (1, 3)]))

    def model(x):
        inner = q(F.conv2d(dq(x, 1.0, zero), dq(first, 1.0, 0), groups=groups), 1024.0, 99)
        return F.conv2d(dq(inner, 1.0, 99), dq(second, 1.0, 0), None, 1, padding, 1, groups)

    shapes = (
        ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},) if side > 1 and draw(st.booleans()) else None
    )
    compiled = choice.compile(model, x, shapes=shapes)
    for each in [x, *([codes(3, 48, 5, 20, dtype=x.dtype)] if shapes else [])]:
        assert torch.equal(compiled(each), model(each))
    assert "margins" in schedule_of(compiled)


CASES += [
    pytest.param(choice, margins, id=f"{choice}, margins")
    for choice in CHOICES
    if (choice.target.name, choice.route)
    in {
        ("x86-amx", "amx"),
        ("x86-avx2", "winograd"),
        ("x86-avx512vnni", "avx-512 vnni"),
        ("x86-avx512vnni", "depthwise tiles"),
        ("arm-i8mm", "arm i8mm"),
    }
]


def is_shared(choice):
    """Whether the route's code is that of a target which this one extends."""
    extends = choice.target.name in ("x86-avxvnni", "arm-i8mm", "arm-dotprod")
    is_own = re.search("vnni|arm |grouped|tiles", choice.route)
    if choice.target.name == "x86-amx":
        return "amx" not in choice.route
    return choice.route == "empty" or "vbmi" in choice.target.name or (extends and not is_own)


@pytest.mark.slow
@pytest.mark.parametrize(("choice", "kind"), CASES)
def test_a_route_is_exact(choice, kind):
    # Hypothesis starts with the simplest example, so two are the fewest that show anything.
    @settings(max_examples=2 if is_shared(choice) else max(settings.default.max_examples // 3, 2))
    @given(st.data())
    def check(draws):
        kind(choice, draws.draw)

    check()


def test_every_target_has_a_record():
    records = [(isa.name, isa.processor.machine) for isa in INSTRUCTION_SETS]
    assert sorted(records) == sorted((target.name, target.machine) for target in CPU_TARGETS)


@pytest.mark.parametrize(
    "fields", [(F32, I8, 1, 8, 4), (U8, I8, 1, 6, 4), (U8, I8, 1, 8, 2), (U8, I8, 0, 8, 4)]
)
def test_a_matrix_instruction_checks_itself(fields):
    with pytest.raises(ValueError, match="odd one"):
        MatrixInstruction("odd one", *fields)


@pytest.mark.parametrize(
    ("target", "rows", "instruction"),
    [
        ("x86-avxvnni", 20, "vpdpbusd.*ymm"),
        ("x86-avx512vnni", 20, "vpdpbusd.*zmm"),
        ("x86-amx", 20, "tdpbusd"),
        ("x86-amx", 1, "vpdpbusd.*zmm"),
        ("arm-dotprod", 20, "sdot"),
        ("arm-i8mm", 20, "smmla"),
        ("arm-i8mm", 1, "sdot"),
    ],
)
def test_a_target_chooses_its_own_instruction(target, rows, instruction, tmp_path):
    tool = programs.ARM_COMPILER.replace("gcc", "objdump") if "arm" in target else "objdump"
    programs.require(tool, *programs.ARM * ("arm" in target))
    if target not in {choice.target.name for choice in CHOICES}:
        pytest.skip("needs an x86 machine")
    w = codes(64, 64, dtype=torch.int8)
    compiled = qcompile.compile(
        lambda x: F.linear(dq(x), dq(w, 0.1, 0)), (codes(rows, 64),), target
    )
    (tmp_path / "model.so").write_bytes(compiled.entry.program.library)
    assert re.search(
        instruction, subprocess.check_output([tool, "-d", tmp_path / "model.so"], text=True)
    )
