"""Streams and graph capture for a model that runs in the simulator, as `torch.cuda` has them.

Each such model has a simulated driver of its own, so a stream serves one model.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from qcompile.runtime.cuda.library import CudaLibrary

T = TypeVar("T")
_current = ContextVar["Stream | None"]("stream", default=None)
current_stream = _current.get


class State(ctypes.Structure):
    """What the simulated driver has done. With `skips_kernels`, a launch runs nothing."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("starter", "allocated_bytes", "waits", "kernel_launches", "graph_launches"),
            *("live_graphs", "node_updates", "skips_kernels", "contexts"),
        )
    )


def state_of(library: ctypes.CDLL) -> State:
    """Does not start CUDA."""
    library.qcompile_simulated_state.restype = ctypes.c_void_p
    return State.from_address(library.qcompile_simulated_state())


class Stream:
    """Its work runs only when it is waited for. Until then, results hold nothing."""

    def __init__(self, cuda: CudaLibrary, device: int = 0) -> None:
        self.cuda, self.device, self.handle = cuda, device, cuda.get("simulated_stream", device)
        self.in_use: list[object] = []  # as a GPU's allocator would keep it for queued work

    @contextmanager
    def current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def synchronize(self) -> None:
        self.cuda.do("wait", self.handle)
        self.in_use.clear()


class Graph:
    """It is replayed on the current stream."""

    def __init__(self, cuda: CudaLibrary) -> None:
        self._stream, self._handle = Stream(cuda), 0

    @contextmanager
    def capture(self) -> Iterator[None]:
        stream = self._stream
        stream.cuda.do("simulated_begin_capture", stream.handle)
        try:
            with stream.current():
                yield
        finally:
            self._handle = stream.cuda.get("simulated_end_capture", stream.handle)

    def replay(self) -> None:
        kept(self)
        self._stream.cuda.do("simulated_replay", self._handle, handle())


def handle(device: int = 0) -> int:
    """Of the current stream."""
    return stream.handle if (stream := current_stream()) else 0


def kept(value: T) -> T:
    """Keeps it alive until the current stream has run its work."""
    if stream := current_stream():
        stream.in_use.append(value)
    return value


def in_order(work: Callable[[], Any]) -> None:
    """Runs it on the host, in its turn on the current stream."""
    if (stream := current_stream()) is None:
        work()
        return
    callback = kept(ctypes.CFUNCTYPE(None)(work))
    address = ctypes.cast(callback, ctypes.c_void_p).value or 0
    stream.cuda.do("simulated_callback", address, stream.handle)
