"""A call as plain named arrays, which is all that a session or a file of arrays can give."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from qcompile.runtime.calls.tensors import QuantizedArray, parts_of
from qcompile.runtime.memory import Array
from qcompile.signature import FixedSpec, Leaf, Signature, SizeSpec, TensorSpec


def specs_of(leaves: Sequence[Leaf]) -> list[TensorSpec | SizeSpec]:
    """One for each array. A native tensor is three, and a value that was compiled in is none."""
    kept = (x for x in leaves if not isinstance(x, FixedSpec))
    return [part for x in kept for part in (x.parts if isinstance(x, TensorSpec) else [x])]


def arguments(signature: Signature, arrays: Iterable[Array]) -> tuple[Any, ...]:
    """The positional arguments, from an array for each of `specs_of(signature.inputs)`."""
    given = iter(arrays)
    leaves = (_leaf(spec, given) for spec in signature.inputs)
    return tuple(structure.fill(leaves) for structure in signature.arguments)


def _leaf(spec: Leaf, given: Iterator[Array]) -> Any:
    if isinstance(spec, FixedSpec):
        return spec.value
    array = next(given)
    if isinstance(spec, SizeSpec):
        return array.item() if array.size == 1 else array
    return array if spec.scheme is None else QuantizedArray(array, next(given), next(given))


def results(signature: Signature, result: Any) -> list[Array]:
    """An array for each of `specs_of(signature.outputs)`."""
    pairs = zip(signature.outputs, signature.result.flatten(result, "result"), strict=True)
    leaves = (x for spec, x in pairs if not isinstance(spec, FixedSpec))
    return [np.asarray(part, order="C") for leaf in leaves for part in parts_of(leaf)]
