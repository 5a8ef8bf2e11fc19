"""Assertions for regression tests of quantized models."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from qcompile import api
from qcompile.errors import InputError
from qcompile.report import printable
from qcompile.runtime.model import CompiledModel
from qcompile.testing.snapshots import optimized_graph

__all__ = [
    "assert_calibrated",
    "assert_close_to_float",
    "assert_fully_folded",
    "assert_kernels",
    "assert_matches_eager",
    "assert_ops",
]

_BOOKKEEPING = ("input", "constant", "check_index", "reshape")


def assert_matches_eager(
    source: Any,
    inputs: Sequence[Any] | Mapping[str, Any],
    *,
    target: str = "cpu",
    dynamic_shapes: Any = None,
) -> CompiledModel:
    """Compiles the source and holds it to the accuracy contract. Gives the compiled model."""
    __tracebackhide__ = True
    from qcompile.validation.check import validate

    compiled = api.compile(source, inputs, target, dynamic_shapes)
    if not (result := validate(compiled, source, inputs)).ok:
        raise AssertionError(str(result))
    return compiled


def assert_close_to_float(
    compiled: Callable[..., Any],
    float_model: Any,
    inputs: Sequence[Any] | Mapping[str, Any],
    least_db: float,
) -> None:
    """Each real result has at least this ratio of signal to noise against the float model's."""
    __tracebackhide__ = True
    from qcompile.validation.check import closeness_to_float

    if not isinstance(least_db, Real) or math.isnan(least_db):
        raise InputError(f"least_db must be a number of decibels, not {least_db!r}")
    ratios, ruins = closeness_to_float(compiled, float_model, inputs, least_db)
    if not ratios:
        raise AssertionError("nothing was compared: the models give no real numbers")
    lines = [
        f"{name} is {ratio:.1f} dB from the float model's, and must be at least {least_db:g} dB"
        for name, ratio in ratios.items()
        if ratio < least_db
    ]
    if lines:
        raise AssertionError("\n".join(map(printable, [*lines, *(f"  {x.text}" for x in ruins)])))


def assert_fully_folded(compiled: CompiledModel) -> None:
    """No dequantize, move, quantize chain is left in float."""
    __tracebackhide__ = True
    if unfolded := compiled.report.unfolded:
        lines = (f"  {chain} ({chain.location}): {chain.reason}" for chain in unfolded)
        raise AssertionError("\n".join(["these chains are left in float:", *lines]))


def assert_ops(compiled: CompiledModel, expected: Sequence[str] | Mapping[str, int]) -> None:
    """The optimised graph has just these ops in this order, or has this many of each op named."""
    __tracebackhide__ = True
    names = (node.op.name for node in optimized_graph(compiled).nodes)
    _assert_names("ops", [name for name in names if name not in _BOOKKEEPING], expected)


def assert_kernels(compiled: CompiledModel, expected: Sequence[str] | Mapping[str, int]) -> None:
    """As `assert_ops`, for the kernels. A count is of those whose name or schedule has the text."""
    __tracebackhide__ = True
    kernels = compiled.report.kernels
    if isinstance(expected, Mapping):
        counts = {text: sum(text in str(kernel) for kernel in kernels) for text in expected}
        if counts != dict(expected):
            raise AssertionError(
                f"expected the kernels {dict(expected)}, but found {counts} in\n{compiled.report}"
            )
    else:
        _assert_names("kernels", [kernel.name for kernel in kernels], expected)


def _assert_names(kind: str, names: list[str], expected: Sequence[str] | Mapping[str, int]) -> None:
    __tracebackhide__ = True
    if isinstance(expected, Mapping):
        counts = Counter(names)
        if any(counts[name] != count for name, count in expected.items()):
            raise AssertionError(
                f"expected the {kind} {dict(expected)}, but there are {dict(counts)}"
            )
    elif names != list(expected):
        raise AssertionError(f"expected the {kind} {list(expected)}, but they are {names}")


def assert_calibrated(prepared: Any) -> None:
    """Every observer of a prepared model has run, and has seen only finite values."""
    __tracebackhide__ = True
    from qcompile.exporter.fx.calibration import problems

    if found := list(problems(prepared, will_observe=False)):
        raise AssertionError("\n".join(found))
