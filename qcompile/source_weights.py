"""A compiled model keeps its source's graph for validation, but not its weights in memory.

While the source lives, the graph shares them. After that they lie in a temporary file, which has
no name, and which only validation reads.
"""

from __future__ import annotations

import shutil
import tempfile
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from qcompile.exporter.captured import Captured
from qcompile.host.files import largest_file
from qcompile.host.memory import return_freed_memory
from qcompile.ir import ops
from qcompile.ir.graph import Node, topological
from qcompile.ir.types import U8

_FEWEST_BYTES, _ALIGNMENT = 16 << 20, 64
_SHARE_OF_DISK = 4


def release_with(source: Any, captured: Captured) -> None:
    """`source` is None if the graph shares its weights with nothing that the caller holds."""
    constants = _large_constants(captured)
    if sum(x.value.nbytes for x in constants) < _FEWEST_BYTES:
        return
    if source is None:
        _move_to_file(constants)
        return
    for constant in constants:  # from now on, moving it does not change its hash
        constant.move_to(constant.value)
    graph = weakref.ref(captured)

    def release() -> None:
        if (kept := graph()) is not None:
            _move_to_file(_large_constants(kept))

    with suppress(TypeError):  # an object with slots may take no weak reference
        weakref.finalize(source, release).atexit = False


def _large_constants(captured: Captured) -> list[ops.Constant]:
    named = [*captured.tensors.values(), *(x for c in captured.calls for x in c.operands)]
    nodes = [*captured.graph.all_nodes(), *topological(x for x in named if isinstance(x, Node))]
    found = {id(x.op): x.op for x in nodes if isinstance(x.op, ops.Constant)}
    return [x for x in found.values() if not x.is_compared_by_value and all(x.value.strides)]


def _move_to_file(constants: list[ops.Constant]) -> None:
    """If the disk has no room, they stay where they are."""
    size = sum(x.value.nbytes + _ALIGNMENT for x in constants)
    with suppress(OSError), tempfile.TemporaryFile() as file:
        room = shutil.disk_usage(tempfile.gettempdir()).free // _SHARE_OF_DISK
        if size > min(room, largest_file()):
            return
        starts = []
        for constant in constants:
            starts.append(file.seek(-file.tell() % _ALIGNMENT, 1))
            file.write(np.ascontiguousarray(constant.value).reshape(-1).view(U8).data)
        file.flush()
        whole = np.asarray(np.memmap(file, U8, "c"))
        for constant, start in zip(constants, starts, strict=True):
            constant.move_to(whole[start : start + constant.value.nbytes])
    return_freed_memory()
