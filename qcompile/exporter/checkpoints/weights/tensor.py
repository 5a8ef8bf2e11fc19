"""A tensor of floats that holds only a checkpoint's codes and scales.

It takes the place of a weight in any module. An op on it decodes it first, so eager is the
definition, and the exporter translates the same steps.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from qcompile.errors import UnsupportedError
from qcompile.exporter.checkpoints.weights.coding import Coding
from qcompile.exporter.checkpoints.weights.rounding import Rounding
from qcompile.torch_private import (
    make_wrapper_subclass,
    pytree,
    schema_of,
    without_subclass_functions,
)

# Parts that say how to prepare the data. Each is one row: the order in which the terms are stored,
# and a fixed scale and zero point to round by.
FOR_DATA = ("order", "data_scale", "data_zero")
_MATMULS = (
    torch.matmul,
    torch.Tensor.matmul,
    torch.Tensor.__matmul__,
    torch.ops.aten.matmul.default,
)
_GROUPED = ("_grouped_mm", "grouped", "grouped_mm_fallback")
# With the position of the data. The weights come next.
_PRODUCTS = {"mm": 0, "addmm": 1, "matmul": 0, **dict.fromkeys(_GROUPED, 0)}


@dataclass(frozen=True)
class Recipe:
    coding: Coding
    rounding: Rounding | None = None
    dtype: torch.dtype = torch.float32
    is_turned: bool = False  # whether the last two axes are swapped


class PackedWeight(torch.Tensor):
    recipe: Recipe
    part_names: tuple[str, ...]

    @staticmethod
    def __new__(cls: type, parts: Mapping[str, torch.Tensor], recipe: Recipe) -> Any:
        *outer, rows, _ = (first := parts["stored0"]).shape
        last = (recipe.coding.terms, rows) if recipe.is_turned else (rows, recipe.coding.terms)
        return make_wrapper_subclass(cls, (*outer, *last), dtype=recipe.dtype, device=first.device)

    def __init__(self, parts: Mapping[str, torch.Tensor], recipe: Recipe) -> None:
        vars(self).update(parts, part_names=tuple(parts), recipe=recipe)

    @classmethod
    def of(
        cls, coding: Coding, stored: Sequence[torch.Tensor], order: torch.Tensor | None = None
    ) -> PackedWeight:
        coding.check(stored)
        parts = {f"stored{at}": x.contiguous() for at, x in enumerate(stored)}
        return cls(parts | ({} if order is None else {"order": order[None]}), Recipe(coding))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, {self.recipe.coding.form})"

    def __tensor_flatten__(self) -> tuple[list[str], Recipe]:
        return list(self.part_names), self.recipe

    @staticmethod
    def __tensor_unflatten__(parts: Mapping[str, Any], recipe: Recipe, *_: Any) -> PackedWeight:
        return PackedWeight(parts, recipe)

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in self.part_names}

    def mapped(self, function: Callable[[torch.Tensor], torch.Tensor], **new: Any) -> PackedWeight:
        parts = {name: function(x) for name, x in self.parts.items()}
        return PackedWeight(parts, replace(self.recipe, **new))

    def with_rows(self, pick: Callable[[torch.Tensor], torch.Tensor]) -> PackedWeight:
        parts = {name: x if name in FOR_DATA else pick(x) for name, x in self.parts.items()}
        return PackedWeight(parts, self.recipe)

    def rounding(self, rounding: Rounding | None, *fixed: torch.Tensor) -> PackedWeight:
        """The same weights, in a layer that rounds its data so."""
        parts = {name: x for name, x in self.parts.items() if name not in FOR_DATA[1:]}
        parts |= {name: x.reshape(1, 1) for name, x in zip(FOR_DATA[1:], fixed, strict=False)}
        return PackedWeight(parts, replace(self.recipe, rounding=rounding))

    def in_stored_order(self) -> torch.Tensor:
        stored = [x for name, x in self.parts.items() if name not in FOR_DATA]
        real = self.recipe.coding.decoded(stored).to(self.recipe.dtype)
        return real.transpose(-2, -1) if self.recipe.is_turned else real

    def dequantize(self) -> torch.Tensor:
        real = self.in_stored_order()
        if (order := self.parts.get("order")) is None:
            return real
        places = order.argsort(-1).transpose(-2, -1) if self.recipe.is_turned else order.argsort(-1)
        return real.gather(-1 - self.recipe.is_turned, places.expand(real.shape))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            if func in _MATMULS and _is_left_layer(*args):
                return _linear(args[1].mT, args[0]).mT
            return (_linear if func is F.linear else func)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _KEEPING and (kept := _KEEPING[name](func, *args, **kwargs)) is not None:
            return kept
        if (at := _PRODUCTS.get(name)) is not None and _is_layer(*args[at : at + 2]):
            data, weights, *rest = args[at:]
            ends = (rest or [kwargs.get("offs")])[0] if name in _GROUPED else None
            if (ends is None) == (weights.dim() == 2):
                data = _prepared(data, weights, ends)
                return func(*args[:at], data, weights.in_stored_order(), *rest, **kwargs)
        if schema_of(func).is_mutable and isinstance(args[0], cls):
            raise UnsupportedError(f"a checkpoint's weights cannot be written to, as {name} would")
        args, kwargs = pytree.tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """PyTorch's own would repeat the weights for each matrix of some batches."""
    rows = input.reshape(-1, input.shape[-1])
    sums = torch.mm(rows, weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return sums.reshape(*input.shape[:-1], sums.shape[1])


def _is_left_layer(weights: torch.Tensor, data: Any = None) -> bool:
    """As Mamba multiplies its steps."""
    is_packed = isinstance(weights, PackedWeight) and not weights.recipe.is_turned
    is_plain = isinstance(data, torch.Tensor) and not isinstance(data, PackedWeight)
    return is_packed and is_plain and weights.dim() == 2 <= data.dim()


def _is_layer(data: torch.Tensor, weights: torch.Tensor) -> bool:
    is_packed = isinstance(weights, PackedWeight) and weights.recipe.is_turned
    return is_packed and not isinstance(data, PackedWeight)


def _prepared(data: torch.Tensor, weights: PackedWeight, ends: torch.Tensor | None) -> torch.Tensor:
    """`ends` has the end of each expert's rows."""
    rows = data.reshape(-1, data.shape[-1])
    own = {name: x for name, x in weights.parts.items() if name in FOR_DATA}
    if ends is not None and own:
        numbers = torch.arange(rows.shape[0], device=rows.device)
        experts = (numbers[:, None] >= ends[:-1]).sum(1)
        own = {name: x[:, 0][experts] for name, x in own.items()}
    if (order := own.pop("order", None)) is not None:
        rows = rows.index_select(1, order[0]) if ends is None else rows.gather(1, order)
    if weights.recipe.rounding:
        rows = weights.recipe.rounding(rows.float(), *own.values()).to(data.dtype)
    return rows.reshape(data.shape)


def _copied(_: Any, x: PackedWeight, dtype: Any = None, device: Any = None, **__: Any) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        return None
    return x.mapped(lambda part: part.to(device or part.device), dtype=dtype or x.dtype)


def _turned(_: Any, x: PackedWeight, first: int = 0, second: int = 1) -> PackedWeight | None:
    if {first % x.dim(), second % x.dim()} != {x.dim() - 2, x.dim() - 1}:
        return None
    return x.mapped(lambda part: part, is_turned=not x.recipe.is_turned)


def _selected(func: Any, x: PackedWeight, axis: int, index: int) -> PackedWeight | None:
    is_expert = x.dim() == 3 and axis == 0
    return x.mapped(lambda part: func(part, 0, index)) if is_expert else None


def _looked_up(_: Any, table: Any, indices: torch.Tensor, *__: Any, **___: Any) -> Any:
    """Eager decodes only these rows. A trace names the whole table, which a product may share."""
    if type(table.parts["stored0"]) is not torch.Tensor or table.recipe.is_turned:
        return None
    rows = table.with_rows(lambda x: x.index_select(0, indices.flatten())).dequantize()
    return rows.reshape(*indices.shape, table.shape[1])


def _joined(func: Any, members: Sequence[Any], axis: int = 0) -> PackedWeight | None:
    """As transformers stacks a checkpoint's experts, and joins their matrices."""
    first, is_stack = members[0], func is torch.ops.aten.stack.default
    if not all(isinstance(x, PackedWeight) for x in members) or first.recipe.is_turned:
        return None
    if axis % (first.dim() + is_stack) > first.dim() - 2:
        return None
    if any((x.recipe, x.part_names) != (first.recipe, first.part_names) for x in members):
        return None
    parts = {}
    for name in first.part_names:
        each = [x.parts[name] for x in members]
        if name not in FOR_DATA or is_stack or axis % first.dim() < first.dim() - 2:
            parts[name] = func(each, axis)
        elif all(torch.equal(x, each[0]) for x in each):
            parts[name] = each[0]
        else:
            return None
    return PackedWeight(parts, first.recipe)


# These give None where they cannot keep the codes.
_KEEPING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["detach", "alias", "clone"], lambda func, x, **_: x.mapped(func)),
    "_to_copy": _copied,
    **dict.fromkeys(["t", "transpose"], _turned),
    **dict.fromkeys(["cat", "stack"], _joined),
    "select": _selected,
    "embedding": _looked_up,
    "linear": lambda _, *args: _linear(*args),
}
