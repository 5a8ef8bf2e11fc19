"""What the CPU back end knows of an instruction set."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qcompile.ir.types import F32, I64, U8, DType
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.llvm import LlvmCode, Processor
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Index, Operand, Value, joined
from qcompile.lowering.products.instruction import MatrixInstruction


@dataclass(frozen=True)
class Microkernel(MatrixInstruction):
    """A matrix instruction, and the tile of registers that suits it: `rows` by `vectors`."""

    # Takes the sums row by row, the data as `TileLoop.word` gives it, and the weights column by
    # column. With one row of data, that is repeated for each column.
    step: Callable[[Value, Value, Value], Value]
    rows: int
    vectors: int
    cost: float = 1  # the time for each term, relative to the 16-bit kernel's

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rows % self.m or self.row_bytes > 8:
            raise ValueError(
                f"{self.name}: the tile must be whole instructions, of up to 8 bytes a row"
            )

    @property
    def columns(self) -> int:
        return self.n * self.vectors


@dataclass(frozen=True)
class BytePairs:
    """A byte multiply that adds two products into 16 bits, and saturates there."""

    kernel: Microkernel  # multiplies, and widens at once
    multiply: Callable[[Value, Value], Value]
    widen: Callable[[Value, Value, Operand], Value]  # adds neighbours, times a factor, to the sums
    byte_sums: Callable[[Value], Value]  # of each eight bytes, as int64
    sign_bits: Callable[[Value], Value]  # of each byte, as one integer
    # The time of a step that shares its widening with another. One that does not takes 1.
    paired_cost: float
    # In instructions: to multiply 16 bytes of a row by one panel, to find one outlier, and to add
    # that to one panel.
    unit_cost: int
    finding_cost: int
    adding_cost: int
    processor: Processor | None = None  # for which LLVM orders long runs of the multiply best


@dataclass(frozen=True)
class ByteDot:
    """Adds to each 32-bit lane the products of its four bytes: unsigned weights by signed data."""

    step: Callable[[Value, Value, Value], Value]  # takes the sums, the weights and the data
    # If set, `step` adds to partial sums, which hold this many steps and then join the real ones.
    most_steps: int = 0
    widen: Callable[[Value, Value], Value] | None = None


class Matrix(NamedTuple):
    """Rows in memory. Both numbers are in bytes."""

    memory: Memory
    offset: Index
    stride: Index


class MatrixUnit(ABC):
    """Keeps two by two matrices of sums in its own registers. They start at zero."""

    ROWS, COLUMNS, ROW_BYTES, MOST_PARTS = 16, 16, 64, 3

    @abstractmethod
    def __init__(self, code: LlvmCode, rows: Index, row_bytes: int) -> None:
        """For data of this size. Each row of the weights has one word for each column."""

    @abstractmethod
    def step(self, data: Sequence[Matrix], weights: Sequence[Matrix], dtype: DType) -> None:
        """Adds the product of each matrix of data by each matrix of int8 weights to its sums."""

    @abstractmethod
    def add_parts(
        self, across: int, data: Sequence[Matrix], weights: Sequence[Matrix], dtype: DType
    ) -> None:
        """Adds one product to one of the upper matrices of sums.

        A bfloat16 operand may have several parts, each 256 times smaller than the one before.
        Products of parts that float32 could not tell from the whole are left out.
        """

    @abstractmethod
    def pick_parts(self, table: Value, places: Value) -> Value:
        """Of 32 halves, those that the low five bits of each place pick."""

    @abstractmethod
    def take(self, down: int, across: int, target: Matrix) -> None:
        """Stores one matrix of sums, and clears it."""


def pick_by_lanes(table: Memory, words: Value) -> Value:
    return joined([table.load(at.to(I64) * F32.itemsize, F32) for at in (words & 15).parts(1)])


def pick_bytes_by_lanes(table: Memory, codes: Value) -> Value:
    return joined([table.load(at.to(I64), U8) for at in codes.parts(1)])


def widen_by_instruction(bits: Value) -> Value:
    return bits.code.from_half(bits)


@dataclass(frozen=True)
class InstructionSet:
    name: str  # of its target
    processor: Processor
    intrinsics: Intrinsics
    floats: Microkernel
    wide: Microkernel  # on 16-bit operands, so it is exact for any codes and zero points
    dot: Callable[[int], ByteDot]  # for weights up to this size, with the lanes of `wide`
    bytes: tuple[Microkernel, ...] = ()  # exact on 8-bit operands
    byte_pairs: BytePairs | None = None
    bfloat16: Microkernel | None = None  # it may take subnormal numbers for zero
    matrix_unit: type[MatrixUnit] | None = None
    # Takes 16 floats in memory, and gives those that the low four bits of each word pick.
    pick_floats: Callable[[Memory, Value], Value] = pick_by_lanes
    # The same for 16 bytes in memory, and bytes below 16.
    pick_bytes: Callable[[Memory, Value], Value] = pick_bytes_by_lanes
    widen_halves: Callable[[Value], Value] = widen_by_instruction  # from float16's bits
    # Repeats a word in as many lanes, for a multiply.
    broadcast: Callable[[Value, int], Value] = Value.spread
    registers: int = 16  # for vectors
    # How many pages of weights a core should fetch at once, if its own prefetcher is too slow.
    fetch_streams: int = 0
    # The data caches of one core.
    first_level_bytes: int = 32 << 10
    second_level_bytes: int = 512 << 10
