"""The simplifier against Python's own integers."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qcompile.ir import arithmetic as a
from qcompile.ir.polynomial import Substitution, Symbol

N = Symbol("n")
ROW, COLUMN = a.Loop("i", 4), a.Loop("j", N.value)
DIVISORS = {2: 2, 3: 3, 4: 4, 12: 12, "n": N.value, "2n": 2 * N.value, "n+1": N.value + 1}
BINARY = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "min": (a.minimum, min),
    "max": (a.maximum, max),
}
BY_DIVISOR = {
    "*": (operator.mul,) * 2,
    "//": (a.floor_divide, operator.floordiv),
    "%": (a.remainder, operator.mod),
}
TREES = st.recursive(
    st.sampled_from(["i", "j", "n"]) | st.integers(-5, 12),
    lambda inner: (
        st.tuples(st.sampled_from(list(BINARY)), inner, inner)
        | st.tuples(st.sampled_from(list(BY_DIVISOR)), inner, st.sampled_from(list(DIVISORS)))
    ),
    max_leaves=7,
)


def build(tree, names, side):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    op, left, right = tree
    return (BINARY | BY_DIVISOR)[op][side](build(left, names, side), build(right, names, side))


@pytest.mark.slow
@settings(max_examples=600)
@given(TREES)
def test_simplified_expressions_keep_their_value_and_their_proofs_hold(tree):
    symbolic = a.recombine(build(tree, {"i": ROW.value, "j": COLUMN.value, **DIVISORS}, 0))
    proved = a.is_nonnegative(symbolic)
    for n in (1, 2, 5):
        for i, j in itertools.product(range(4), range(n)):
            value = build(tree, {"i": i, "j": j, "n": n, "2n": 2 * n, "n+1": n + 1}, 1)
            assert Substitution({N: n, ROW: i, COLUMN: j})(symbolic) == value
            assert value >= 0 or not proved


def test_a_reshape_of_contiguous_data_leaves_no_division():
    shape = (3, N.value, 4)
    flat = a.Loop("k", 12 * N.value).value
    assert a.flat_index(a.split_index(flat, shape), shape) == flat


def test_what_fails_for_size_zero_is_not_proved():
    assert not a.is_nonnegative(N.value - 1)
    assert a.is_nonnegative(N.value - a.minimum(N.value, 3))
