"""The matrix unit's routes. Where the machine has AMX, they run on it and in software."""

import ctypes
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from qcompile.ir import build, ops
from qcompile.ir.types import BF16, F32, TensorType
from qcompile.lowering.cpu.products.amx.bfloat16_parts import parts_in
from qcompile.targets import find_target
from tests.lowering.operands import data, grouped_weights, weights
from tests.support.graphs import codes, dq, schedule_of
from tests.support.routes import Choice

AMX = find_target("x86-amx")
ROWS = st.sampled_from([17, 4, 16, 31, 33, 49, 260])
COLUMNS = st.sampled_from([33, 7, 16, 64, 300])
ANY_ROWS = ({0: Dim.DYNAMIC},)
pytestmark = pytest.mark.skipif(find_target("cpu").machine != AMX.machine, reason="needs x86")
needs_amx = pytest.mark.skipif(bool(AMX.missing_here()), reason="needs AMX")
several = settings(max_examples=max(settings.default.max_examples // 4, 2))


@pytest.fixture(params=[pytest.param(False, marks=needs_amx), True], ids=["hardware", "software"])
def emulates(request):
    return request.param


def assert_within_tolerance(result, expected):
    bound = 1e-6 * (expected.abs() + expected.abs().max())  # a tenth of what is promised
    assert ((result.double() - expected).abs() <= bound).all()


@pytest.mark.slow
@several
@given(st.data())
def test_any_number_of_rows_is_exact(emulates, draws):
    draw = draws.draw
    depth = draw(st.sampled_from([128, 96, 100, 148, 1024]))
    w, (x, zero) = draw(weights(draw(COLUMNS), depth)), draw(data(draw(ROWS), depth))
    compiled = Choice(AMX, "amx", emulates).compile(
        lambda x: F.linear(dq(x, 1.0, zero), dq(w, 1.0, 0)), x, shapes=ANY_ROWS
    )
    assert "amx" in schedule_of(compiled)
    for rows in (len(x), 0, 1, 15, 16, 17, 32, 47):
        x = codes(rows, depth, dtype=x.dtype)
        assert torch.equal(compiled(x), ((x.long() - zero) @ w.long().T).float())


@pytest.mark.slow
@several
@given(st.data())
def test_lines_of_any_length_are_read_in_place(emulates, draws):
    draw = draws.draw
    size, stride = draw(st.sampled_from([(3, 1), (3, 2), (1, 2), (7, 2)]))
    w = draw(weights(draw(COLUMNS), draw(st.sampled_from([64, 3, 24])), size, size))
    x, zero = draw(data(2, w.shape[1], 5, draw(st.sampled_from([37, 1, 16, 56]))))
    is_free = x.shape[3] > 1 and draw(st.booleans())
    compiled = Choice(AMX, "amx", emulates).compile(
        lambda x: F.conv2d(dq(x, 1.0, zero), dq(w, 1.0, 0), None, stride, size // 2),
        x,
        shapes=({3: Dim.AUTO},) if is_free else None,
    )
    assert "amx" in schedule_of(compiled)
    for each in [x, *(codes(*x.shape[:3], n, dtype=x.dtype) for n in (3, 35) if is_free)]:
        expected = F.conv2d(each.double() - zero, w.double(), None, stride, size // 2)
        assert torch.equal(compiled(each), expected.float())


@pytest.mark.slow
@several
@given(st.data())
def test_grouped_integers_are_exact_in_each_group(emulates, draws):
    draw = draws.draw
    depth, bits = draw(st.sampled_from([288, 512, 1024, 1300])), st.sampled_from([4, 2, 3, 7])
    depth, w = grouped_weights(draw, draw(COLUMNS), depth, bits, (32, 64, 256))
    (x, zero), is_free = draw(data(draw(ROWS), depth)), draw(st.booleans())
    compiled = Choice(AMX, "amx grouped integers", emulates).compile(
        lambda x: F.linear(dq(x, 1.0, zero), w()), x, shapes=ANY_ROWS if is_free else None
    )
    assert "amx grouped" in schedule_of(compiled)
    for each in [x, *(codes(n, depth, dtype=x.dtype) for n in (1, 2, 3, 18, 257) if is_free)]:
        expected = (each.double() - zero) @ w().double().T
        torch.testing.assert_close(compiled(each), expected.float(), rtol=3e-7, atol=0.5)


@pytest.mark.slow
@several
@given(st.data())
def test_narrow_weights_keep_float32_precision(emulates, draws):
    draw = draws.draw
    depth, bits = draw(st.sampled_from([96, 32, 512, 1300])), st.sampled_from([4, 1, 3, 5, 8])
    depth, w = grouped_weights(draw, draw(COLUMNS), depth, bits, (32, 64, 256))
    x, is_free = torch.randn(draw(ROWS), depth), draw(st.booleans())
    compiled = Choice(AMX, "amx weight-only", emulates).compile(
        lambda x: F.linear(x, w()), x, shapes=ANY_ROWS if is_free else None
    )
    assert "3 by" in schedule_of(compiled)
    for each in [x, *(torch.randn(n, depth) for n in (1, 3, 4, 18, 257) if is_free)]:
        assert_within_tolerance(compiled(each), each.double() @ w().double().T)


@pytest.mark.parametrize(
    ("dtype", "parts"), [(torch.float32, 3), (torch.float16, 2), (torch.bfloat16, 1)]
)
def test_floats_have_as_many_parts_as_their_bits_need(emulates, dtype, parts):
    x, w = torch.randn(40, 300).to(dtype), torch.randn(70, 300).to(dtype)
    compiled = Choice(AMX, "amx weight-only", emulates).compile(
        lambda x: F.linear(x.float(), w.float()), x
    )
    assert f"{parts} by {parts} parts" in schedule_of(compiled)
    assert_within_tolerance(compiled(x), x.double() @ w.double().T)


def test_parts_are_counted_through_a_long_chain_of_shared_concats():
    half, single = (ops.Input(at, TensorType(x, (2, 8)))() for at, x in enumerate((BF16, F32)))
    x = build.cast(half, F32)
    for _ in range(2000):
        x = build.concat([build.take_slice(x, 0, at, 1) for at in (1, 0)], 0)
    assert (parts_in(x), parts_in(build.concat([x, single], 0))) == (1, 3)


def test_numbers_that_the_unit_cannot_multiply_go_to_vectors(emulates):
    x, w = torch.randn(20, 64), torch.randn(64, 64).bfloat16().float() * 2**20
    compiled = Choice(AMX, "amx weight-only", emulates).compile(lambda x: F.linear(x, w), x)
    assert "amx" in schedule_of(compiled)
    for scale in (1e-39, 1e-35, 0.0):
        assert_within_tolerance(compiled(x * scale), (x * scale).double() @ w.double().T)
    x[3, 5], x[7, 9], x[19, 0] = torch.inf, torch.nan, -torch.inf
    torch.testing.assert_close(compiled(x), F.linear(x, w), equal_nan=True, rtol=1e-5, atol=100)


@pytest.mark.parametrize("odd", [1e-35, torch.inf])
def test_weights_that_the_unit_cannot_multiply_take_another_route(odd):
    x, w = torch.randn(128, 64), torch.randn(64, 64)
    assert "amx" in schedule_of(qcompile.compile(lambda x: F.linear(x, w), (x,), "x86-amx"))
    w[3, 3] = odd
    assert "amx" not in schedule_of(qcompile.compile(lambda x: F.linear(x, w), (x,), "x86-amx"))


def on_the_unit(target="x86-amx"):
    w, x = codes(64, 128, dtype=torch.int8), codes(14, 128)
    compiled = qcompile.compile(lambda x: F.linear(dq(x), dq(w, 0.1, 0)), (x,), target)
    assert "amx" in schedule_of(compiled)
    return compiled, x


_SHAPES = """
void load(char* shapes) { __asm__("ldtilecfg %0" : : "m"(*(char (*)[64])shapes)); }
void store(char* shapes) { __asm__("sttilecfg %0" : "=m"(*(char (*)[64])shapes)); }
"""


@needs_amx
def test_a_call_leaves_the_shapes_that_other_libraries_set(tmp_path):
    command = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "shapes.so"]
    subprocess.run(command, input=_SHAPES, text=True, check=True)
    (compiled, x), registers = on_the_unit(), ctypes.CDLL(tmp_path / "shapes.so")
    expected, one_register = compiled(x), bytearray(64)
    one_register[0], one_register[16], one_register[48] = 1, 32, 8  # a palette, bytes and rows
    for shapes in bytes(one_register), bytes(64):
        registers.load(shapes)
        assert torch.equal(compiled(x), expected)
        registers.store(found := ctypes.create_string_buffer(b"?" * 64, 64))
        assert found.raw == shapes


_WITH_A_SMALL_SIGNAL_STACK = """
import ctypes, sys, qcompile
stack = ctypes.create_string_buffer(8192)
description = (ctypes.c_long * 3)(ctypes.addressof(stack), 0, 8192)
assert not ctypes.CDLL(None).sigaltstack(description, None)
print(qcompile.load(sys.argv[1]).target)
"""


@needs_amx
def test_a_process_that_is_refused_the_unit_takes_the_next_target(tmp_path):
    path = tmp_path / "fleet.qcm"
    on_the_unit(["x86-amx", "x86-avx2"])[0].save(path)
    assert qcompile.load(path).target == "x86-amx"
    command = [sys.executable, "-c", _WITH_A_SMALL_SIGNAL_STACK, path]
    assert subprocess.check_output(command, text=True).strip() == "x86-avx2"
