"""Streams, graphs and a clock: PyTorch's on a GPU, or the simulator's."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks.timing import Call
from qcompile.runtime.cuda import simulated


class Gpu:
    device = "cuda"
    seconds_for_a_round = 0.02

    def __init__(self, runner: Any) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no GPU here")

    def name(self) -> str:
        return torch.cuda.get_device_name()

    def wait(self) -> None:
        torch.cuda.synchronize()

    @contextmanager
    def on_new_stream(self, late_work: Call) -> Iterator[None]:
        """The stream starts with that work, after a pause that a wrong stream would overtake."""
        self.wait()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # cycles
            late_work()
            yield
        stream.synchronize()

    def captured(self, call: Call) -> tuple[Any, Call]:
        """The call's result, and what replays it."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = call()
        return result, graph.replay

    def peer_captured(self, call: Call) -> tuple[Any, Call]:
        return self.captured(call)

    def seconds(self, call: Call, count: int) -> float:
        """For one of so many calls in a row, with the wait for the last."""
        self.wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        self.wait()
        return (time.perf_counter() - start) / count


class SimulatedGpu(Gpu):
    """Its times say nothing of a GPU's. The peers run on the CPU."""

    device = "cpu"
    seconds_for_a_round = 0.0

    def __init__(self, runner: Any) -> None:
        self._cuda = runner.start()

    def name(self) -> str:
        return "the simulator, on small forms of the rows. Its times say nothing of a GPU's."

    def wait(self) -> None:
        self._cuda.wait_for_device(0)

    @contextmanager
    def on_new_stream(self, late_work: Call) -> Iterator[None]:
        with (stream := simulated.Stream(self._cuda)).current():
            simulated.in_order(late_work)
            yield
        stream.synchronize()

    def captured(self, call: Call) -> tuple[Any, Call]:
        with (graph := simulated.Graph(self._cuda)).capture():
            result = call()
        return result, graph.replay

    def peer_captured(self, call: Call) -> tuple[Any, Call]:
        return None, call


GPUS: dict[str, Callable[[Any], Gpu]] = {"cuda": Gpu, "cuda-sim": SimulatedGpu}
