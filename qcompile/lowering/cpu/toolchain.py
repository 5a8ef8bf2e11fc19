"""Generates a CPU's object code with TVM, and links it into a shared library."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from qcompile.host.linking import shared_library, support_files
from qcompile.host.processor import usable_cpus
from qcompile.lowering.backend import Linker
from qcompile.lowering.codegen.llvm import LlvmCode, Processor, object_file
from qcompile.lowering.planning.kernel import Launch, Routine
from qcompile.progress import with_progress
from qcompile.runtime import frame

KERNEL_PREFIX = "qcompile_kernel_"
# Every kernel is generated under this name, so that its object file can serve any model.
_UNNUMBERED = f"{KERNEL_PREFIX}unnumbered"
_SLOT_NAMES = "THREADS", "PARALLEL", "THREAD_NUMBER", "TIMERS", "STATUS", "SIZES"
_SLOTS = tuple(f"-D{x}={getattr(frame, x)}" for x in _SLOT_NAMES)
_SLOTS += (f"-DWEIGHT_TABLE={frame.WEIGHTS}",)
_routine_objects: dict[tuple[Routine, Processor], bytes] = {}


def _dispatcher(count: int) -> Any:
    """Calls a kernel by its number, so that the C around it is the same for every model."""
    code = LlvmCode()
    number, *arguments = (code.integer_parameter() for _ in range(6))

    def among(low: int, high: int) -> None:
        middle = (low + high) // 2
        if middle > low:
            code.either(number < middle, lambda: among(low, middle), lambda: among(middle, high))
        elif high:
            code.extern(f"{KERNEL_PREFIX}{low}", *arguments)

    among(0, count)
    return code.function()


def _object_of(name: str, function: Any, processor: Processor) -> bytes:
    return function if isinstance(function, bytes) else object_file({name: function}, processor)


def _routine_object(routine: Routine, processor: Processor) -> bytes:
    """It is the same in every model, so a process generates it once."""
    if isinstance(routine.function, bytes):
        return routine.function
    processor = routine.processor or processor
    if (key := (routine, processor)) not in _routine_objects:
        _routine_objects[key] = _object_of(routine.name, routine.function, processor)
    return _routine_objects[key]


def _numbered(kernel: bytes, number: int) -> bytes:
    """Renames its symbol. LLVM writes the table of names after the code and the data."""
    before, old, after = kernel.rpartition(_UNNUMBERED.encode())
    return before + f"{KERNEL_PREFIX}{number}".encode().ljust(len(old), b"\0") + after


class _Linker(Linker):
    """LLVM works on other threads, while the later kernels are written."""

    def __init__(self, compiler: list[str], processor: Processor, pool: Executor) -> None:
        super().__init__()
        self._compiler, self._processor, self._pool = compiler, processor, pool
        self._support = pool.submit(support_files, tuple(compiler), _SLOTS)
        # By a kernel's number, or another function's name.
        self._jobs: dict[int | str, tuple[Future[bytes], Callable[[], bytes]]] = {}
        self._objects: dict[int | str, bytes] = {}

    def _start(self, key: int | str, generate: Callable[..., bytes], *source: Any) -> None:
        if key not in self._jobs:
            job = partial(generate, *source, self._processor)
            self._jobs[key] = self._pool.submit(job), job

    def add(self, kernel: Launch) -> None:
        for routine in kernel.routines:
            self._start(routine.name, _routine_object, routine)
        self._start(len(self.kernels), _object_of, _UNNUMBERED, kernel.function)
        super().add(kernel)

    def link(self, entries: Mapping[str, Any]) -> bytes:
        functions = {**entries, "qcompile_kernel": _dispatcher(len(self.kernels))}
        # launch.c runs it on its threads.
        functions["qcompile_stage"] = functions.pop("qcompile_run")
        self._start("entries", object_file, functions)
        jobs = list(self._jobs.items())[::-1]
        for key, (made, job) in with_progress(jobs, len(jobs), "generating code"):
            self._objects[key] = job() if made.cancel() else made.result()  # this thread helps
        objects = [
            _numbered(self._objects[key], key) if isinstance(key, int) else self._objects[key]
            for key in self._jobs
        ]
        return shared_library(self._compiler, objects, self._support.result())

    def built(self, number: int, launch: Launch) -> Launch:
        routines = (Routine(x.name, self._objects[x.name]) for x in launch.routines)
        return replace(launch, function=self._objects[number], routines=tuple(routines))


@contextmanager
def linker(compiler: list[str], processor: Processor) -> Iterator[Linker]:
    pool = ThreadPoolExecutor(max(usable_cpus() - 1, 1))  # one core writes the kernels
    try:
        yield _Linker(compiler, processor, pool)
    finally:
        pool.shutdown(cancel_futures=True)
