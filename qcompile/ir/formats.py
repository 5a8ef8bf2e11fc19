"""How quantized weights are stored. Exporters state a `WeightFormat`, and back ends read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import ml_dtypes
import numpy as np

from qcompile.ir.types import BF16, F16, F32, I8, U8, Array, DType, expect

E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)  # a power of two
MOST_LEVELS = 16

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Integers:
    """The 2^bits whole numbers from `low` on. A tensor holds each in a byte."""

    bits: int
    low: int = 0

    holders = (U8, I8)

    def __post_init__(self) -> None:
        expect(1 <= self.bits <= 8, f"integers take 1 to 8 bits, not {self.bits}")

    def __str__(self) -> str:
        if self.low == -(1 << self.bits - 1):
            return f"int{self.bits}"
        return f"uint{self.bits}" + f"{self.low:+}" * bool(self.low)

    @classmethod
    def spanning(cls, held: Array) -> Integers:
        """The narrowest that include these bytes."""
        low, high = int(held.min()), int(held.max())
        bits = max((high - low).bit_length(), 1)
        return cls(bits, low if bits < 8 else -128 * (held.dtype == I8))

    @property
    def high(self) -> int:
        return self.low + (1 << self.bits) - 1

    def values(self, held: Array) -> Array:
        return held.astype(F32)


@dataclass(frozen=True)
class Floats:
    """A tensor holds an 8-bit float as its byte, and any other as it is."""

    dtype: DType

    def __post_init__(self) -> None:
        expect(self.dtype in (E4M3, E5M2, E8M0, BF16, F16, F32), f"weights cannot use {self}")

    def __str__(self) -> str:
        return self.dtype.name

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def holders(self) -> tuple[DType, ...]:
        return (U8 if self.bits == 8 else self.dtype,)

    def values(self, held: Array) -> Array:
        return held.view(self.dtype).astype(F32, copy=False)


@dataclass(frozen=True)
class Table:
    """The low bits of a byte pick one of these levels."""

    levels: tuple[float, ...]

    holders = (U8,)

    def __post_init__(self) -> None:
        count = len(self.levels)
        expect(count in (2, 4, 8, MOST_LEVELS), f"a table has 2, 4, 8 or 16 levels, not {count}")

    def __str__(self) -> str:
        return f"[{', '.join(str(F32.type(x)) for x in self.levels)}]"

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    def values(self, held: Array) -> Array:
        return np.array(self.levels, F32)[held & len(self.levels) - 1]


Number = Integers | Floats | Table


@dataclass(frozen=True)
class Part:
    """One number for each `group` neighbouring weights of a row; with 0, for the whole row.

    A row's last group may be short.
    """

    number: Number
    group: int = 0

    def __str__(self) -> str:
        return f"{self.number} per {self.group or 'row'}"


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `(code - zero) * scale + offset`, in float32.

    The scale is the product of the `scales`, and the offset that of the `offsets`. A format that
    subtracts its offset states the outermost factor negated.
    """

    codes: Number
    zero: float | Part = 0
    scales: tuple[Part, ...] = ()
    offsets: tuple[Part, ...] = ()

    def __post_init__(self) -> None:
        expect(self.codes != Floats(E8M0), "powers of two can be scales, but not codes")
        expect(self.zero == 0 or isinstance(self.codes, Integers), "only integers have zero points")
        for part in self.parts[1:]:
            is_plain = part.group >= 0 and not isinstance(part.number, Table)
            expect(is_plain, f"a scale, an offset or a zero point cannot be {part}")

    def __str__(self) -> str:
        steps = f"({self.codes} - {self.zero})" if self.zero else str(self.codes)
        terms = (steps, *self.scales), self.offsets
        return " + ".join(" * ".join(map(str, factors)) for factors in terms if factors)

    @property
    def title(self) -> str:
        """As the names of kernels have it."""
        kind = str(self.codes) if isinstance(self.codes, Floats) else f"{self.codes.bits}-bit"
        return f"{kind} weights" + " from a table" * isinstance(self.codes, Table)

    @property
    def parts(self) -> tuple[Part, ...]:
        """The tensors that store the weights: codes, any zero points, scales and offsets."""
        zeros = (self.zero,) if isinstance(self.zero, Part) else ()
        return Part(self.codes, 1), *zeros, *self.scales, *self.offsets

    def roles(
        self, items: Sequence[_Item]
    ) -> tuple[_Item, _Item | None, Sequence[_Item], Sequence[_Item]]:
        """Sorts one item for each of the `parts` into codes, zero points, scales and offsets."""
        first = 1 + isinstance(self.zero, Part)
        stop = first + len(self.scales)
        return items[0], items[1] if first > 1 else None, items[first:stop], items[stop:]
