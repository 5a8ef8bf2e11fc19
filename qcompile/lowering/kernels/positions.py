"""Lists the positions of a mask, or of a vector of counts."""

from __future__ import annotations

from qcompile.ir.graph import Node
from qcompile.ir.types import BOOL, I64
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.emitter import Emitter
from qcompile.lowering.codegen.iteration import serially
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.loops.expand import Expander


def lower_positions(builder: KernelBuilder, node: Node) -> None:
    if node.inputs[0].type.size != 0:
        emitter = builder.backend.emitter()
        with emitter.shared_out([]):
            _scan(node, builder.expander, emitter)
        builder.add(emitter.function.launch(1, node.type.size), "serial scan")


def _scan(node: Node, expander: Expander, emitter: Emitter) -> None:
    (weights,), function, code = node.inputs, emitter.function, emitter.code
    loops, at = expander.loops(weights.shape)
    memory, last = (
        function.memory(node),
        code.value(emitter.index(node.shape[0] - 1)),
    )
    written = Variable(code, code.constant(0))
    with serially(emitter, loops):
        weight, start = emitter.value(expander.read(weights, at)).to(I64), written.get()
        position = code.value(emitter.index(at[0]))
        if weights.dtype == BOOL:  # written whether or not the bit is set: no branch to mispredict
            with code.when(start <= last):
                memory.store(start * 8, position)
        else:
            with code.loop(weight.at_most(last + 1 - start), start) as slot:
                memory.store(slot * 8, position)
        written.set(start + weight)
    # Only if another thread changed the weights since they were counted.
    with code.loop(last + 1 - written.get(), written.get()) as slot:
        memory.store(slot * 8, code.constant(0))
