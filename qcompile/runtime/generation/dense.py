"""The cache of a step that takes one sequence: each text has whole buffers of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from qcompile.errors import InputError, UnsupportedError
from qcompile.host.memory import untouched_zeros
from qcompile.runtime.calls.cpu import CpuRunner
from qcompile.runtime.calls.tensors import NumpyTensors
from qcompile.runtime.cuda.runner import DeviceRunner
from qcompile.runtime.generation.caches import Cache, Part, Text
from qcompile.runtime.memory import Array
from qcompile.runtime.model import CompiledModel
from qcompile.signature import Leaf, TensorSpec

Run = Callable[[Array, int, Array], object]  # takes tokens, the number before them, and the logits


class DenseCache(Cache):
    def __init__(self, step: CompiledModel) -> None:
        super().__init__(step)
        self._runs = WeakKeyDictionary[Text, Run]()

    @property
    def used_bytes(self) -> int:
        whole = (x.cached * sum(each.nbytes for each in x.memory) for x in list(self._runs))
        return sum(whole) // self.decoding.max_length

    def reserve(self, text: Text) -> None:
        super().reserve(text)
        if not text.memory:
            inputs = self.step.entry.signature.inputs
            text.memory = [_untouched(inputs[at]) for at, _ in self.decoding.state]
        if text not in self._runs:
            self._runs[text] = self._prepared(text.memory)

    def fork(self, text: Text) -> Text:
        other = Text(text.tokens.copy(), 0, text.is_long)
        # A GPU makes its cache again.
        if text.cached and not self.step.entry.program.target.is_cuda:
            self.reserve(other)
            for at, (_, axis) in enumerate(self.decoding.state):
                used = (*[slice(None)] * axis, slice(text.cached))
                other.memory[at][used] = text.memory[at][used]
            other.cached, other.is_long = text.cached, text.is_long
        return other

    def compute(self, parts: Sequence[Part]) -> Array:
        logits = np.empty((sum(x.rows for x in parts), self.logit_count), np.float32)
        rows = iter(logits)
        for text, stop, count in parts:
            for end in range(stop - count + 1, stop + 1):  # a step gives only its last row
                self._advance(text, end, next(rows))
        return logits

    def _advance(self, text: Text, stop: int, logits: Array) -> None:
        # A step takes the long factors only if it ends past the switch.
        first = max((self.decoding.switch or 0) + 1 - text.cached, 0) if text.is_long else 0
        if text.cached + first > stop:
            raise UnsupportedError("this decoder gives no logits from both sides of its switch")
        for piece in _pieces(np.array(text.tokens[text.cached : stop]), first, self.decoding.piece):
            self._runs[text](piece, text.cached, logits)
            text.cached += len(piece)

    def _prepared(self, cache: list[Array]) -> Run:
        """A token leaves Python's own data out of cache, so the call is laid out ahead."""
        runner, address = self.step.runner, NumpyTensors.address
        if isinstance(runner, CpuRunner):
            step = runner.stepping(list(map(address, cache)))
            return lambda tokens, past, logits: step(
                (len(tokens), past), [address(tokens)], address(logits)
            )
        assert isinstance(runner, DeviceRunner)
        held = runner.kept(cache)
        if self.step.entry.program.layout.stages == 1:
            on_gpu = runner.stepping(held)
            return lambda tokens, past, logits: on_gpu((len(tokens), past), tokens, logits)
        return lambda tokens, past, logits: runner.execute(
            runner.sizes([len(tokens), past]),
            [tokens, *held()],
            lambda _: [logits, *held()],
            NumpyTensors,
        )


def _pieces(tokens: Array, first: int, most: int) -> list[Array]:
    """One of `first` tokens, if that is not zero, and then even ones of at most `most`."""
    if len(tokens) <= max(first, most):
        return [tokens]
    count = -(-(len(tokens) - first) // most)
    return [tokens[:first]] * bool(first) + np.array_split(tokens[first:], count)


def _untouched(spec: Leaf) -> Array:
    assert isinstance(spec, TensorSpec)
    shape, bits = tuple(map(int, spec.shape)), np.dtype(spec.dtype.replace("bfloat", "uint"))
    size = math.prod(shape) * bits.itemsize
    try:
        return np.frombuffer(untouched_zeros(size), bits).reshape(shape)
    except OSError:
        raise InputError(
            f"max_length needs a cache of over {size:,} bytes, which is too many"
        ) from None
