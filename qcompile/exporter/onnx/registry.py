"""The table from ONNX ops to their translators."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from qcompile.errors import UnsupportedError
from qcompile.exporter.arguments import unread_parameters
from qcompile.exporter.onnx.sizes import OnnxSizes
from qcompile.exporter.onnx.values import Narrow, Value, moved
from qcompile.ir.types import expect

MICROSOFT = "com.microsoft"
# ONNX Runtime puts these in the standard domain, even in an opset that does not have them.
MISPLACED = ("SimplifiedLayerNormalization", "LayerNormalization")
# ONNX Runtime's kernels differ on what any other number means.
Flag = Literal[0, 1]


@dataclass(frozen=True)
class Call:
    name: str
    opset: int
    outputs: int
    sizes: OnnxSizes
    # Translates a standard op of one result, from its name, operands and attributes.
    standard: Callable[[str, Sequence[Value | None], Mapping[str, Any]], Value]
    inline: Callable[..., list[Value]]  # translates a subgraph, given it and its operands


# Takes the call, the op's inputs by position (None where omitted) and its attributes by keyword.
Translator = Callable[..., Any]
_T = TypeVar("_T", bound=Translator)
TRANSLATORS: dict[tuple[str, str], Translator] = {}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _choices(translator: Translator) -> dict[str, tuple[Any, ...]]:
    hints = get_type_hints(translator)
    return {name: get_args(hint) for name, hint in hints.items() if get_origin(hint) is Literal}


def translates(
    names: str, domain: str = "", *, narrow: bool = False, ignores: str = ""
) -> Callable[[_T], _T]:
    """With `narrow`, the translator also takes sub-byte and float8 operands.

    An attribute is refused if the translator has no parameter for it, or if that is a `Literal`
    without its value. So a `Literal` of the default alone accepts the attribute spelled out.
    `ignores` must name every other parameter that is not read, since it has no effect in the modes
    that compile.
    """

    def register(translator: _T) -> _T:
        choices = _choices(inspect.unwrap(translator))
        fixed = {name for name, values in choices.items() if len(values) == 1}
        if unread := (unread_parameters(inspect.unwrap(translator)) - fixed) ^ set(ignores.split()):
            raise TypeError(
                f"the translator of {names} must either read or ignore {sorted(unread)}"
            )

        @wraps(translator)
        def checked(call: Call, *operands: Any, **attributes: Any) -> Any:
            for operand in () if narrow else operands:
                if isinstance(operand, Narrow):
                    raise UnsupportedError(f"not supported on {operand.dtype.name}")
            for name, value in attributes.items():
                if name in choices and value not in choices[name]:
                    raise UnsupportedError(f"the attribute {name}={value!r} is not supported")
            return translator(call, *operands, **attributes)

        for name in names.split():
            TRANSLATORS[domain, name] = checked
        return translator

    return register


def moves(names: str) -> Callable[[_T], _T]:
    """For a translator that only applies moves to its first operand, and so serves any type."""

    def register(translator: _T) -> _T:
        @wraps(translator)
        def on_any(call: Call, x: Value, *operands: Any, **attributes: Any) -> Value:
            return moved(x, lambda node: translator(call, node, *operands, **attributes))

        translates(names, narrow=True)(on_any)
        return translator

    return register


def axis_of(axis: int, rank: int) -> int:
    expect(-rank <= axis < rank, f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank
