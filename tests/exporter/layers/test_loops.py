import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._higher_order_ops import map as for_each
from torch._higher_order_ops import scan
from torch.export import Dim

import qcompile
from qcompile import api, cache
from qcompile.targets import find_target
from tests.support import c_runner
from tests.support.graphs import assert_same, codes, dq, q
from tests.support.onnx_graphs import model_of
from tests.support.oracles import check, floats, randn

TARGETS = pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
WEIGHTS = codes(64, 64, dtype=torch.int8)


def count(n):
    return np.array(n, np.int64)


def collatz(n):
    def step(n, steps):
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

    return torch.while_loop(lambda n, _: n > 1, step, (n, torch.zeros_like(n)))[1]


@pytest.mark.slow
@TARGETS
def test_a_while_loop_ends_by_its_data(target):
    compiled = qcompile.compile(collatz, (torch.tensor(6),), target)
    assert [compiled(torch.tensor(n)).item() for n in (1, 6, 27)] == [0, 8, 111]


@pytest.mark.slow
def test_an_artifact_with_a_loop_runs_from_c():
    assert c_runner.run(qcompile.compile(collatz, (torch.tensor(6),)), torch.tensor(27)) == 111


@TARGETS
def test_a_state_that_is_also_stacked_is_written_once(target):
    model = model_of(
        """(float[3] a, float[3] b, float[n,3] xs)
        => (float[3] c, float[3] d, float[n,3] ys, float[n,3] zs) {
        c, d, ys, zs, dropped = Scan<num_scan_inputs=1, body=step
            (float[3] s, float[3] t, float[3] x)
            => (float[3] s2, float[3] t2, float[3] y, float[3] z, float[3] w) {
            s2 = Add(t, x) t2 = Mul(s, x) y = Identity(s2) z = Neg(t) w = Identity(t2) }>(a, b, xs)
        }"""
    )
    compiled = qcompile.compile(model, target=target)
    assert sum("in a loop" in x.schedule for x in compiled.report.kernels) == 3
    for steps in (0, 1, 2, 5):
        a, b, xs = s, t, _ = floats(3), floats(3) + 1, floats(steps, 3)
        ys, zs = np.empty_like(xs), np.empty_like(xs)
        for at, x in enumerate(xs):
            zs[at], s, t = -t, t + x, s * x
            ys[at] = s
        for ours, theirs in zip(compiled(a, b, xs), (s, t, ys, zs), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_carried_integer_is_a_size():
    def model(x):
        steps, total = torch.while_loop(
            lambda i, _: i < x.shape[0], lambda i, t: (i + 2, t * 2 + x.sum(0)), (0, x[0].clone())
        )
        return total + steps

    check(model, (randn(5, 3),), (randn(8, 3),), target="cpu", shapes=({0: Dim.DYNAMIC},))


def test_a_carried_integer_that_changes_unevenly_is_refused():
    def model(x):
        return torch.while_loop(lambda i, _: i < 9, lambda i, x: (i * 2, x + 1), (1, x))[1]

    with pytest.raises(qcompile.UnsupportedError, match="same amount"):
        qcompile.compile(model, (torch.ones(3),))


@pytest.mark.slow
@TARGETS
def test_the_body_of_a_scan_folds_and_multiplies_integers(target):
    def step(state, row):
        state = q(F.linear(dq(state, 1.0, 3), dq(WEIGHTS, 1.0, 0)), 512.0, 128)
        return state ^ row, q(dq(state).flip(1))

    def model(state, rows):
        return scan(step, state, rows, reverse=True)

    inputs = codes(2, 64), codes(5, 2, 64)
    compiled = qcompile.compile(model, inputs, target, (None, {0: Dim.DYNAMIC}))
    for rows in (inputs[1], codes(9, 2, 64)):
        assert_same(compiled(inputs[0], rows), model(inputs[0], rows))
    assert compiled.report.folded and not any("float" in x.result for x in compiled.report.kernels)
    assert qcompile.validate(compiled, model, inputs).ok


def test_map_and_a_branch_within_a_loop():
    def each(row, shift):
        return torch.cond(row.sum() > 0, lambda x: x + shift, torch.neg, (row,))

    check(lambda x, shift: for_each(each, x, shift), (randn(6, 4), randn(4)), target="cpu")


@TARGETS
def test_an_index_error_in_a_loop_loses_no_state(target):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(4))

        def forward(self, table, picks):
            self.seen[1:2] += 1
            return scan(lambda total, at: (total + table[at], table[at]), table[:1].clone(), picks)

    model, table, good = Model(), torch.arange(5.0), torch.tensor([[1], [4], [2]])
    compiled = qcompile.compile(model, (table, good), target)
    with pytest.raises(IndexError, match="index 5 is out of range"):
        compiled(table, good + 1)
    assert not model.seen.any()
    assert compiled(table, good)[0].item() == 7 and model.seen.tolist() == [0, 1, 0, 0]


