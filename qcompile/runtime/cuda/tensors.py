"""PyTorch's tensors, streams and allocator, for a CUDA program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from qcompile import torch_private
from qcompile.errors import InputError
from qcompile.runtime.calls.runner import CallSizes, Runner
from qcompile.runtime.calls.shortcut import Shortcut
from qcompile.runtime.calls.torch_tensors import Allocate, TorchTensors
from qcompile.runtime.cuda import simulated
from qcompile.runtime.cuda.runner import DeviceRunner, Gpu
from qcompile.signature import Signature

_ALIGNMENT, _POISON = 256, 0xA5


def _current_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


class CudaTensors(TorchTensors):
    """Results are on the GPU. An input that is not there already is copied to it."""

    index: int
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]

    def __init__(self, device: torch.device | None) -> None:
        if not torch.cuda.is_available():
            raise InputError(
                "this build of PyTorch cannot use a GPU; call the model with NumPy arrays"
            )
        self.device = device or torch.device("cuda", torch.cuda.current_device())
        self.index = self.device.index
        self.current_device = torch_private.optional("current_device") or torch.cuda.current_device
        self.current_stream = torch_private.optional("current_stream") or _current_stream

    def _selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    @contextmanager
    def on_gpu(self) -> Iterator[Gpu]:
        with self._selected():
            yield self

    def holds(self, buffer: Any) -> bool:
        """A GPU cannot read a misaligned element, so such a tensor gets a copy."""
        return (
            isinstance(buffer, torch.Tensor)
            and buffer.device == self.device
            and not buffer.data_ptr() % buffer.itemsize
        )

    def block(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def share(self, block: Any) -> None:
        if isinstance(block, torch.Tensor):
            block.record_stream(torch.cuda.current_stream(self.device))

    def is_taken_as_is(self, value: Any, buffer: Any) -> bool:
        return self.holds(value) and super().is_taken_as_is(value, buffer)

    def allocator(self) -> Allocate:
        """It allocates on the current device."""
        return torch_private.optional("empty_strided_cuda") or self._allocate

    def _prepared(self, runner: Runner, sizes: CallSizes) -> Callable[[Iterable[int]], None]:
        assert isinstance(runner, DeviceRunner)
        allocate = self.allocator()
        return runner.prepared_on(self, sizes, lambda n: partial(allocate, (n,), (1,), torch.uint8))

    def shortcut(
        self, runner: Runner, signature: Signature, sizes: CallSizes, inputs: Sequence[Any]
    ) -> Shortcut:
        count, is_alike, call_here = super().shortcut(runner, signature, sizes, inputs)
        widths = [(at, x.itemsize) for at, x in enumerate(inputs) if x.itemsize > 1]
        index, current_device = self.index, self.current_device

        def fits(*tensors: Any) -> bool:
            if not is_alike(*tensors):
                return False
            for at, width in widths:  # noqa: SIM110 (a generator would take twice as long)
                if tensors[at].data_ptr() % width:
                    return False
            return True

        def call(*tensors: Any) -> Any:
            if current_device() == index:
                return call_here(*tensors)
            with self._selected():
                return call_here(*tensors)

        return Shortcut(count, fits if widths else is_alike, call)


class SimulatedTensors(CudaTensors):
    """For the simulator, torch's CPU tensors play the GPU's, and NumPy's arrays the host's."""

    def __init__(self) -> None:
        stream = simulated.current_stream()
        self.index = stream.device if stream else 0
        self.current_device, self.current_stream = partial(int, self.index), simulated.handle

    def _selected(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def address(self, buffer: Any) -> int:
        return super().address(simulated.kept(buffer))

    def shortcut(
        self, runner: Runner, signature: Signature, sizes: CallSizes, inputs: Sequence[Any]
    ) -> Shortcut:
        count, fits, call = super().shortcut(runner, signature, sizes, inputs)
        kept = simulated.kept
        return Shortcut(count, fits, lambda *tensors: call(*kept(tensors)))

    def block(self, size: int) -> torch.Tensor:
        """Poisoned, so that reading what was never written shows."""
        whole = torch.full((size + _ALIGNMENT,), _POISON, dtype=torch.uint8, device="cpu")
        return simulated.kept(whole[-whole.data_ptr() % _ALIGNMENT :][: max(size, 1)])

    def share(self, block: Any) -> None:
        simulated.kept(block)

    def allocator(self) -> Allocate:
        allocate = TorchTensors.allocator(self)
        return lambda *layout: simulated.kept(allocate(*layout))

    def assign(self, targets: list[Any], values: list[torch.Tensor]) -> None:
        simulated.in_order(partial(super().assign, targets, values))
