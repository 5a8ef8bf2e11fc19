"""Calls a CUDA program: on the caller's stream, with weights that are uploaded once."""

from __future__ import annotations

import ctypes
import weakref
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from qcompile.errors import ArtifactError, Error
from qcompile.runtime import frame
from qcompile.runtime.cpu import CpuRunner
from qcompile.runtime.memory import is_worth_keeping
from qcompile.runtime.program import CallSizes, Program, Runner

_FLAG_WORDS = 3
_FLAG_BYTES = 8 * _FLAG_WORDS


class _Cuda:
    """The functions of `launch.cuh`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        library.qcompile_error_text.restype = ctypes.c_char_p

    def text(self, error: int) -> str:
        return self.library.qcompile_error_text(ctypes.c_int64(error)).decode()

    def __call__(self, name: str, *numbers: int) -> None:
        if error := getattr(self.library, f"qcompile_{name}")(*map(ctypes.c_int64, numbers)):
            raise Error(f"CUDA failed: {self.text(error)}")


class _Block:
    """Memory of the device, or pinned memory of the host. Freeing it waits for the device."""

    def __init__(self, cuda: _Cuda, size: int, *, on_host: bool = False) -> None:
        result = ctypes.c_int64()
        cuda("allocate", ctypes.addressof(result), max(size, 1), on_host)
        self.size, self.address = size, result.value
        weakref.finalize(self, cuda, "free", self.address, on_host).atexit = False


class _Workspace:
    """What one call needs. The next call on its stream can reuse it at once, as that runs later."""

    def __init__(self, cuda: _Cuda, stream: int) -> None:
        self._cuda, self.stream, self._blocks = cuda, stream, dict[object, _Block]()
        # Kernels report a bad index in `flag`, and the host reads its copy in `seen`.
        self.flag, self._mirror = _Block(cuda, _FLAG_BYTES), _Block(cuda, _FLAG_BYTES, on_host=True)
        self.seen = (ctypes.c_int64 * _FLAG_WORDS).from_address(self._mirror.address)
        self.clear_flag()

    def block(self, purpose: object, size: int) -> int:
        if purpose not in self._blocks or not is_worth_keeping(self._blocks[purpose].size, size):
            self._blocks[purpose] = _Block(self._cuda, size)
        return self._blocks[purpose].address

    def copy(self, target: int, source: int, size: int) -> None:
        self._cuda("copy", target, source, size, self.stream)

    def wait(self) -> None:
        self._cuda("wait", self.stream)

    def fetch_flag(self) -> None:
        self.copy(self._mirror.address, self.flag.address, _FLAG_BYTES)

    def clear_flag(self) -> None:
        self.seen[:] = [0] * _FLAG_WORDS
        self.copy(self.flag.address, self._mirror.address, _FLAG_BYTES)
        self.wait()


class DeviceRunner(Runner):
    """Its library stays loaded: CUDA's runtime cannot be unloaded, and it frees the blocks."""

    def __init__(self, program: Program, timers: array[int] | None = None) -> None:
        super().__init__(program, timers)
        if not self._library.qcompile_has_driver():
            raise ArtifactError(
                "the model was compiled for CUDA, but this machine has no NVIDIA driver"
            )
        self._cuda = _Cuda(self._library)
        if error := self._library.qcompile_find_devices():
            raise ArtifactError(
                f"the model was compiled for CUDA, but no GPU can be used: {self._cuda.text(error)}"
            )
        self._uploaded: dict[int, _Block] = {}
        self._idle: dict[tuple[int, int], list[_Workspace]] = {}
        self._has_checks = any(failure.kind in ("index", "value") for failure in program.failures)

    def _is_resident(self, buffer: Any) -> bool:
        """For the simulator, torch's tensors play the device's and NumPy's the host's."""
        if not hasattr(buffer, "is_cuda") or buffer.data_ptr() % buffer.itemsize:
            return False  # a GPU cannot read a misaligned element, so it gets a copy
        return buffer.is_cuda or self._program.target.is_simulated

    def _workspace(self, device: int, stream: int) -> _Workspace:
        self._cuda("select", device)
        if device not in self._uploaded:
            weights = _Block(self._cuda, self._program.weights.size)
            self._cuda("copy", weights.address, self._weights, weights.size, stream)
            self._cuda("wait", stream)  # other streams will read them too
            self._uploaded.setdefault(device, weights)
        try:
            return self._idle.setdefault((device, stream), []).pop()
        except IndexError:
            return _Workspace(self._cuda, stream)

    def execute(
        self,
        sizes: CallSizes,
        buffers: Sequence[Any],
        make_outputs: Callable[[CallSizes], list[Any]],
        library: Any,
    ) -> CallSizes:
        with library.stream() as (device, stream):
            space = self._workspace(device, stream)
            try:
                return self._on(
                    space,
                    self._uploaded[device].address,
                    sizes,
                    buffers,
                    make_outputs,
                    library.address,
                )
            finally:
                self._idle[device, stream].append(space)

    def _on(
        self,
        space: _Workspace,
        weights: int,
        sizes: CallSizes,
        inputs: Sequence[Any],
        make_outputs: Callable[[CallSizes], list[Any]],
        address: Callable[[Any], int],
    ) -> CallSizes:
        self._raise_if_flagged(space)
        staged: dict[int, int] = {}

        def place(buffer: Any) -> int:
            if self._is_resident(buffer):
                return address(buffer)
            if id(buffer) not in staged:
                staged[id(buffer)] = space.block(("staged", len(staged)), buffer.nbytes)
            return staged[id(buffer)]

        addresses = list(map(place, inputs))
        for buffer in (x for x in inputs if id(x) in staged):
            space.copy(place(buffer), address(buffer), buffer.nbytes)
        table, arenas, outputs = array("q", sizes.table), list[int](), list[Any]()
        for stage in range(self._layout.stages):
            is_last = stage == self._layout.stages - 1
            sizes = self._derived(table, stage) if stage else sizes
            arenas.append(space.block(stage, sizes.arena_bytes))
            outputs = make_outputs(sizes) if is_last else []
            results = list(map(place, outputs)) if is_last else [0] * len(sizes.output_shapes)
            context = space.stream, space.flag.address, 1
            call = self._frame(table, addresses + results + arenas, context, weights)
            self._run(call.buffer_info()[0], stage)
            if (status := call[frame.STATUS]) < 0:
                raise Error(f"CUDA failed: {self._cuda.text(-status)}")
            if status:  # a bad index before it may be the cause
                space.fetch_flag()
                space.wait()
                self._raise_if_flagged(space)
                raise self._error(call, table, stage)
            if self._has_checks:
                space.fetch_flag()
                if staged or not is_last or not self.defers_index_errors:
                    space.wait()
                    self._raise_if_flagged(space)
        for buffer in (x for x in outputs if id(x) in staged):
            space.copy(address(buffer), place(buffer), buffer.nbytes)
        if staged:
            space.wait()
        return sizes

    def _raise_if_flagged(self, space: _Workspace) -> None:
        if space.seen[frame.STATUS]:
            space.wait()
            error = self._error(space.seen[:])
            space.clear_flag()
            raise error

    def check_indices(self) -> None:
        for space in [x for spaces in self._idle.values() for x in spaces]:
            space.wait()
            self._raise_if_flagged(space)


def runner_for(program: Program, timers: array[int] | None = None) -> Runner:
    return (DeviceRunner if program.target.is_cuda else CpuRunner)(program, timers)
