"""Top-k and sorts. A warp picks a few entries of a row; for more, whole rows are merged."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import count, pairwise, takewhile

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import choose, flat_index, interval
from qcompile.ir.graph import Fusion, Node, Op
from qcompile.ir.ops.selection import LONGEST_ROW
from qcompile.ir.polynomial import Dim, Substitution, product
from qcompile.ir.types import F32, I32, I64, TensorType, TupleType, limits
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.cuda.code import WARP
from qcompile.lowering.cuda.emitter import DeviceEmitter
from qcompile.lowering.cuda.moves.schedules import blocks_for, write_nest
from qcompile.lowering.loops.nests import Nest
from qcompile.lowering.planning.kernel import Argument, Launch

_WAY_BITS = 3  # each launch merges eight runs
_LONGEST = 2**36  # more entries than a GPU holds
_MOST_PICKED = 16  # each takes two registers
_LONGEST_PICKED_ROW, _FEW_ROWS = 8192, 1024


@dataclass(frozen=True)
class Sort(Op):
    """Of the last axis, whose int64 entries all differ. The second result is scratch."""

    fusion = Fusion.ALONE
    lowering = "sort"

    def infer(self, *operands: TensorType) -> TensorType:
        return TupleType.of(*operands, *operands)


@dataclass(frozen=True)
class Least(Op):
    """The first `count` entries that `Sort` would give."""

    count: int
    fusion = Fusion.ALONE
    lowering = "least"

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I64, (*operands[0].shape[:-1], self.count))


def in_order(entries: Node) -> Node:
    return build.results(Sort()(entries))[0]


def top_k(node: Node, typical: Substitution) -> tuple[Node, Node] | None:
    """None where a row is so short that one thread may take it, or its elements so wide."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.TopK)
    *outer, length = x.shape
    if typical.integer(length) < WARP or x.dtype.itemsize > 4:
        return None
    keys = _ranks(x) if x.dtype == F32 else build.cast(x, I64)
    keys = build.math("sub", -1, keys) if op.largest else keys
    places = build.iota(length, x.rank - 1, x.rank)
    entries = build.math("or", build.math("mul", keys, 2**32), places)
    fills_warps = (
        typical.integer(length) <= _LONGEST_PICKED_ROW
        or typical.integer(product(outer)) > _FEW_ROWS
    )
    if isinstance(op.count, int) and 0 < op.count <= _MOST_PICKED and fills_warps:
        entries = Least(op.count)(entries)
    else:
        entries = build.take_slice(in_order(entries), x.rank - 1, 0, op.count)
    best = build.math("and", entries, LONGEST_ROW)
    rows = (build.iota(size, axis, x.rank) for axis, size in enumerate(outer))
    return build.gather(x, 0, [*rows, best]), best


def _ranks(x: Node) -> Node:
    """NaN is above every number, and the two zeros are equal."""
    bits, most = build.cast(ops.Bitcast(I32)(x), I64), limits(I32)[1]
    negated = build.math("neg", build.math("and", bits, most))
    ranks = build.where(build.math("lt", bits, 0), negated, bits)
    return build.where(build.math("eq", x, x), ranks, build.scalar(most, I64))


def lower_least(builder: KernelBuilder, node: Node) -> None:
    """Each lane keeps the least of its own entries in order, and then the lanes' heads compete."""
    (entries,), wanted, expander = node.inputs, node.shape[-1], builder.expander
    assert isinstance(wanted, int)
    if (size := node.type.size) == 0:
        return
    emitter, outer = DeviceEmitter(), entries.shape[:-1]
    function, code, none = emitter.function, emitter.function.code, limits(I64)[1]
    (rows, at), column = expander.loops(outer), expander.loop(entries.shape[-1])
    emitter.divergent = set()
    with emitter.across_grid(rows, WARP):
        kept = [Variable(code, code.constant(none)) for _ in range(wanted)]
        with emitter.across_team([column]):
            entry = emitter.value(expander.read(entries, (*at, column.value)))
            with code.when(entry < kept[-1].get()):
                for each in kept:
                    before = each.get()
                    each.set(before.at_most(entry))
                    entry = before.at_least(entry)
        lane, own = function.thread & WARP - 1, Variable(code, code.constant(none))
        with code.loop(wanted) as place:
            least = kept[0].get()
            for mask in (1, 2, 4, 8, 16):
                least = least.at_most(code.exchange(least, mask))
            own.set(lane.equals(place).select(least, own.get()))
            with code.when(least.equals(kept[0].get())):
                for each, following in pairwise(kept):
                    each.set(following.get())
                kept[-1].set(code.constant(none))
        start = emitter.index_value(flat_index(at, outer) * wanted)
        with code.when(lane < wanted):
            function.memory(builder.result).store((start + lane) * 8, own.get())
    launch = function.launch(blocks_for(product(outer) * WARP), size)
    builder.add(launch, "the best of each row, by a warp")


def lower_sort(builder: KernelBuilder, node: Node) -> None:
    """Each thread finds one entry's place among eight runs, by binary searches."""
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
