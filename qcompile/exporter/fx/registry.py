"""The table from torch ops to their translators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.native import Native, moved
from qcompile.exporter.fx.sizes import TorchSizes
from qcompile.exporter.fx.tensors import dtype_of
from qcompile.exporter.sizes import static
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

TRANSLATORS: dict[str, Translator] = {}
NATIVE_TRANSLATORS: dict[str, Translator] = {}


def _register(names: str, translator: Translator, *tables: dict[str, Translator]) -> None:
    for name in names.split():
        for table in tables:
            table[name if "::" in name else f"aten::{name}"] = translator


def translates(
    names: str, *, plain: bool = True, native: bool | Literal["on codes", "through float"] = False
) -> Callable[[_T], _T]:
    """A name without an overload covers them all.

    With `native=True` the translator takes native quantized operands itself. The other two ways
    adapt a translator of plain tensors; its result has the parameters of its first operand.
    """

    def register(translator: _T) -> _T:
        def adapted(call: Call, x: Native, *args: Any, **kwargs: Any) -> Native:
            if x.axis is not None or isinstance(call.result, list | tuple):
                raise UnsupportedError("not supported on this quantized tensor")
            if native == "on codes":
                return x.with_codes(translator(call, x.codes, *args, **kwargs))
            return x.with_codes(x.encode(translator(call, x.dequantized(), *args, **kwargs)))

        if plain:
            _register(names, translator, TRANSLATORS)
        if native:
            _register(names, translator if native is True else adapted, NATIVE_TRANSLATORS)
        return translator

    return register


def moves(names: str) -> Callable[[_T], _T]:
    """For a translator that only applies moves to its first operand, and so serves any tensor."""

    def register(translator: _T) -> _T:
        def on_any_tensor(call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
            if any(isinstance(arg, Native) for arg in args):
                raise UnsupportedError("a quantized tensor cannot be an index")
            return moved(x, lambda codes: translator(call, codes, *args, **kwargs))

        _register(names, on_any_tensor, TRANSLATORS, NATIVE_TRANSLATORS)
        return translator

    return register


def find(op: OpOverload, *, native: bool) -> Translator | None:
    table = NATIVE_TRANSLATORS if native else TRANSLATORS
    name = schema_of(op).name
    return table.get(f"{name}.{overload_name(op)}") or table.get(name)


def axis_of(dim: Dim, rank: int) -> int:
    return static(dim, "an axis") % max(rank, 1)
