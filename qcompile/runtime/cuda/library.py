"""The functions of `launch.cuh`, as a CUDA program's library has them."""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qcompile.errors import ArtifactError, Error
from qcompile.host.libraries import has_cuda_driver
from qcompile.runtime import frame

FLAG_WORDS = 3
CHECKS, REPLAYS = 1, 2  # the bits of a call's mode
NOT_CAPTURABLE = 900  # cudaErrorStreamCaptureUnsupported
_OLD_DRIVER = 35  # cudaErrorInsufficientDriver
_NO_DRIVER = "the model was compiled for CUDA, but this machine has no NVIDIA driver"


def require_driver() -> None:
    if not has_cuda_driver():
        raise ArtifactError(_NO_DRIVER)


def words_at(address: int, count: int = FLAG_WORDS) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


class CudaLibrary:
    """Making one starts CUDA. The library stays loaded, as CUDA's runtime cannot be unloaded."""

    # Of the call table's address, the stage, the device, the mode, and the mailbox or 0.
    run_stage: Callable[[int, int, int, int, int], object]

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.qcompile_error_text.restype = ctypes.c_char_p
        if not library.qcompile_has_driver():
            raise ArtifactError(_NO_DRIVER)
        if error := library.qcompile_find_devices():
            toolkit = getattr(library, "qcompile_toolkit", int)() // 1000
            is_too_old = error == _OLD_DRIVER and toolkit > 0
            need = f"; it needs a driver for CUDA {toolkit}" * is_too_old
            raise ArtifactError(
                f"the model was compiled for CUDA, but no GPU can be used: {self.text(error)}{need}"
            )
        library.qcompile_copy.argtypes = [ctypes.c_int64] * 4
        self._bind()

    def _bind(self) -> None:
        self._library.qcompile_call.argtypes = [ctypes.c_int64] * 5
        self.run_stage = self._library.qcompile_call
        weakref.finalize(self, self._library.qcompile_forget_graphs).atexit = False

    def text(self, error: int) -> str:
        return self._library.qcompile_error_text(ctypes.c_int64(error)).decode()

    def failure(self, error: int) -> Error:
        return Error(f"CUDA failed: {self.text(error)}")

    def do(self, name: str, *numbers: int) -> None:
        if error := getattr(self._library, f"qcompile_{name}")(*map(ctypes.c_int64, numbers)):
            raise self.failure(error)

    def get(self, name: str, *numbers: int) -> int:
        """For a function that first takes the address of its result."""
        result = ctypes.c_int64()
        self.do(name, ctypes.addressof(result), *numbers)
        return result.value

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        if error := self._library.qcompile_copy(target, source, size, stream):
            raise self.failure(error)

    def free(self, address: int) -> None:
        """A failure is not reported: the memory may be that of a forked child's parent."""
        self._library.qcompile_free(ctypes.c_int64(address), ctypes.c_int64(False))

    def selected_device(self) -> int:
        return self.get("selected")

    def is_captured(self, stream: int) -> bool:
        return bool(self._library.qcompile_is_captured(ctypes.c_int64(stream)))

    def wait_for_device(self, device: int) -> None:
        self.do("wait_for_device", device)


class _EarlyLibrary(CudaLibrary):
    """A library from before `qcompile_call`. It launches its kernels one by one, and it waits for
    its flag even if the error is deferred.
    """

    def _bind(self) -> None:
        self._library.qcompile_run.argtypes = [ctypes.c_int64] * 2
        self.run_stage = self._run_stage

    def _run_stage(self, address: int, stage: int, device: int, mode: int, mailbox: int) -> None:
        call, flag = words_at(address, frame.INPUTS), (ctypes.c_int64 * FLAG_WORDS)()
        stream, size = call[frame.STREAM], ctypes.sizeof(flag)
        if mode & CHECKS:
            self.copy(call[frame.FLAG], ctypes.addressof(flag), size, stream)
        self._library.qcompile_run(address, stage)
        if mode & CHECKS:
            self.copy(ctypes.addressof(flag), call[frame.FLAG], size, stream)
            self.do("wait", stream)
            report = words_at(mailbox) if mailbox and not call[frame.STATUS] else call
            if flag[frame.STATUS] and (report is call or not report[frame.STATUS]):
                report[:FLAG_WORDS] = flag

    def selected_device(self) -> int:
        """It cannot ask, so arrays run on the first device, as they always did with it."""
        self.do("select", 0)
        return 0

    def is_captured(self, stream: int) -> bool:
        return False

    def wait_for_device(self, device: int) -> None:
        """Each call has waited for its flag already."""


def started(library: ctypes.CDLL) -> CudaLibrary:
    return (CudaLibrary if hasattr(library, "qcompile_call") else _EarlyLibrary)(library)


_dropped = deque[tuple[CudaLibrary, int]]()


def free_dropped_blocks() -> None:
    """Freeing waits for the GPU, and so destroys any capture of a graph that is under way.

    A finalizer may run at any time. So this is left to calls that wait for the GPU in any case.
    """
    with suppress(IndexError):
        while True:
            cuda, address = _dropped.popleft()
            cuda.free(address)


class Block:
    """Memory of the current device, for callers without PyTorch."""

    def __init__(self, cuda: CudaLibrary, size: int) -> None:
        free_dropped_blocks()
        self.nbytes, self._address = size, cuda.get("allocate", max(size, 1), False)
        weakref.finalize(self, _dropped.append, (cuda, self._address)).atexit = False

    def data_ptr(self) -> int:
        return self._address
