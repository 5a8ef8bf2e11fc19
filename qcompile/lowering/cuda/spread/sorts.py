"""Sorts long rows by merging. Each thread finds one element's place, by binary searches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import count, takewhile

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import choose, flat_index, interval
from qcompile.ir.graph import Fusion, Node, Op
from qcompile.ir.ops.selection import LONGEST_ROW
from qcompile.ir.polynomial import Dim, Substitution, product
from qcompile.ir.types import F32, I32, I64, TensorType, TupleType, limits
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.cuda.emitter import DeviceEmitter
from qcompile.lowering.cuda.moves.schedules import blocks_for, write_nest
from qcompile.lowering.loops.nests import Nest
from qcompile.lowering.planning.kernel import Argument, Launch

_WAY_BITS = 3  # each launch merges eight runs
_LONGEST = 2**36  # more entries than a GPU holds
_SHORTEST_ROW, _MOST_ROWS = 1024, 1024


@dataclass(frozen=True)
class Sort(Op):
    """Of the last axis, whose int64 entries all differ. The second result is scratch."""

    fusion = Fusion.ALONE
    lowering = "sort"

    def infer(self, *operands: TensorType) -> TensorType:
        return TupleType.of(*operands, *operands)


def in_order(entries: Node) -> Node:
    return build.results(Sort()(entries))[0]


def top_k(node: Node, typical: Substitution) -> tuple[Node, Node] | None:
    """By sorting whole rows, where they are too few and too long for a thread each."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.TopK)
    *outer, length = x.shape
    is_wanted = typical.integer(length) >= _SHORTEST_ROW
    if not is_wanted or typical.integer(product(outer)) > _MOST_ROWS or x.dtype.itemsize > 4:
        return None
    keys = _ranks(x) if x.dtype == F32 else build.cast(x, I64)
    keys = build.math("sub", -1, keys) if op.largest else keys
    places = build.iota(length, x.rank - 1, x.rank)
    entries = in_order(build.math("or", build.math("mul", keys, 2**32), places))
    best = build.math("and", build.take_slice(entries, x.rank - 1, 0, op.count), LONGEST_ROW)
    rows = (build.iota(size, axis, x.rank) for axis, size in enumerate(outer))
    return build.gather(x, 0, [*rows, best]), best


def _ranks(x: Node) -> Node:
    """NaN is above every number, and the two zeros are equal."""
    bits, most = build.cast(ops.Bitcast(I32)(x), I64), limits(I32)[1]
    negated = build.math("neg", build.math("and", bits, most))
    ranks = build.where(build.math("lt", bits, 0), negated, bits)
    return build.where(build.math("eq", x, x), ranks, build.scalar(most, I64))


def lower_sort(builder: KernelBuilder, node: Node) -> None:
    (entries,), (result, scratch) = node.inputs, builder.kernel.results
    if (size := entries.type.size) == 0:
        return
    length = entries.shape[-1]
    longest = min(interval(length)[1], _LONGEST)
    levels = list(takewhile(lambda bits: 1 << bits < longest, count(0, _WAY_BITS)))
    # A symbolic length skips levels in pairs, so that the last still writes the result.
    levels += [levels[-1] + _WAY_BITS] if len(levels) % 2 and not isinstance(length, int) else []
    source, target = (scratch, result) if len(levels) % 2 else (result, scratch)
    loops, at = builder.expander.loops(entries.shape)
    first = Nest(loops, flat_index(at, entries.shape), builder.expander.read(entries, at))
    write_nest(builder, first, source)
    merge = _merge(builder, entries.shape[:-1], length, source, target)
    for number, bits in enumerate(levels):
        arguments: tuple[Argument, ...] = (source, target, bits, *merge.arguments[3:])
        work = choose(length - 1 - (1 << levels[number & ~1]), size, 0)
        builder.add(replace(merge, arguments=arguments, work=work), "merged in runs")
        source, target = target, source


def _merge(
    builder: KernelBuilder, outer: tuple[Dim, ...], length: Dim, source: Node, target: Node
) -> Launch:
    """Its first arguments are the source, the target and the logarithm of the runs' length."""
    emitter = DeviceEmitter()
    function, code = emitter.function, emitter.code
    read, written, bits = function.memory(source), function.memory(target), function.argument(0)
    row, column = builder.expander.loop(product(outer)), builder.expander.loop(length)
    with emitter.across_grid([row, column]):
        origin, at = emitter.index_value(row.value * length), emitter.index_value(column.value)
        own, end = read.load((origin + at) * 8, I64), emitter.index_value(length)
        first, width = at >> bits + _WAY_BITS << bits + _WAY_BITS, code.constant(1) << bits
        starts = [first + width * way for way in range(1 << _WAY_BITS)]
        stops = [(start + width).at_most(end) for start in starts]
        # The searches take their steps together, so that their reads overlap.
        below = [Variable(code, start) for start in starts]
        with code.loop(bits + 1) as turn:
            step = width >> turn
            for found, stop in zip(below, stops, strict=True):
                later = found.get() + step
                other = read.load((origin + later.at_most(end) - 1) * 8, I64)
                found.set(((later <= stop) & (other < own)).select(later, found.get()))
        place = first
        for found, start in zip(below, starts, strict=True):
            place += found.get() - start
        written.store((origin + place) * 8, own)
    size = row.extent * length
    return function.launch(blocks_for(size), size)
