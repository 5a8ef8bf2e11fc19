"""The table from torch ops to their translators."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, TypeVar

from qcompile.errors import UnsupportedError
from qcompile.exporter.arguments import unread_parameters
from qcompile.exporter.fx.native.value import Native, moved
from qcompile.exporter.fx.sizes import TorchSizes
from qcompile.exporter.fx.tensors import dtype_of
from qcompile.exporter.sizes import static
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Shape
from qcompile.ir.types import DType
from qcompile.torch_private import OpOverload, overload_name, schema_of


@dataclass(frozen=True)
class Call:
    """One call of an op, with the fake tensors that torch's own shape rules saw and gave."""

    op: OpOverload
    examples: tuple[Any, ...]
    result: Any
    sizes: TorchSizes
    eager_faults: list[str]
    joined: list[tuple[Node, Node]]  # parameters of which eager warns if they differ

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__).removesuffix("_")

    @property
    def dtype(self) -> DType:
        return dtype_of(self.result.dtype)

    @property
    def shape(self) -> Shape:
        return tuple(map(self.sizes.dim, self.result.shape))


# Takes the call, then the op's arguments: nodes for tensors and polynomials for sizes.
Translator = Callable[..., Any]
_T = TypeVar("_T", bound=Translator)

# These cannot change a value. What they do change shows in the result that torch's own rules give.
_SHOWN_BY_RESULT = {"device", "keepdim", "layout", "memory_format", "non_blocking", "pin_memory"}


@dataclass(frozen=True)
class Entry:
    run: Translator
    written: Translator  # before it was adapted to other kinds of tensor
    ignores: frozenset[str]
    when: Callable[[Call], bool] | None = None

    def __call__(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        for at, argument in dropped_arguments(self, call.op):
            default = argument.default_value
            if (args[at] if at < len(args) else kwargs.get(argument.name, default)) != default:
                raise UnsupportedError(f"the argument {argument.name!r} is not supported")
            kwargs.pop(argument.name, None)
        return self.run(call, *args, **kwargs)


@cache
def dropped_arguments(entry: Entry, op: OpOverload) -> list[tuple[int, Any]]:
    """With their positions: those that the translator neither reads nor says that it ignores."""
    _, *parameters = inspect.signature(entry.written).parameters.values()
    by_position = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    rest = {x.kind.name: x.name for x in parameters}
    read = {x.name for x in parameters} - unread_parameters(entry.written)

    def receiver(at: int, argument: Any) -> str | None:
        if argument.kwarg_only:
            is_named = any(x.name == argument.name for x in parameters)
            return argument.name if is_named else rest.get("VAR_KEYWORD")
        return by_position[at] if at < len(by_position) else rest.get("VAR_POSITIONAL")

    return [
        (at, argument)
        for at, argument in enumerate(schema_of(op).arguments)
        if receiver(at, argument) not in read
        and argument.name not in entry.ignores | _SHOWN_BY_RESULT
    ]


TRANSLATORS: dict[str, Entry] = {}
NATIVE_TRANSLATORS: dict[str, Entry] = {}


def _register(names: str, entry: Entry, *tables: dict[str, Entry]) -> None:
    for name in names.split():
        for table in tables:
            table[name if "::" in name else f"aten::{name}"] = entry


def translates(
    names: str,
    *,
    plain: bool = True,
    native: bool | Literal["on codes", "through float"] = False,
    ignores: str = "",
    when: Callable[[Call], bool] | None = None,
) -> Callable[[_T], _T]:
    """A name without an overload covers them all.

    With `native=True` the translator takes native quantized operands itself. The other two ways
    adapt a translator of plain tensors; its result has the parameters of its first operand.

    `ignores` names the op's arguments that need not be read: they have no effect on inference, or
    only one that `Call.result` shows. Any other that is not read is refused, unless it is left at
    its default.

    `when` is given the call, and says whether to use the translator instead of PyTorch's own
    decomposition.
    """

    def register(translator: _T) -> _T:
        def adapted(call: Call, x: Native, *args: Any, **kwargs: Any) -> Native:
            if x.axis is not None or isinstance(call.result, list | tuple):
                raise UnsupportedError("not supported on this quantized tensor")
            if native == "on codes":
                return x.with_codes(translator(call, x.codes, *args, **kwargs))
            return x.with_codes(x.encode(translator(call, x.dequantized(), *args, **kwargs)))

        entry = Entry(translator, translator, frozenset(ignores.split()), when)
        if plain:
            _register(names, entry, TRANSLATORS)
        if native:
            _register(
                names, entry if native is True else replace(entry, run=adapted), NATIVE_TRANSLATORS
            )
        return translator

    return register


def moves(names: str, *, ignores: str = "") -> Callable[[_T], _T]:
    """For a translator that only applies moves to its first operand, and so serves any tensor."""

    def register(translator: _T) -> _T:
        def on_any_tensor(call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
            if any(isinstance(arg, Native) for arg in args):
                raise UnsupportedError("a quantized tensor cannot be an index")
            return moved(x, lambda codes: translator(call, codes, *args, **kwargs))

        entry = Entry(on_any_tensor, translator, frozenset(ignores.split()))
        _register(names, entry, TRANSLATORS, NATIVE_TRANSLATORS)
        return translator

    return register


def find(op: OpOverload, *, native: bool) -> Entry | None:
    table = NATIVE_TRANSLATORS if native else TRANSLATORS
    name = schema_of(op).name
    return table.get(f"{name}.{overload_name(op)}") or table.get(name)


def axis_of(dim: Dim, rank: int) -> int:
    return static(dim, "an axis") % max(rank, 1)
