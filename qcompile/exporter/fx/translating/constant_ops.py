"""Runs an op in eager, at compile time, if it is refused and its operands are constant."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.restated.decompositions import op_name
from qcompile.exporter.fx.tensors import contents_of, tensor_of
from qcompile.exporter.fx.translating.aliasing import Storage
from qcompile.exporter.fx.translating.recorder import Arguments
from qcompile.exporter.layers.constants import plain_value, widens_codes
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import GraphError
from qcompile.torch_private import OpOverload, pytree, schema_of, untraced

_Walker = TypeVar("_Walker")
_Apply = Callable[[_Walker, OpOverload, Arguments, Arguments, Any], Any]
_PLAIN = (int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


def or_evaluated(apply: _Apply[_Walker]) -> _Apply[_Walker]:
    @wraps(apply)
    def either(
        walker: Any, op: OpOverload, given: Arguments, examples: Arguments, result: Any
    ) -> Any:
        try:
            return apply(walker, op, given, examples, result)
        except (UnsupportedError, GraphError):
            if not _is_pure(op) or (nodes := _evaluated(op, given)) is None:
                raise
        made, structure = pytree.tree_flatten(result)
        for node, example in zip(nodes, made, strict=True):
            list(map(walker.sizes.settled, example.shape, node.shape))
        return pytree.tree_unflatten(list(map(Storage, nodes)), structure)

    return either


def _is_pure(op: OpOverload) -> bool:
    """Whether its results are new tensors, which follow from its operands' values alone."""
    schema = schema_of(op)
    return (
        op.namespace == "aten"
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not schema.is_mutable
        and not any(x.alias_info for x in schema.returns)
        and not any(word in op_name(op) for word in ("strided", "empty", "from_file"))
    )


def _evaluated(op: OpOverload, given: Arguments) -> list[Node] | None:
    leaves, structure = pytree.tree_flatten(given)
    operands = []
    with untraced():
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Storage) and isinstance(node := leaf.read(), Node):
                if (value := plain_value(node)) is None:
                    return None
                operands.append(node)
                leaves[at] = tensor_of(np.array(value))
            elif not isinstance(leaf, _PLAIN):
                return None
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        try:
            results = pytree.tree_leaves(op(*args, **kwargs))
            if not results or not all(isinstance(x, torch.Tensor) for x in results):
                return None
            nodes = [build.constant(contents_of(x.contiguous())) for x in results]
        except (RuntimeError, ValueError, IndexError, UnsupportedError):
            return None
    return None if any(widens_codes(operands, x.dtype) for x in nodes) else nodes
