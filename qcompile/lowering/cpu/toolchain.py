"""Generates a CPU's object code with TVM, and links it into a shared library."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from qcompile.host.building import build_folder
from qcompile.host.linking import shared_library, support_files
from qcompile.host.processor import usable_cpus
from qcompile.lowering.backend import Linker
from qcompile.lowering.codegen.llvm import LlvmCode, Processor, write_object
from qcompile.lowering.planning.kernel import Launch, Routine
from qcompile.progress import with_progress
from qcompile.runtime import frame

KERNEL_PREFIX = "qcompile_kernel_"
# An empty module takes as long to build as a small kernel.
_KERNELS_PER_MODULE = 4
_SLOT_NAMES = "THREADS", "PARALLEL", "THREAD_NUMBER", "TIMERS", "STATUS", "SIZES", "WEIGHTS"
_SLOTS = tuple(f"-D{x}={getattr(frame, x)}" for x in _SLOT_NAMES)
_routine_objects: dict[tuple[Routine, Processor], bytes] = {}


def _dispatcher(count: int) -> Any:
    """Calls a kernel by its number, so that the C around it is the same for every model."""
    code = LlvmCode()
    number, *arguments = (code.integer_parameter() for _ in range(5))

    def among(low: int, high: int) -> None:
        middle = (low + high) // 2
        if middle > low:
            code.either(number < middle, lambda: among(low, middle), lambda: among(middle, high))
        elif high:
            code.extern(f"{KERNEL_PREFIX}{low}", *arguments)

    among(0, count)
    return code.function()


def _write_routine(routine: Routine, processor: Processor, path: Path) -> None:
    """It is the same in every model, so a process generates it once."""
    if code := _routine_objects.get((routine, processor)):
        path.write_bytes(code)
        return
    write_object({routine.name: routine.function}, processor, path)
    _routine_objects[routine, processor] = path.read_bytes()


class _Linker(Linker):
    """LLVM works on other threads, from the time that a module's worth of kernels is written."""

    def __init__(
        self, compiler: list[str], processor: Processor, folder: Path, pool: Executor
    ) -> None:
        super().__init__()
        self._compiler, self._processor, self._folder, self._pool = (
            compiler,
            processor,
            folder,
            pool,
        )
        self._support = pool.submit(support_files, tuple(compiler), _SLOTS)
        self._waiting: dict[str, Any] = {}
        self._routines: set[str] = set()
        self._objects: dict[str, tuple[Future[None], Callable[[], None]]] = {}

    def _start(self, generate: Callable[[Any, Processor, Path], None], source: Any) -> None:
        name = f"{len(self._objects)}.o"
        job = partial(generate, source, self._processor, self._folder / name)
        self._objects[name] = self._pool.submit(job), job

    def add(self, kernel: Launch) -> None:
        for routine in kernel.routines:
            if routine.name not in self._routines:
                self._routines.add(routine.name)
                self._start(_write_routine, routine)
        self._waiting[f"{KERNEL_PREFIX}{len(self.kernels)}"] = kernel.function
        super().add(kernel)
        if len(self._waiting) == _KERNELS_PER_MODULE:
            self._start(write_object, self._waiting)
            self._waiting = {}

    def link(self, entries: Mapping[str, Any]) -> bytes:
        functions = {**entries, "qcompile_kernel": _dispatcher(len(self.kernels))}
        # launch.c runs it on its threads.
        functions["qcompile_stage"] = functions.pop("qcompile_run")
        for module in filter(None, (self._waiting, functions)):
            self._start(write_object, module)
        jobs = list(self._objects.values())[::-1]
        for written, job in with_progress(jobs, len(jobs), "generating code"):
            job() if written.cancel() else written.result()  # this thread is now free to help
        support = self._support.result()
        return shared_library(self._compiler, self._folder, list(self._objects), support)


@contextmanager
def linker(compiler: list[str], processor: Processor) -> Iterator[Linker]:
    with build_folder(__package__) as folder:
        pool = ThreadPoolExecutor(max(usable_cpus() - 1, 1))  # one core writes the kernels
        try:
            yield _Linker(compiler, processor, folder, pool)
        finally:
            pool.shutdown(cancel_futures=True)
