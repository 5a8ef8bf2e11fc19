"""Refuses a Python number outside its tensor's dtype, wherever eager does.

Eager wraps such a number in some ops and raises in others, and the fake tensors of a trace do
neither. So eager itself is asked, on small tensors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.sizes import TorchSizes
from qcompile.exporter.fx.tensors import hint_of
from qcompile.exporter.fx.translating.recorder import Arguments
from qcompile.torch_private import OpOverload, pytree, schema_of, untraced

# Other arguments are sizes, axes and the like, except the bounds of random integers.
_BOUNDS = {"low", "high", "from", "to"}
_VALUE_TYPES = {"number", "float", "Tensor", "Optional[number]", "Optional[float]"}
_INTEGERS = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64)
_LARGEST_SIZE = 2**63 - 1


def require_fitting(op: OpOverload, examples: Arguments, result: Any, sizes: TorchSizes) -> None:
    """A symbolic size that serves as a number is checked at each call.

    Not so in `arange`, where a trial with a large one would fill the memory.
    """
    if op.namespace != "aten":
        return
    names = (x.name for x in schema_of(op).arguments)
    given = dict(zip(names, examples[0], strict=False)) | examples[1]
    for name, dtype in _suspects(op, given, result):
        value, kind = given[name], str(dtype).removeprefix("torch.")
        low, high = _limits(dtype)
        if not isinstance(value, torch.SymInt):
            if not (low <= value <= high) and _only_fails_with(op, given, name, value):
                raise UnsupportedError(
                    f"{value} is outside the range of {kind}, so eager refuses it"
                )
        elif high < _LARGEST_SIZE and op.overloadpacket is not torch.ops.aten.arange:
            size, text = sizes.dim(value), f"{sizes.dim(value)} to lie in the range of {kind}"
            if _only_fails_with(op, given, name, 2 * int(high) + 2):
                sizes.require(int(high) - size, text)
            # Some ops take a negative number for an unsigned dtype, down to minus its largest.
            for least in (int(low), -int(high))[: 1 + (not low)]:
                if _only_fails_with(op, given, name, 2 * least - 1):
                    sizes.require(size - least, text)
                    break


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def _suspects(op: OpOverload, given: dict[str, Any], result: Any) -> Iterator[tuple[str, Any]]:
    """Each argument that is a number, with each dtype that it might be converted to."""
    tensors = (x for x in pytree.tree_leaves((result, given)) if isinstance(x, torch.Tensor))
    dtypes = [x.dtype for x in tensors if x.is_floating_point() or x.dtype in _INTEGERS]
    for argument in schema_of(op).arguments:
        is_number = isinstance(value := given.get(argument.name), int | float | torch.SymInt)
        if is_number and (str(argument.type) in _VALUE_TYPES or argument.name in _BOUNDS):
            is_special = isinstance(value, float) and not math.isfinite(value)
            for dtype in dict.fromkeys(dtypes):
                if not (is_special and dtype.is_floating_point):
                    yield argument.name, dtype


def _only_fails_with(op: OpOverload, given: dict[str, Any], name: str, value: float) -> bool:
    """The op must run with a harmless number, or else the trial's own tensors are at fault."""
    for largest, element in (2, 1), (math.inf, 0):
        if _runs(op, given | {name: value}, largest, element):
            return False
        if any(_runs(op, given | {name: type(value)(x)}, largest, element) for x in (1, 100)):
            return True
    return False


def _runs(op: OpOverload, given: dict[str, Any], largest: float, element: int) -> bool:
    def real(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            shape = [int(min(hint_of(size), largest)) for size in x.shape]
            return torch.full(shape, element, dtype=x.dtype, device="cpu")
        if isinstance(x, torch.device):
            return torch.device("cpu")
        return hint_of(x) if isinstance(x, torch.SymInt) else x

    failures = RuntimeError, ValueError, IndexError, TypeError, OverflowError
    with untraced(), torch.random.fork_rng(devices=[]), suppress(*failures):
        op(**pytree.tree_map(real, given))
        return True
    return False
