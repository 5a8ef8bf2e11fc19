"""Runs one call of a Dynamo graph on fake tensors, and notes the ATen ops that it expands to.

What a call expands to follows from its function and the types of its operands. So the equal calls
of a model's layers share one expansion, and only the first pays for PyTorch's slow fake tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from qcompile.errors import UnsupportedError
from qcompile.torch_private import (
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    can_decompose,
    enable_python_dispatcher,
    is_wrapper_subclass,
    pytree,
    schema_of,
    storage_identity,
)

SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)
_BEYOND_TYPES = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}
_LIFTS = torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default


@dataclass(frozen=True, eq=False)
class Plain:
    """A tensor. In an expansion, `place` numbers it among the operands and the ops' results."""

    place: Any
    kind: object
    example: torch.Tensor  # which other tensors of its kind may share


@dataclass(frozen=True, eq=False)
class Wrapped:
    """A tensor subclass, such as a quantized weight."""

    parts: dict[str, Plain | Wrapped]
    kind: object
    example: Any

    def with_leaves(self, change: Callable[[Plain], Plain]) -> Wrapped:
        return Wrapped(map_tensors(self.parts, change), self.kind, self.example)


@dataclass(frozen=True)
class Step:
    op: OpOverload
    arguments: tuple[Any, Any]  # by position and by keyword
    example: Any
    results: Any  # as the op returns them, with None for a tensor that it only wrote to
    is_view: bool  # of its first argument


@dataclass(frozen=True)
class Expansion:
    steps: list[Step]
    result: Any


def map_tensors(values: Any, change: Callable[[Plain], Any]) -> Any:
    def changed(x: Any) -> Any:
        if isinstance(x, Wrapped):
            return x.with_leaves(change)
        return change(x) if isinstance(x, Plain) else x

    return map_aggregate(values, changed)


def _key_of(x: Any) -> object:
    """`repr` tells 0.0 from -0.0."""
    if isinstance(x, SYMBOLIC):
        return type(x), x.node.expr
    if isinstance(x, Plain):
        return x.place, x.kind
    if isinstance(x, Wrapped):
        return x.kind, _key_of(x.parts)
    if isinstance(x, tuple | list):
        return type(x), *map(_key_of, x)
    if isinstance(x, dict):
        return dict, _key_of(list(x.items()))
    if isinstance(x, slice):
        return slice, _key_of([x.start, x.stop, x.step])
    return type(x), repr(x) if isinstance(x, int | float | complex | str | torch.device) else id(x)


