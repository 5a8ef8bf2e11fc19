"""Ops on complex tensors, restated as ops on real ones.

A complex tensor is held as its real view, with a last axis for the two parts. So the ops between
the two forms change nothing, and views of either share memory as they do in eager.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.restated.decompositions import decompositions, op_name
from qcompile.torch_private import OpOverload, can_decompose, pytree, schema_of

Tensor = torch.Tensor
Parts = tuple[Any, Any]

# Their translators take pairs as they are.
_TRANSLATED = {
    *("view_as_real", "view_as_complex", "_conj", "_fft_c2c", "_fft_c2r", "_fft_r2c"),
    *("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy"),
    *("resolve_conj", "_assert_tensor_metadata"),
}
# These apply to the real view, once their axes and shapes allow for its last axis.
_VIEWS = {
    *("slice", "select", "unsqueeze", "squeeze", "transpose", "permute", "expand"),
    *("view", "reshape", "_unsafe_view", "split", "split_with_sizes", "unbind"),
}
# These apply to the real parts and to the imaginary parts apart.
_LINEAR = {
    *("add", "sub", "rsub", "neg", "sum", "mean", "cumsum", "where", "masked_fill", "fill"),
    *("cat", "stack", "flip", "roll", "repeat", "constant_pad_nd", "copy", "_to_copy"),
    *("index", "index_select", "gather", "index_put", "slice_scatter", "select_scatter"),
    *("reflection_pad1d", "reflection_pad2d", "unfold", "unfold_backward", "zero", "scalar_tensor"),
    *("empty", "zeros", "full", "empty_like", "zeros_like", "full_like"),
    *("new_empty", "new_zeros", "new_full"),
}
_DATA = {"self", "other", "tensors", "src", "values", "value", "fill_value", "s", "grad_in"}


def has_complex(values: Any) -> bool:
    return any(
        x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)
        for x in pytree.tree_leaves(values)
    )


def real_form(op: OpOverload, args: Sequence[Any], result: Any) -> Callable[..., Any] | None:
    """What to run in the op's place. It is None for an op whose translator takes pairs."""
    name = op_name(op)
    if name in _TRANSLATED:
        return None
    if name in {*_VIEWS, "t"} and result is args[0]:
        # A decomposition has reshaped it in place, so the example has the new shape already.
        if name == "transpose" and min(args[1:]) >= 0:
            return None
        if "squeeze" in name:
            return lambda z, *_: z.detach()
        raise UnsupportedError("not supported in place on complex tensors")
    if name in _VIEWS and all(x.name != "dtype" for x in schema_of(op).arguments):
        return partial(_view, op)
    if name in _LINEAR and result.dtype != torch.bool:
        return partial(_linear, op, result)
    if name in ("mul", "mm", "bmm", "matmul"):
        return partial(_product, getattr(torch, name), result)
    if name in _FORMULAS:
        return partial(_by_formula, _FORMULAS[name], result)
    form: Callable[..., Any] | None = (
        op.decompose if can_decompose(op) else decompositions().get(op)
    )
    if form is None:
        raise UnsupportedError("not supported on complex tensors")
    return form


def _by_name(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((x.name for x in schema_of(op).arguments), args, strict=False)) | kwargs


def _view(op: OpOverload, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    if z.is_conj():
        return pytree.tree_map(torch.conj, _view(op, z.conj(), *args, **kwargs))
    name, given = op_name(op), _by_name(op, (torch.view_as_real(z), *args), kwargs)
    if name == "squeeze":
        given.setdefault("dim", list(range(z.dim())))
        op = op.overloadpacket
    rank = z.dim() + (name == "unsqueeze")
    for key in given.keys() & {"dim", "dims", "dim0", "dim1"}:
        if not rank:
            return torch.view_as_complex(given["self"])
        given[key] = pytree.tree_map(lambda axis: axis % rank, given[key])
    for key in given.keys() & {"size", "shape", "dims"}:
        given[key] = [*given[key], rank if key == "dims" else 2]
    return pytree.tree_map(torch.view_as_complex, op(given.pop("self"), **given))


def _parts(z: Any, dtype: torch.dtype | None) -> Parts:
    """Of a tensor or a number. The second is None if it is real."""
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, None)
    if not z.is_complex():
        return z.to(dtype or z.dtype), None
    pairs = torch.view_as_real(z.resolve_conj())
    real, imaginary = pairs.to(dtype or pairs.dtype).unbind(-1)
    return real, imaginary


