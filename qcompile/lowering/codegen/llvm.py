"""TIR that LLVM compiles: the kernels of a CPU, and the host's entry for every target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import PointerType, StringImm

from qcompile.errors import Error
from qcompile.host.building import build_folder
from qcompile.host.files import largest_file, memory_file, path_of
from qcompile.host.linking import triple
from qcompile.ir.types import BOOL, F16, F32, I32, I64, U8, U16, DType
from qcompile.lowering.codegen.code import Code
from qcompile.lowering.codegen.memory import BufferWords, Memory
from qcompile.lowering.codegen.values import (
    I128,
    U64,
    Index,
    Value,
    immediate,
    register_dtype,
    tir_type,
)

# Long, straight code, which takes long to optimise and gains nothing from it.
_ENTRIES = ("qcompile_sizes", "qcompile_run", "qcompile_stage")
_ENDLESS = 2**62
_MOST_UNROLLED = 1024
_LARGEST_OBJECT_BYTES = 64 << 20
_CLAIM = """
define i64 @claim(i64 %address, i64 %value) {
  %word = inttoptr i64 %address to ptr
  %outcome = cmpxchg ptr %word, i64 0, i64 %value monotonic monotonic
  %before = extractvalue { i64, i1 } %outcome, 0
  ret i64 %before
}
"""


@dataclass(frozen=True)
class Processor:
    """What LLVM generates code for."""

    machine: str
    cpu: str
    features: tuple[str, ...] = ()


# What every processor of each machine runs.
BASELINES = {
    "x86_64": Processor("x86_64", "x86-64"),
    "aarch64": Processor("aarch64", "generic", ("+neon",)),
}


class LlvmMemory(Memory):
    def __init__(self, code: LlvmCode, buffer: Any) -> None:
        self._code, self._buffer = code, buffer

    def _span(self, offset: Index, size: int) -> list[Any]:
        start = self._code.value(offset).expr
        return [start if size == 1 else tirx.Ramp(start, immediate(1), size)]

    def load(self, offset: Index, dtype: DType, lanes: int = 1) -> Value:
        size = dtype.itemsize * lanes
        raw = self._code.bind(tirx.BufferLoad(self._buffer, self._span(offset, size)), U8, size)
        return raw > 0 if dtype == BOOL else raw.bits_as(register_dtype(dtype))

    def store(self, offset: Index, value: Value) -> None:
        raw = value.to(U8) if value.dtype == BOOL else value.bits_as(U8)
        self._code.add(tirx.BufferStore(self._buffer, raw.expr, self._span(offset, raw.lanes)))

    def pointer(self, offset: Index = 0) -> Any:
        return tirx.address_of(tirx.BufferLoad(self._buffer, self._span(offset, 1)))

    def address(self, offset: Index = 0) -> Value:
        return self._code.bind(tirx.reinterpret("uint64", self.pointer(offset)), U64).to(I64)

    def prefetch(self, offset: Index, level: int = 1) -> None:
        read, keep_close, data = (immediate(flag, I32) for flag in (0, 4 - level, 1))
        self._code.effect("llvm.prefetch", self.pointer(offset), read, keep_close, data)


class LlvmCode(Code):
    int64_wraps_in = I128  # TVM rules out unsigned overflow too. LLVM narrows this again.

    def __init__(self) -> None:
        super().__init__()
        self._imported: set[str] = set()

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        if isinstance(value.expr, tirx.IntImm):  # TVM takes a literal zero for a null pointer
            value = self.bind(value.expr, value.dtype)
        lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
        return self.bind(
            tirx.call_intrin(tir_type(dtype, lanes), "tirx.reinterpret", value.expr), dtype, lanes
        )

    def intrinsic(self, name: str, operands: Sequence[Value], dtype: DType, lanes: int) -> Value:
        exprs = (operand.expr for operand in operands)
        return self.bind(
            tirx.call_llvm_pure_intrin(tir_type(dtype, lanes), name, *exprs), dtype, lanes
        )

    def written_in_llvm(self, source: str, name: str, operands: Sequence[Value]) -> Value:
        """Calls a function of LLVM's own language, for what TVM lacks. It is inlined.

        The result has the type of the first operand.
        """
        if name not in self._imported:
            self._imported.add(name)
            zero = immediate(0, I32)
            self._declarations.append(
                tirx.AttrStmt(zero, "pragma_import_llvm", StringImm(source), tirx.Evaluate(zero))
            )
        dtype, lanes = operands[0].dtype, operands[0].lanes
        call = tirx.call_pure_extern(tir_type(dtype, lanes), name, *(x.expr for x in operands))
        return self.bind(call, dtype, lanes)

    def claim(self, address: Value, value: Value) -> Value:
        """Whether this thread changed the word from 0 to the value. Only one can."""
        return self.written_in_llvm(_CLAIM, "claim", [address, value]).equals(0)

    def effect(self, intrinsic: str, *operands: Any) -> None:
        """An intrinsic with no result."""
        self.add(tirx.Evaluate(tirx.call_llvm_intrin("void", intrinsic, *operands)))

    def opaque(self, count: Index) -> Index:
        """Given copies of a loop nest, LLVM takes longer, and then runs out of registers."""
        if not isinstance(count, int) or not 1 < count <= _MOST_UNROLLED:
            return count
        return self.constant(count, F32).unfused().to(I64)

    def from_half(self, bits: Value) -> Value:
        return bits.bits_as(F16).to(F32)

    def to_half(self, value: Value) -> Value:
        return value.to(F16).bits_as(U16)

    def memory_at(self, address: Value) -> Memory:
        return LlvmMemory(self, self._buffer_at(address, U8))

    def words_at(self, address: Value) -> BufferWords:
        return BufferWords(self, self._buffer_at(address, I64))

    def _buffer_at(self, address: Value, dtype: DType) -> Any:
        pointer = tirx.Var("p", PointerType(tir_type(dtype, 1)))
        handle = tirx.reinterpret("handle", address.to(U64).expr)
        self.add(tirx.Bind(pointer, tirx.reinterpret(pointer.ty, handle)))
        buffer = tirx.decl_buffer(
            (immediate(_ENDLESS),),
            dtype.name,
            "m",
            data=pointer,
            data_alignment=dtype.itemsize,
            layout=None,
        )
        self.add(tirx.DeclBuffer(buffer, data=pointer))
        return buffer

    def stack(self, size: int) -> Memory:
        buffer = tirx.decl_buffer(
            (immediate(size),), "uint8", "s", scope="local", data_alignment=64, layout=None
        )
        self.add(tirx.AllocBuffer(buffer))
        memory = LlvmMemory(self, buffer)
        # Keeps the block in memory: LLVM 22 makes invalid code when it merges vector stores to one.
        memory.prefetch(0)
        return memory


def generate(functions: Mapping[str, Any], processor: Processor) -> Any:
    """None may call another of them: TVM's alias information holds only within a function."""
    llvm = tvm.target.Target(
        {
            "kind": "llvm",
            "mtriple": triple(processor.machine),
            "mcpu": processor.cpu,
            "mattr": list(processor.features),
            "opt-level": 3 if functions.keys().isdisjoint(_ENTRIES) else 1,
        }
    )
    named = {
        name: function.with_attr({"global_symbol": name, "target": llvm, "tirx.noalias": True})
        for name, function in functions.items()
    }
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(named), llvm)


def object_file(functions: Mapping[str, Any], processor: Processor) -> bytes:
    """LLVM ends the process if a write fails, so it writes to memory where it can."""
    if largest_file() < _LARGEST_OBJECT_BYTES:
        raise Error(
            f"compiling needs a limit on file sizes (ulimit -f) of at least "
            f"{_LARGEST_OBJECT_BYTES:,} bytes"
        )
    module = generate(functions, processor)
    try:
        memory = memory_file()
    except OSError:
        with build_folder(__package__) as folder:
            module.write_to_file(str(path := folder / "module.o"), "o")
            return path.read_bytes()
    with memory:
        module.write_to_file(path_of(memory), "o")
        return memory.read()