def test_the_backend_runs_a_loop_whole():
    fast = torch.compile(collatz, backend="qcompile", options={"strict": True}, fullgraph=True)
    assert fast(torch.tensor(27)) == 111


def until(limit):
    return model_of(
        """(int64 most, bool starts, float[n] x) => (float[n] y, float[m, n] all) {
            y, all = Loop(most, starts, x) <body = b (int64 i, bool c, float[n] s)
                => (bool more, float[n] t, float[n] row) {
                k = Cast<to=1>(i)  t = Add(s, k)  row = Neg(t)
                top = ReduceMax<keepdims=0>(t)  more = Less(top, limit) }> }""",
        limit=np.float32(limit),
    )


@TARGETS
def test_an_onnx_loop_stops_at_its_count_or_its_condition(target):
    counts = (3, 1, 100, 2**63 - 1)
    compiled = check(
        until(20), *((count(n), np.array(True), floats(7)) for n in counts), target=target
    )
    last, rows = compiled(count(5), np.False_, floats(7))
    assert np.array_equal(last, floats(7)) and rows.shape == (0, 7)


def test_different_bodies_have_different_keys():
    keys = [cache.key_of(api.capture(until(k), None), find_target("cpu")) for k in (1, 2, 1)]
    assert keys[0] == keys[2] != keys[1]


@TARGETS
def test_a_state_may_grow_as_the_tokens_of_a_decoder_do(target):
    model = model_of(
        """(int64[1, n] prompt) => (int64[1, m] text) {
            text = Loop(most, yes, prompt) <body = b (int64 i, bool c, int64[1, k] seen)
                => (bool more, int64[1, j] longer) {
                total = ReduceSum(seen)  next = Mod(total, prime)
                longer = Concat<axis=1>(seen, next)
                flat = Squeeze(next)  more = Greater(flat, one) }> }""",
        most=count(12),
        yes=np.array(True),
        prime=count(11),
        one=count(1),
    )
    check(model, *((np.int64([x]),) for x in ([3], [5, 6], [1, 1, 1, 4], [2])), target=target)


def test_nested_loops_where_the_inner_count_is_the_outer_step():
    model = model_of(
        """(int64 most, float[3] x) => (float[3] y) {
            y = Loop(most, , x) <body = outer (int64 i, bool c, float[3] s)
                => (bool d, float[3] t) { d = Identity(c)
                t = Loop(i, c, s) <body = inner (int64 j, bool e, float[3] u)
                    => (bool f, float[3] v) { f = Identity(e)  v = Add(u, x) }> }> }"""
    )
    check(model, *((count(n), floats(3)) for n in (0, 1, 6)), target="cpu")


def test_a_loop_that_cannot_end_is_refused():
    model = model_of(
        """(float[3] x) => (float[3] y) { y = Loop(, , x) <body = b (int64 i, bool c, float[3] s)
            => (bool d, float[3] t) { d = Identity(c)  t = Neg(s) }> }"""
    )
    with pytest.raises(qcompile.UnsupportedError, match="never ends"):
        qcompile.compile(model)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.tuples(*[st.integers(0, 1)] * 4))
def test_onnx_scan_along_any_axis_in_either_direction(choices):
    names = ("input_axes", "input_directions", "output_axes", "output_directions")
    attributes = ", ".join(f"scan_{x}=[{y}]" for x, y in zip(names, choices, strict=True))
    model = model_of(
        f"""(float[n] first, float[n, n] x) => (float[n] last, float[n, n] y) {{
            last, y = Scan<num_scan_inputs=1, {attributes}, body = b (float[n] s, float[n] row)
                => (float[n] t, float[n] out) {{ t = Sub(row, s)  out = Mul(t, row) }}>
                (first, x) }}"""
    )
    check(model, *((floats(n), floats(n, n)) for n in (1, 11)), target="cpu")
