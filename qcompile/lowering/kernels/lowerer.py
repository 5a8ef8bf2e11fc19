"""Lowers each stored node, by the lowering that its anchor declares, and checks its indices."""

from __future__ import annotations

from collections.abc import Container, Sequence

from qcompile.errors import UnsupportedError
from qcompile.ir import ops
from qcompile.ir.graph import Fusion, Node, topological
from qcompile.ir.polynomial import Substitution
from qcompile.lowering.backend import Backend, KernelBuilder
from qcompile.lowering.codegen.numbering import Numbering
from qcompile.lowering.kernels.repeats import Repeats
from qcompile.lowering.loops.expand import Expander
from qcompile.lowering.loops.scalar import Checked
from qcompile.lowering.planning.fusion import is_given
from qcompile.lowering.planning.kernel import Launch, LoweredKernel


class Lowerer:
    def __init__(
        self, backend: Backend, typical: Substitution, numbering: Numbering, repeats: Repeats
    ) -> None:
        self._backend, self._typical, self._number = backend, typical, numbering
        self._checked: set[Node] = set()
        self._repeats = repeats

    def __call__(
        self, node: Node, results: Sequence[Node], stored: Container[Node]
    ) -> LoweredKernel:
        fused = [x for x in topological(node.inputs, stored) if not is_given(x)]
        kernel = LoweredKernel(node, results, [*fused, node])
        kernel.checks = [
            x for x in kernel.fused if isinstance(x.op, ops.CheckIndex) and x not in self._checked
        ]
        self._checked.update(kernel.checks)
        if not self._repeats.reuse(kernel):
            self._write(kernel, stored)
        for launch in kernel.launches:  # so that their code is generated while the rest are lowered
            self._number(launch)
        return kernel

    def _write(self, kernel: LoweredKernel, stored: Container[Node]) -> None:
        anchor = next((x for x in kernel.fused if x.op.fusion is Fusion.PRODUCT), kernel.node)
        lowering, expander = self._backend.lowerings.get(anchor.op.lowering), Expander(stored)
        if lowering is None:
            raise UnsupportedError(f"{anchor.origin}: not supported on {self._backend.target.name}")
        lowering(KernelBuilder(self._backend, kernel, expander, self._typical, kernel.node), anchor)
        unfused = [x for x in kernel.checks if x not in expander.fused_checks and x.type.size != 0]
        passes = [Expander(stored) for _ in unfused]
        kernel.launches[:0] = filter(None, map(self._check, unfused, passes))
        self._repeats.remember(kernel, expander.inlined.union(*(x.inlined for x in passes)))

    def _check(self, check: Node, expander: Expander) -> Launch | None:
        emitter = self._backend.emitter()
        loops, at = expander.loops(check.shape)
        index = expander.compute(check, at)
        if not isinstance(index, Checked):  # proved to be in range
            return None
        with emitter.shared_out(loops):
            emitter.value(Checked(check, index.name, index.children[0], reports=True))
        return emitter.function.launch(self._backend.pieces(check.type.size), check.type.size)
