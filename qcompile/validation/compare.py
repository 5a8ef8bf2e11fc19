"""Compares two results."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from qcompile.exporter.fx.tensors import contents_of
from qcompile.ir.types import BF16, F16, F32, F64, Array, DType, is_float
from qcompile.torch_private import pytree

# For floats outside the exact class: a share of the value, plus a share of the tensor's largest.
TOLERANCES = {F64: (1e-12, 1e-13), F32: (1e-5, 1e-5), F16: (2e-3, 2e-3), BF16: (1.6e-2, 1.6e-2)}


def differences(
    name: str, actual: Any, expected: Any, structure_only: bool = False
) -> Iterator[str]:
    """Bit for bit, or else only in nesting, dtypes and shapes."""
    ours, theirs = (dict(leaves(name, value)) for value in (actual, expected))
    if list(ours) != list(theirs):
        yield f"{name}: has the parts {list(ours)}, but the reference has {list(theirs)}"
        return
    for path, value in ours.items():
        other = theirs[path]
        if isinstance(value, np.ndarray) and isinstance(other, np.ndarray):
            has_same_type = (value.dtype, value.shape) == (other.dtype, other.shape)
            if not (structure_only and has_same_type) and (
                found := array_difference(value, other, exact=True)
            ):
                yield f"{path}: {found}"
        elif type(value) is not type(other) or (value != other and not structure_only):
            yield f"{path}: is {value!r}, but the reference has {other!r}"


def differ_only_in_sizes(actual: Any, expected: Any) -> bool:
    """Whether some shapes differ, although the nesting, dtypes and ranks agree."""
    both = [{path: np.asarray(x) for path, x in leaves("", value)} for value in (actual, expected)]
    kinds = [[(path, x.dtype, x.ndim) for path, x in each.items()] for each in both]
    return kinds[0] == kinds[1] and any(
        x.shape != both[1][path].shape for path, x in both[0].items()
    )


def signal_to_noise(actual: Any, expected: Any) -> float:
    """In decibels, over the parts of one shape. Infinity and NaN count only where misplaced."""
    signal, noise = 0.0, 0.0
    for (_, ours), (_, theirs) in zip(leaves("", actual), leaves("", expected), strict=False):
        if isinstance(ours, np.ndarray) and np.shape(theirs) == ours.shape:
            real = np.asarray(theirs).astype(F64)
            signal = math.hypot(signal, norm(real[np.isfinite(real)]))
            noise = math.hypot(noise, norm(gaps(ours, real)))
    return decibels(signal, noise)


def decibels(signal: float, noise: float) -> float:
    if noise in (0, math.inf):
        return -math.inf if noise else math.inf
    return 20 * (math.log10(max(signal, 1e-150)) - math.log10(noise))


def gaps(actual: Array, expected: Array) -> Array:
    """A misplaced infinity or NaN is infinitely far."""
    a, b = actual.astype(F64), expected.astype(F64)
    with np.errstate(all="ignore"):
        apart = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    return np.where(np.isnan(apart), math.inf, apart)


def norm(values: Array) -> float:
    largest = float(np.abs(values).max(initial=0))
    return (
        largest
        if largest in (0, math.inf)
        else largest * math.sqrt(np.square(values / largest).sum())
    )


def has_numbers(arrays: Iterable[Array]) -> bool:
    """Whether there is an element that a fault could have changed."""
    return any((x == x).any() for x in arrays)


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A native quantized tensor counts as its codes and its parameters."""
    for keys, leaf in pytree.tree_leaves_with_path(value):
        path = name + pytree.keystr(keys)
        if not isinstance(leaf, torch.Tensor):
            yield path, np.asarray(leaf) if isinstance(leaf, np.generic) else leaf
        elif not leaf.is_quantized:
            yield path, contents_of(leaf)
        else:
            yield f"{path} codes", contents_of(leaf.int_repr())
            if "tensor" in str(leaf.qscheme()):
                yield f"{path} scale", leaf.q_scale()
                yield f"{path} zero point", leaf.q_zero_point()
            else:
                yield f"{path} axis", leaf.q_per_channel_axis()
                yield f"{path} scales", contents_of(leaf.q_per_channel_scales())
                yield f"{path} zero points", contents_of(leaf.q_per_channel_zero_points())


def array_difference(
    actual: Array,
    expected: Array,
    *,
    exact: bool,
    step: float | None = None,
    precision: DType | None = None,
    slack: float = 0,
) -> str | None:
    """Without `exact`, floats may differ within their tolerance, and integers by one step.

    The tolerance is that of `precision`, if given, or `slack` if that is more.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        ours, theirs = (f"{x.dtype.name}{list(x.shape)}" for x in (actual, expected))
        return f"is {ours}, but the reference is {theirs}"
    bits = np.dtype(f"u{actual.dtype.itemsize}")
    unequal = np.asarray(actual.view(bits) != expected.view(bits))
    with np.errstate(invalid="ignore"):
        ours_there, theirs_there = (x[unequal].astype(F64) for x in (actual, expected))
        distance = np.abs(ours_there - theirs_there)
    wrong = ~(np.isnan(ours_there) & np.isnan(theirs_there))
    if not exact and is_float(actual.dtype):
        relative, overall = TOLERANCES[actual.dtype if precision is None else precision]
        sizes = np.abs(expected.astype(F64))
        absolute = overall * sizes.max(initial=0, where=np.isfinite(sizes))
        allowed = np.maximum(absolute + relative * np.abs(theirs_there), slack)
        wrong &= ~(np.isfinite(distance) & (distance <= allowed))
    elif not exact and actual.dtype.kind != "b":
        wrong &= distance > 1
    if not wrong.any():
        return None
    first = tuple(map(int, np.unravel_index(np.flatnonzero(unequal)[wrong][0], actual.shape)))
    size = f"{(largest := distance[wrong].max()):g}"
    if step is not None:
        steps = f"{largest / step:.3g} step{'' if largest == step else 's'}"
        size = f"{size} ({steps})" if is_float(actual.dtype) else steps
    return (
        f"{int(wrong.sum()):,} of {actual.size:,} elements differ, by up to {size}; "
        f"the first is at {list(first)}: {actual[first]} against the reference's {expected[first]}"
    )
