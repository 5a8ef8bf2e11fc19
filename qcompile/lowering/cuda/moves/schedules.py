"""How a nest runs on a GPU: a warp or a block for each row that is reduced, else in vectors."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from qcompile.ir import ops
from qcompile.ir.arithmetic import ceil_divide, choose, maximum, minimum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Substitution, product, total
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.emitter import is_vectorizable
from qcompile.lowering.codegen.iteration import serially
from qcompile.lowering.codegen.nest_writer import NestWriter
from qcompile.lowering.cuda.code import BLOCK_THREADS, WARP
from qcompile.lowering.cuda.emitter import DeviceEmitter
from qcompile.lowering.cuda.fragments import MOST_BLOCKS, MULTIPROCESSORS
from qcompile.lowering.cuda.moves.runs import LARGE_BYTES, Runs, by_vectors, runs_of
from qcompile.lowering.loops.nests import Nest, linearize
from qcompile.lowering.loops.scalar import Apply, Branch, Reduction, Scalar, walk
from qcompile.lowering.planning.kernel import CallFrame
from qcompile.runtime import frame

_LONG_ROW, _SHORTEST_BLOCK_ROW = 2048, 512
_FEW_ROWS = 8 * MULTIPROCESSORS


def blocks_for(threads: Dim) -> Dim:
    return minimum(maximum(ceil_divide(threads, BLOCK_THREADS), 1), MOST_BLOCKS)


def unless_failed(emitter: DeviceEmitter, result: Node) -> AbstractContextManager[None]:
    """Guards a write in place. The host has not yet seen whether a check failed."""
    if not isinstance(result.op, ops.Write):
        return nullcontext()
    flag = emitter.code.words_at(emitter.function.argument(CallFrame()))
    return emitter.code.when(flag.load(frame.STATUS).equals(0))


def write_nest(builder: KernelBuilder, whole: Nest, result: Node, accumulate: bool = False) -> None:
    """A move of symbolic size has a kernel for small calls and another for large ones."""
    new_loop, typical = builder.expander.loop, builder.typical
    nests, large = linearize(whole, new_loop), LARGE_BYTES // result.dtype.itemsize

    def planned(size: int | None) -> list[Runs | None]:
        sizes = (typical.integer(x.size) if size is None else size for x in nests)
        pairs = zip(nests, sizes, strict=True)
        return [None if accumulate else runs_of(x, result.dtype, typical, n) for x, n in pairs]

    plans, spare = [(planned(None), whole.size)], whole.size - large
    if _is_move(whole) and not isinstance(is_large := choose(spare, 1, 0), int):
        few, many = planned(0), planned(large)
        if few != many:
            plans = [(few, choose(spare, 0, whole.size)), (many, is_large * whole.size)]
    for plan, work in plans:
        emitter, threads, names = DeviceEmitter(), list[Dim](), list[str]()
        emitter.share_tables(whole.value)
        with unless_failed(emitter, result):
            for nest, runs in zip(nests, plan, strict=True):
                writer = NestWriter(emitter, nest, result, new_loop, accumulate)
                with _unless_empty(emitter, nest, whole), emitter.guarded():
                    name, count = _by_teams(writer, emitter, typical) or (
                        by_vectors(writer, emitter, runs) if runs else _by_elements(writer, emitter)
                    )
                names.append(name)
                threads.append(count)
        builder.add(emitter.function.launch(blocks_for(total(threads)), work), *names)


def _unless_empty(emitter: DeviceEmitter, nest: Nest, whole: Nest) -> AbstractContextManager[None]:
    if nest.size == whole.size:  # then nothing is launched
        return nullcontext()
    return emitter.code.when(emitter.index_value(nest.size) > 0)


def _is_move(nest: Nest) -> bool:
    """Whether it computes nothing for each element, or only rescales it."""
    last = nest.loops[-1:]
    return not any(
        isinstance(x, Reduction) or (isinstance(x, Apply) and not isinstance(x.op, ops.Lookup))
        for x in walk(nest.value)
        if isinstance(x, Scalar) and not x.symbols.isdisjoint(last)
    )


def team_for(rows: int, length: int) -> int:
    """How many threads share a row."""
    is_long = length >= (_SHORTEST_BLOCK_ROW if rows < _FEW_ROWS else _LONG_ROW)
    return BLOCK_THREADS if is_long else WARP


def team_name(team: int) -> str:
    return f"a {'warp' if team == WARP else 'block'} for each row"


def _by_teams(
    writer: NestWriter, emitter: DeviceEmitter, typical: Substitution
) -> tuple[str, Dim] | None:
    nest = writer.nest
    long = [
        x
        for x in walk(nest.value)
        if isinstance(x, Reduction)
        and not (isinstance(steps := product(x.dims), int) and steps < WARP)
        and (
            is_vectorizable(x.body, x.loops[-1], (0, 1))
            or not nest.loops
            or not is_vectorizable(x.body, nest.loops[-1], (0, 1))
        )
    ]
    if not long or nest.ordered or writer.accumulate:
        return None
    depends = frozenset().union(*(x.symbols for x in long))
    count = max((at + 1 for at, loop in enumerate(nest.loops) if loop in depends), default=0)
    rows, columns = nest.loops[:count], nest.loops[count:]
    if any(isinstance(x, Branch) and not x.symbols.isdisjoint(columns) for x in walk(nest.value)):
        return None
    row_count = product([loop.extent for loop in rows])
    length = max(typical.integer(product(x.dims)) for x in long)
    emitter.divergent = set()
    emitter.team = team = team_for(typical.integer(row_count), length)
    with emitter.across_grid(rows, team):
        if columns:
            with emitter.across_team(columns):
                writer.copy(1)
        else:
            value = emitter.value(nest.value)
            with (
                emitter.code.when((emitter.function.thread & team - 1).equals(0)),
                emitter.guarded(),
            ):
                writer.store(value)
    emitter.divergent = None
    return team_name(team), row_count * team


def _by_elements(writer: NestWriter, emitter: DeviceEmitter) -> tuple[str, Dim]:
    """Writes that may meet one element stay in one thread, and in order."""
    free = [loop for loop in writer.nest.loops if loop not in writer.nest.ordered]
    with (
        emitter.across_grid(free),
        serially(emitter, [x for x in writer.nest.loops if x not in free]),
    ):
        writer.copy(1)
    return "an element for each thread", product([loop.extent for loop in free])