def _whole_parts(z: Any, dtype: torch.dtype | None) -> Parts:
    real, imaginary = _parts(z, dtype)
    if imaginary is None:
        imaginary = torch.zeros_like(real) if isinstance(real, Tensor) else 0
    return real, imaginary


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    pairs = torch.stack(torch.broadcast_tensors(real, imaginary), -1)
    return torch.view_as_complex(pairs.contiguous())


def _linear(op: OpOverload, result: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given, dtype = _by_name(op, args, kwargs), result.dtype.to_real()
    if given.get("dtype") is not None:
        given["dtype"] = dtype

    def on_part(at: int) -> Tensor:
        def part(z: Any) -> Any:
            return _whole_parts(z, dtype)[at]

        named = {key: pytree.tree_map(part, x) if key in _DATA else x for key, x in given.items()}
        values = list(named.values())
        made: Tensor = op(*values[: len(args)], **dict(list(named.items())[len(args) :]))
        return made

    return _joined(on_part(0), on_part(1)) if result.is_complex() else on_part(0)


def _product(times: Callable[..., Tensor], result: Tensor, left: Any, right: Any) -> Tensor:
    (a, b), (c, d) = (_parts(z, result.dtype.to_real()) for z in (left, right))
    if b is None:
        return _joined(times(a, c), times(a, d))
    if d is None:
        return _joined(times(a, c), times(b, c))
    return _joined(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _by_formula(formula: Callable[..., Any], result: Tensor, *operands: Any, **named: Any) -> Any:
    dtype = result.dtype.to_real()
    if any(x is not None for x in named.values()):
        return NotImplemented
    made = formula(*(_parts(z, dtype) for z in operands))
    return _joined(*(x.to(dtype) for x in made)) if isinstance(made, tuple) else made


def _magnitude(z: Parts) -> Any:
    if z[0].dtype == torch.float64:
        return torch.hypot(*z)
    real, imaginary = (x.double() for x in z)  # the squares may be out of float32's range
    return (real * real + imaginary * imaginary).sqrt().to(z[0].dtype)


def _polar(size: Tensor, angle: Tensor) -> Parts:
    return size * angle.cos(), size * angle.sin()


def _quotient(dividend: Parts, divisor: Parts) -> Parts:
    (a, b), (c, d) = dividend, divisor
    b = a * 0 if b is None else b
    if d is None:
        return a / c, b / c
    c, d = (x if isinstance(x, Tensor) else a.new_full((), x) for x in (c, d))
    size = _magnitude((c, d))
    c, d = torch.where(size == 0, 1, c / size), torch.where(size == 0, 0, d / size)
    return (a * c + b * d) / size, (b * c - a * d) / size


def _power(base: Parts, exponent: Parts) -> Any:
    power = exponent[0]
    if exponent[1] is not None or base[1] is None or not isinstance(power, int | float):
        return NotImplemented
    if power in (1, 2, 3):
        return reduce(torch.mul, [_joined(*base)] * int(power))
    return _polar(_magnitude(base) ** power, torch.atan2(base[1], base[0]) * power)


def _root(z: Parts) -> Parts:
    larger = ((_magnitude(z) + z[0].abs()) / 2).sqrt()
    smaller = torch.where(larger == 0, 0, z[1].abs() / (2 * larger))
    is_left, is_below = z[0] < 0, torch.atan2(z[1], z[0]) < 0
    imaginary = torch.where(is_left, larger, smaller)
    return torch.where(is_left, smaller, larger), torch.where(is_below, -imaginary, imaginary)


def _direction(z: Parts) -> Parts:
    size = _magnitude(z)
    return torch.where(size == 0, 0, z[0] / size), torch.where(size == 0, 0, z[1] / size)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imaginary: (real[0], imaginary[0]),
    "polar": lambda size, angle: _polar(size[0], angle[0]),
    "_conj_physical": lambda z: (z[0], -z[1]),
    "abs": _magnitude,
    "angle": lambda z: torch.atan2(z[1], z[0]),
    "sgn": _direction,
    "exp": lambda z: _polar(z[0].exp(), z[1]),
    "log": lambda z: (_magnitude(z).log(), torch.atan2(z[1], z[0])),
    "sqrt": _root,
    "pow": _power,
    "div": _quotient,
    "reciprocal": lambda z: _quotient((torch.ones_like(z[0]), None), z),
}