class Expander:
    def __init__(self, fake_mode: Any) -> None:
        self._fake_mode = fake_mode
        self._kinds: dict[object, tuple[int, torch.Tensor]] = {}
        self._contexts: dict[object, list[Any]] = {}
        self._expansions: dict[object, Expansion] = {}

    def described(self, tensor: Any, place_of: Callable[[torch.Tensor], Any]) -> Plain | Wrapped:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.dtype.is_complex:
            raise UnsupportedError("a tensor is sparse, nested or complex")
        form = _key_of((tuple(tensor.shape), tensor.stride(), tensor.requires_grad))
        if is_wrapper_subclass(tensor):
            names, context = tensor.__tensor_flatten__()
            alike = self._contexts.setdefault((type(tensor), repr(context)), [])
            alike += [context] * (context not in alike)
            parts = {name: self.described(getattr(tensor, name), place_of) for name in names}
            return Wrapped(parts, (form, tensor.dtype, id(alike), alike.index(context)), tensor)
        if not isinstance(tensor, FakeTensor):
            raise UnsupportedError("a tensor is of an unknown class")
        key = form, tensor.dtype, tensor.device, _key_of(tensor.storage_offset())
        if key not in self._kinds:
            is_own = tensor.fake_mode is self._fake_mode
            own = tensor if is_own else self._fake_mode.from_tensor(tensor)
            self._kinds[key] = len(self._kinds), own
        return Plain(place_of(tensor), *self._kinds[key])

    def expand(
        self, function: Callable[..., Any], identity: object, arguments: tuple[Any, Any]
    ) -> tuple[Expansion, list[Any]]:
        """Also gives the place of each operand. Functions of one identity must do the same."""
        numbers: dict[Any, int] = {}
        numbered = map_tensors(
            arguments,
            lambda x: Plain(numbers.setdefault(x.place, len(numbers)), x.kind, x.example),
        )
        if (key := (identity, _key_of(numbered))) not in self._expansions:
            self._expansions[key] = self._run(function, numbered)
        return self._expansions[key], list(numbers)

    def _run(self, function: Callable[..., Any], arguments: tuple[Any, Any]) -> Expansion:
        operands: dict[int, torch.Tensor] = {}

        def stand_in(x: Any) -> Any:
            if isinstance(x, Wrapped):
                parts, whole = {k: stand_in(v) for k, v in x.parts.items()}, x.example
                context = whole.__tensor_flatten__()[1]
                return type(whole).__tensor_unflatten__(parts, context, whole.shape, whole.stride())
            if not isinstance(x, Plain):
                return x
            if x.place not in operands:
                operands[x.place] = own = x.example.detach()
                if x.example.requires_grad:  # some ops choose a layout by it
                    own.requires_grad_()
            return operands[x.place]

        with self._fake_mode, torch.no_grad(), enable_python_dispatcher():
            args, kwargs = _mutable(map_aggregate(arguments, stand_in))
            with _Recorder(self, [operands[at] for at in range(len(operands))]) as recorder:
                result = function(*args, **kwargs)
            for tensor in recorder.tensors:  # others of its kind have other values
                tensor.constant = None
            return Expansion(recorder.steps, recorder.known(result))


def _mutable(x: Any) -> Any:
    """FX's lists and dictionaries refuse changes, which a function may make to its own."""
    if isinstance(x, dict):
        return {key: _mutable(value) for key, value in x.items()}
    if isinstance(x, list):
        return list(map(_mutable, x))
    return tuple(map(_mutable, x)) if type(x) is tuple else x


class _Recorder(TorchDispatchMode):
    def __init__(self, expander: Expander, operands: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._expander, self.steps = expander, list[Step]()
        self.tensors: list[Any] = list(operands)  # kept, so that no id is reused
        self._places = {id(x): at for at, x in enumerate(operands)}

    def _place_of(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._places:
            raise UnsupportedError("a call uses a tensor that is no operand of it")
        return self._places[id(tensor)]

    def _new_place(self, tensor: torch.Tensor) -> int:
        self._places[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def known(self, values: Any) -> Any:
        describe = self._expander.described
        return pytree.tree_map_only(torch.Tensor, lambda x: describe(x, self._place_of), values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if pytree.tree_any(is_wrapper_subclass, (args, kwargs)):
            return NotImplemented  # the subclass goes first, and its plain ops come here
        if not isinstance(func, OpOverload) or _needs_more_than_types(func, args):
            raise UnsupportedError(f"{func} needs more than the types of its operands")
        # In inference mode, autograd has not done it.
        if func.namespace != "prim" and can_decompose(func):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        made = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
        if result is not None and not made:  # a question about sizes or devices
            return result
        if func in _LIFTS and not isinstance(args[0], FakeTensor):
            func, arguments = _LIFTS[1], (args, kwargs)
        else:
            arguments = self.known((args, kwargs))
        schema = schema_of(func)

        def noted(x: torch.Tensor) -> Any:
            is_written = schema.is_mutable and id(x) in self._places
            return None if is_written else self._expander.described(x, self._new_place)

        is_view = bool(made and schema.returns[0].alias_info and not schema.is_mutable)
        is_view = is_view and storage_identity(made[0]) == storage_identity(args[0])
        results = pytree.tree_map_only(torch.Tensor, noted, result)
        self.steps.append(Step(func, arguments, result, results, is_view))
        return result


def _needs_more_than_types(op: OpOverload, args: Sequence[Any]) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return not _BEYOND_TYPES.isdisjoint(op.tags) or torch.Tag.dynamic_output_shape in op.tags
