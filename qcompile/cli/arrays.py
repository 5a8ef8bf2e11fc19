"""A model's inputs and outputs, as `.npy` and `.npz` files."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from tokenize import TokenError
from typing import Any

import numpy as np

from qcompile.errors import InputError
from qcompile.files import existing_file, first_bytes, kind_of, replacing
from qcompile.runtime.calls import flat
from qcompile.runtime.calls.tensors import numpy_dtype
from qcompile.runtime.memory import Array
from qcompile.signature import FixedSpec, Leaf, Signature, TensorSpec

Named = list[tuple[str, Array]]
_MADE_UP_PAST = 32
_MADE_UP_SCALE = 1 / 64
# A header may also promise more elements than memory holds.
_UNREADABLE = (
    ValueError,
    OSError,
    EOFError,
    MemoryError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(paths: Sequence[str]) -> Named:
    found: Named = []
    for file in map(existing_file, paths):
        try:
            loaded = np.load(file, allow_pickle=False)
            found += [(file.stem, loaded)] if isinstance(loaded, np.ndarray) else loaded.items()
        except _UNREADABLE:
            kind = kind_of(first_bytes(file))
            other = f": it is {kind}" if kind and "NumPy" not in kind else ""
            raise InputError(
                f"{str(file)!r} is not a whole .npy or .npz file of numbers{other}"
            ) from None
        if not all(isinstance(array, np.ndarray) for _, array in found):
            kind = kind_of(first_bytes(file))
            raise InputError(f"{str(file)!r} holds something other than arrays: it is {kind}")
    return found


def in_order(names: Sequence[str], arrays: Named) -> list[Array]:
    given = [name for name, _ in arrays]
    if set(names) <= set(given) and len(set(given)) == len(given):
        return [dict(arrays)[name] for name in names]
    # Where some names match, their order must not contradict them.
    if len(given) != len(names) or any(
        a != b and a in names for a, b in zip(given, names, strict=True)
    ):
        raise InputError(f"the model takes the inputs {list(names)}, but --inputs has {given}")
    return [array for _, array in arrays]


def arguments(signature: Signature, arrays: Named) -> tuple[Any, ...]:
    """The positional arguments of a call."""
    specs = flat.specs_of(signature.inputs)
    return flat.arguments(signature, map(_typed, specs, in_order([x.name for x in specs], arrays)))


def _typed(spec: Leaf, array: Array) -> Array:
    """NumPy saves ml_dtypes' arrays as untyped bytes."""
    dtype = numpy_dtype(spec.dtype) if isinstance(spec, TensorSpec) else array.dtype
    return array.view(dtype) if array.dtype == np.dtype(f"V{dtype.itemsize}") else array


def made_up(signature: Signature, limits: Mapping[str, tuple[int, int | None]]) -> Named:
    """Seeded. Wide integers are 0 or 1, which serve as indices and as masks."""
    if signature.decoding:
        return _next_token(signature)
    sizes = {bound.name: bound.typical for bound in signature.bounds}
    for name, (low, high) in limits.items():
        sizes[name] = max(sizes.get(name, low), low)
        sizes[name] = sizes[name] if high is None else min(sizes[name], high)
    caches = signature.header.caches if signature.header else {}
    random, found = np.random.default_rng(0), Named()
    for spec in (x for x in signature.inputs if not isinstance(x, FixedSpec)):
        if not isinstance(spec, TensorSpec) or any(
            isinstance(x, str) and x not in sizes for x in spec.shape
        ):
            raise InputError(f"input {spec.name!r} cannot be made up; give --inputs")
        dtype = numpy_dtype(spec.dtype)
        shape = [dim if isinstance(dim, int) else sizes[dim] for dim in spec.shape]
        if "float" in spec.dtype:
            values: Any = random.standard_normal(shape)
        else:
            values = random.integers(0, 256 if spec.dtype.endswith("int8") else 2, shape)
        found.append((spec.name, np.asarray(values).astype(dtype)))
        for part, value in zip(spec.parts[1:], (_MADE_UP_SCALE, 0), strict=False):
            found.append((part.name, np.full(spec.buffer_shapes(shape)[1], value, part.dtype)))
    return _going_on(dict(found), next(iter(caches))) if caches else found


def _going_on(arrays: dict[str, Array], first_past: str) -> Named:
    """A language model's mask and positions must agree with the length of its past."""
    (batch, count), past = arrays["input_ids"].shape, arrays[first_past].shape[2]
    known = {
        "attention_mask": np.ones((batch, past + count)),
        "position_ids": np.tile(np.arange(past, past + count), (batch, 1)),
        "use_cache_branch": np.ones(1),
    }
    return [(name, known.get(name, x).astype(x.dtype)) for name, x in arrays.items()]


def _next_token(signature: Signature) -> Named:
    """A decoder's step of one token, after a few that left zeros in its cache."""
    assert signature.decoding is not None
    before, found = min(_MADE_UP_PAST, signature.decoding.max_length - 1), Named()
    for x in signature.inputs:
        if isinstance(x, TensorSpec):
            shape = [n if isinstance(n, int) else 1 for n in x.shape]
            value = before if x.name == "positions" else 0
            found.append((x.name, np.full(shape, value, numpy_dtype(x.dtype))))
        else:
            found.append((x.name, np.array(before)))
    return found


def results(signature: Signature, result: Any) -> Named:
    """Python values that were compiled in come last."""
    names = (spec.name for spec in flat.specs_of(signature.outputs))
    fixed = (x for x in signature.outputs if isinstance(x, FixedSpec) and x.value is not None)
    return [
        *zip(names, flat.results(signature, result), strict=True),
        *((x.name, np.asarray(x.value)) for x in fixed),
    ]


def _member_names(arrays: Named) -> Iterator[str]:
    """A name is replaced if unpacking the archive could take it out of its folder."""
    seen = set()
    for position, (name, _) in enumerate(arrays):
        if name in seen or ".." in PurePosixPath(name).parts or not name.isprintable():
            name = f"output_{position}"
        seen.add(name)
        yield f"{name}.npy"


def write_arrays(path: str, arrays: Named) -> None:
    if path.endswith(".npy") and len(arrays) != 1:
        raise InputError(f"the model has {len(arrays)} outputs, so name a .npz file")
    with replacing(path) as file:
        if path.endswith(".npy"):
            np.lib.format.write_array(file, arrays[0][1], allow_pickle=False)
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, (_, array) in zip(_member_names(arrays), arrays, strict=True):
                with archive.open(name, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
