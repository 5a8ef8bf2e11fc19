"""Sums of products, in Einstein's notation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from qcompile.exporter.layers.precision import single, widened
from qcompile.exporter.layers.products import matmul_of
from qcompile.exporter.onnx.registry import Call, translates
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import expect

_ELLIPSIS = "..."


class _Term(NamedTuple):
    letters: list[str]  # one for each axis. Those under an ellipsis are numbered from its end.
    node: Node


@translates("Einsum")
def einsum(call: Call, *operands: Node, equation: str) -> Node:
    """Operands are multiplied in the order given."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [
        _Term(_letters(text, x.rank - len(text) + len(_ELLIPSIS)), x)
        for text, x in zip(given.split(","), operands, strict=True)
    ]
    if not arrow:
        wanted = _ELLIPSIS + "".join(
            sorted(c for c in given if c.isalpha() and given.count(c) == 1)
        )
    result = _letters(wanted, len({c for term in terms for c in term.letters if c.isdigit()}))
    expect(len(set(result)) == len(result), f"the result of {equation!r} has a letter twice")
    left, *others = _without_broadcasts([_diagonal(call, term) for term in terms])
    sizes = _sizes(left, *others)
    for letter, size in (x for term in (left, *others) for x in _sizes(term).items()):
        call.sizes.require_equal(size, sizes[letter])
    if not others:
        return build.cast(_arranged(left, _sizes(left), *([c] for c in result)), operands[0].dtype)
    for done, right in enumerate(others, 1):
        later = dict.fromkeys([*result, *(c for term in others[done:] for c in term.letters)])
        left = _product(left, right, list(later))
    sums = build.permute(left.node, [left.letters.index(c) for c in result])
    return build.cast(sums, operands[0].dtype)


def _letters(text: str, hidden: int) -> list[str]:
    before, ellipsis, after = text.partition(_ELLIPSIS)
    return [*before, *(map(str, reversed(range(hidden))) if ellipsis else ()), *after]


def _diagonal(call: Call, term: _Term) -> _Term:
    """Leaves one axis for a letter that the operand has several times."""
    sizes = _sizes(term)
    if len(sizes) == len(term.letters):
        return term
    for letter, size in zip(term.letters, term.node.shape, strict=True):
        call.sizes.require_equal(size, sizes[letter])
    places = {c: build.iota(sizes[c], axis, len(sizes)) for axis, c in enumerate(sizes)}
    return _Term(list(sizes), build.gather(term.node, 0, [places[c] for c in term.letters]))


def _without_broadcasts(terms: Sequence[_Term]) -> list[_Term]:
    """Drops each axis of size one whose letter is longer in another operand."""
    shapes = list(map(_sizes, terms))
    long = {c for sizes in shapes for c, size in sizes.items() if size != 1}
    kept = [{c: n for c, n in sizes.items() if n != 1 or c not in long} for sizes in shapes]
    return [
        _Term(list(sizes), build.reshape(term.node, list(sizes.values())))
        for term, sizes in zip(terms, kept, strict=True)
    ]


def _sizes(*terms: _Term) -> dict[str, Dim]:
    return {c: n for term in terms for c, n in zip(term.letters, term.node.shape, strict=True)}


def _arranged(term: _Term, sizes: dict[str, Dim], *groups: list[str]) -> Node:
    """Sums over the letters in no group, and makes one axis of each group."""
    kept = [c for group in groups for c in group]
    summed = [axis for axis, c in enumerate(term.letters) if c not in kept]
    x = build.reduce("add", widened(term.node), summed)
    x = build.permute(x, [*map(term.letters.index, kept), *summed])
    return build.reshape(x, [product([sizes[c] for c in group]) for group in groups])


def _product(left: _Term, right: _Term, needed: Sequence[str]) -> _Term:
    sizes = _sizes(left, right)
    batch = [c for c in needed if c in left.letters and c in right.letters]
    rows, columns = (
        [c for c in needed if c in term.letters and c not in batch] for term in (left, right)
    )
    inner = [c for c in left.letters if c in right.letters and c not in needed]
    sums = matmul_of(
        single(_arranged(left, sizes, batch, rows, inner)),
        single(_arranged(right, sizes, batch, inner, columns)),
    )
    order = [*batch, *rows, *columns]
    return _Term(order, build.reshape(sums, [sizes[c] for c in order]))
