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
from qcompile.files import existing_file, replacing
from qcompile.runtime.memory import Array
from qcompile.runtime.tensors import numpy_dtype
from qcompile.signature import FixedSpec, Leaf, Signature, SizeSpec, TensorSpec

Named = list[tuple[str, Array]]


def read_arrays(paths: Sequence[str]) -> Named:
    found: Named = []
    for file in map(existing_file, paths):
        try:
            loaded = np.load(file, allow_pickle=False)
            found += [(file.stem, loaded)] if isinstance(loaded, np.ndarray) else loaded.items()
        except (ValueError, OSError, EOFError, TokenError, zipfile.BadZipFile, zlib.error):
            raise InputError(f"{str(file)!r} is not a whole .npy or .npz file of numbers") from None
        if not all(isinstance(array, np.ndarray) for _, array in found):
            raise InputError(f"{str(file)!r} holds something other than arrays")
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


def _free_inputs(signature: Signature) -> list[Leaf]:
    return [spec for spec in signature.inputs if not isinstance(spec, FixedSpec)]


def arguments(signature: Signature, arrays: Named) -> tuple[Any, ...]:
    """The positional arguments of a call."""
    values = iter(in_order([spec.name for spec in _free_inputs(signature)], arrays))
    leaves = (
        x.value if isinstance(x, FixedSpec) else _leaf(x, next(values)) for x in signature.inputs
    )
    return tuple(structure.fill(leaves) for structure in signature.arguments)


def _leaf(spec: Leaf, array: Array) -> Any:
    if isinstance(spec, SizeSpec):
        return array.item() if array.size == 1 else array
    assert isinstance(spec, TensorSpec)
    dtype = numpy_dtype(spec.dtype)
    is_untyped = array.dtype == np.dtype(f"V{dtype.itemsize}")  # how NumPy saves ml_dtypes' arrays
    return array.view(dtype) if is_untyped else array


def made_up(signature: Signature, limits: Mapping[str, tuple[int, int | None]]) -> Named:
    """Seeded. Wide integers are 0 or 1, which serve as indices and as masks."""
    sizes = {bound.name: bound.typical for bound in signature.bounds}
    for name, (low, high) in limits.items():
        sizes[name] = max(sizes.get(name, low), low)
        sizes[name] = sizes[name] if high is None else min(sizes[name], high)
    random, found = np.random.default_rng(0), Named()
    for spec in _free_inputs(signature):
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
    return found


def results(signature: Signature, result: Any) -> Named:
    leaves = zip(signature.outputs, signature.result.flatten(result, "result"), strict=True)
    return [(spec.name, np.asarray(leaf)) for spec, leaf in leaves if leaf is not None]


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
