"""The back-end interface, for a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node
from qcompile.ir.polynomial import Dim, Substitution, product, total
from qcompile.lowering.backend import Backend, KernelBuilder, Linker
from qcompile.lowering.codegen import tables
from qcompile.lowering.codegen.channel_lines import AlongLines, with_lines
from qcompile.lowering.codegen.llvm import LlvmCode, generate
from qcompile.lowering.codegen.memory import BufferWords
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cpu import toolchain
from qcompile.lowering.cpu.attention import lower_attention, prepare_attention, stored_operands
from qcompile.lowering.cpu.attention.paged import lower_paged_attention
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa import instruction_set_for
from qcompile.lowering.cpu.pieces import FORMULA_COST, PIECE_BYTES, SCALAR_COST, piece_count
from qcompile.lowering.cpu.products import routes_for, steady_routes
from qcompile.lowering.cpu.reorder import lower_reorder, reordered_in_place
from qcompile.lowering.cpu.schedules import SCHEDULES
from qcompile.lowering.cpu.schedules.writer import CpuNestWriter
from qcompile.lowering.kernels import LOWERINGS
from qcompile.lowering.kernels.loops import part_nest
from qcompile.lowering.kernels.scan import prepare_scans, scan_lowerings, stored_for_scans
from qcompile.lowering.loops.nests import Nest, linearize
from qcompile.lowering.loops.scalar import Apply, Reduction, Segment, walk
from qcompile.lowering.planning.kernel import Launch
from qcompile.lowering.planning.margins import parts_of, with_margins
from qcompile.lowering.products.route import lower_routed, prepare_products
from qcompile.targets import Target

_SCAN_TERMS = 1 << 13  # of a piece


class CpuBackend(Backend):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.isa = instruction_set_for(target)
        self.routes = routes_for(self.isa)
        self.lowerings = {
            **LOWERINGS,
            "route": self._lower_product,
            "attention": partial(lower_attention, self.isa),
            "paged_attention": partial(lower_paged_attention, self.isa),
            "reorder": partial(lower_reorder, self.isa),
            **scan_lowerings(self.isa.floats.n, lambda _, terms: piece_count(terms, _SCAN_TERMS)),
        }

    def prepare(self, graph: Graph) -> tuple[Graph, set[Node]]:
        typical = Substitution(graph.hints)
        graph = graph.map_graphs(
            lambda x: x.map_nodes(lambda _, node: with_margins(with_lines(node, typical)))
        )
        routes = steady_routes(self.isa, self.routes) if graph.block_tokens else self.routes
        graph = prepare_scans(reordered_in_place(graph))
        graph, stored = prepare_products(prepare_attention(graph, self.isa), routes)
        return graph, stored | stored_operands(graph) | stored_for_scans(graph)

    def emitter(self) -> CpuEmitter:
        return CpuEmitter(self.isa)

    def pieces(self, steps: Dim) -> Dim:
        return piece_count(steps * SCALAR_COST)

    def _lower_product(self, builder: KernelBuilder, node: Node) -> None:
        *margins, (inside, _) = parts_of(builder.result)
        lower_routed(replace(builder, result=inside), node)
        if margins:
            nests = [part_nest(builder.expander, *x, builder.result.shape) for x in margins]
            builder.add(self._launch(builder, nests, False)[0], "margins")

    def write_nest(self, builder: KernelBuilder, whole: Nest, *, accumulate: bool = False) -> None:
        launch, names = self._launch(builder, [whole], accumulate)
        builder.add(launch, *names)

    def _launch(
        self, builder: KernelBuilder, wholes: list[Nest], accumulate: bool
    ) -> tuple[Launch, list[str]]:
        """All the nests of a kernel share each piece, so they touch the same memory at one time."""
        emitter, new_loop = self.emitter(), builder.expander.loop
        nests = [nest for whole in wholes for nest in linearize(whole, new_loop)]
        work, names = list[Dim](), list[str]()
        with emitter.function.piece_by_piece() if len(nests) > 1 else nullcontext():
            written = [self._write(builder, emitter, nest, accumulate) for nest in nests]
        for nest, (name, writer) in zip(nests, written, strict=True):
            is_scalar = name.startswith("single")
            methods = self._table_methods(nest, is_scalar and not name.endswith("vectors"))
            names.append(", ".join([name, *methods]))
            work.append(nest.size * (SCALAR_COST if is_scalar else writer.widest_bytes))
            work += nest.size * (writer.formulas * FORMULA_COST), *_bytes_reduced(nest)
        pieces = piece_count(total(work), PIECE_BYTES * (1 + len(nests) // 8))
        return emitter.function.launch(pieces, total([x.size for x in wholes])), names

    def _write(
        self, builder: KernelBuilder, emitter: CpuEmitter, nest: Nest, accumulate: bool
    ) -> tuple[str, CpuNestWriter]:
        new_loop, typical = builder.expander.loop, builder.typical
        writer = CpuNestWriter(emitter, nest, builder.result, new_loop, accumulate, typical=typical)
        with emitter.code.when(emitter.index_value(nest.size) > 0), emitter.guarded():
            return next(filter(None, (schedule(writer) for schedule in SCHEDULES))), writer

    def _table_methods(self, nest: Nest, is_scalar: bool) -> list[str]:
        lookups = [(x.op, x.children[0]) for x in walk(nest.value) if isinstance(x, Apply)]
        methods = (
            "table" if is_scalar else tables.method(op, codes.dtype, self.isa.intrinsics)
            for op, codes in lookups
            if isinstance(op, ops.Lookup)
        )
        has_lines = not is_scalar and any(isinstance(op, AlongLines) for op, _ in lookups)
        return [*dict.fromkeys(methods), *["fixed-point rescale by channel"] * has_lines]

    def failure_address(self, call: BufferWords, call_address: Value) -> Value:
        return call_address

    def read_word(self, code: LlvmCode, call: BufferWords, address: Value) -> Value:
        return code.words_at(address).load(0)

    def linker(self) -> AbstractContextManager[Linker]:
        return toolchain.linker(self.compiler, self.isa.processor)

    def listing(self, number: int, kernel: Launch) -> tuple[str, str]:
        functions = {f"{toolchain.KERNEL_PREFIX}{number}": kernel.function}
        functions |= {routine.name: routine.function for routine in kernel.routines}
        modules = (generate({name: x}, self.isa.processor) for name, x in functions.items())
        return "s", "".join(module.inspect_source("asm") for module in modules)


def _bytes_reduced(nest: Nest) -> Iterator[Dim]:
    for item in walk(nest.value):
        if isinstance(item, Reduction):
            rows = (loop.extent for loop in nest.loops if loop in item.symbols)
            yield product(rows) * product(item.dims) * item.dtype.itemsize
        elif isinstance(item, Segment) and nest.loops:
            yield item.loop.extent * nest.loops[-1].extent * item.dtype.itemsize
