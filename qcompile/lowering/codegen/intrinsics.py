"""What a target can do faster than portable TIR says it, looked up by meaning."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from qcompile.ir import ops
from qcompile.lowering.codegen.fixed_point import Line
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Operand, Value


@dataclass(frozen=True)
class Intrinsics:
    """The defaults are portable. An instruction set overrides what it has instructions for."""

    vector_bytes: int = 16
    narrowest_bytes: int = 16  # the functions below also take vectors of this size
    epilogue_lanes: int = 16  # how many sums an epilogue finishes at once; twice that for codes
    # With fewer codes than this, reading a table beats the arithmetic that reproduces it.
    fewest_rescaled_codes: int = 4
    has_fma: bool = False  # and so divides faster by a known reciprocal
    # One vector of codes, looked up in a table of 256 bytes.
    look_up: Callable[[Memory, Value], Value] | None = None
    # One vector of codes, rescaled along a fixed-point line.
    rescale: Callable[[Line[Operand], Value], Value] | None = None
    # Whole vectors of float32 steps and a small zero point, rounded and saturated to bytes. The
    # last operand says that no step is NaN.
    round_to_bytes: Callable[[ops.Quantize, Value, int, bool], Value] | None = None

    def vectors_of(self, codes: Value) -> list[Value]:
        """The widest that `codes` divide into."""
        is_whole = codes.lanes % self.vector_bytes == 0
        return codes.parts(self.vector_bytes if is_whole else self.narrowest_bytes)
