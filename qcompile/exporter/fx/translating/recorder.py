"""The mode that translates the ops which a decomposition runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.guards import Assumptions
from qcompile.exporter.fx.restated.decompositions import op_name
from qcompile.exporter.fx.tensors import array_of
from qcompile.exporter.fx.translating.aliasing import Storage
from qcompile.ir import build
from qcompile.torch_private import (
    OpOverload,
    TorchDispatchMode,
    is_wrapper_subclass,
    pytree,
    without_dispatch_modes,
)

Arguments = tuple[Sequence[Any], dict[str, Any]]
# Translates one op, given its arguments as values and as fake tensors, and its fake result.
Apply = Callable[[OpOverload, Arguments, Arguments, Any], Any]


class Recorder(TorchDispatchMode):
    """Translates the ops that a decomposition runs on fake tensors."""

    def __init__(
        self, apply: Apply, known: list[tuple[torch.Tensor, Storage]], assumptions: Assumptions
    ) -> None:
        super().__init__()
        self._apply, self._assumptions = apply, assumptions
        self._known = {id(tensor): (tensor, storage) for tensor, storage in known}
        self.last = ""

    def storage_of(self, tensor: torch.Tensor) -> Storage:
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        real = getattr(tensor, "constant", tensor)
        if real is None:
            raise UnsupportedError("not supported")
        return Storage(build.constant(array_of(real)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        examples = (args, kwargs or {})
        if pytree.tree_any(is_wrapper_subclass, examples):
            return NotImplemented  # the subclass goes first, and its plain ops come here
        with self._assumptions.within(func.overloadpacket.__name__):
            result = func(*args, **examples[1])
        if func.namespace == "prim" or func.overloadpacket.__name__.startswith(("sym_", "is_")):
            return result
        self.last = op_name(func)
        given = pytree.tree_map_only(torch.Tensor, self.storage_of, examples)
        with without_dispatch_modes():
            values = self._apply(func, given, examples, result)
        for tensor, storage in zip(
            pytree.tree_leaves(result), pytree.tree_leaves(values), strict=False
        ):
            self._known[id(tensor)] = tensor, storage
        return result
