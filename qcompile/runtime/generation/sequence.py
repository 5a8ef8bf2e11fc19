"""One text, with its cache of keys and values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from qcompile.errors import InputError
from qcompile.host.locks import ProcessLock
from qcompile.host.memory import untouched_zeros
from qcompile.runtime.calls.cpu import CpuRunner
from qcompile.runtime.calls.tensors import NumpyTensors
from qcompile.runtime.cuda.runner import DeviceRunner
from qcompile.runtime.memory import Array
from qcompile.runtime.model import CompiledModel
from qcompile.signature import Leaf, TensorSpec


class Sequence:
    """One thread at a time may change it, while others copy it."""

    def __init__(self, step: CompiledModel) -> None:
        assert step.entry.signature.decoding is not None
        self._step, self._decoding = step, step.entry.signature.decoding
        inputs = step.entry.signature.inputs
        self._cache = [_untouched(inputs[at]) for at, _ in self._decoding.state]
        self.tokens: list[int] = []
        self._cached = 0  # how many of the tokens have their keys and values in the cache
        self._is_long = False  # whether those were made past the switch of rotary factors
        self._lock = ProcessLock()
        self.is_lent = False  # whether an iterator is extending it

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        self._cached = min(self._cached, length)

    def copy(self) -> Sequence:
        other = Sequence(self._step)
        with self._lock():
            other.tokens, other._is_long = self.tokens.copy(), self._is_long
            if not self._step.entry.program.target.is_cuda:  # a GPU makes its cache again
                other._cached = filled = self._cached
                for at, (_, axis) in enumerate(self._decoding.state):
                    used = (*[slice(None)] * axis, slice(filled))
                    other._cache[at][used] = self._cache[at][used]
        return other

    def advance(self, new: Array, rows: int = 1) -> Array:
        """Gives the logits after each of the last `rows` tokens. A call that fails adds none."""
        with self._lock():
            return self._advanced(new, rows)

    def _advanced(self, new: Array, rows: int) -> Array:
        decoding, length = self._decoding, len(self.tokens)
        require_room(decoding.max_length, length, len(new))
        switch = math.inf if decoding.switch is None else decoding.switch
        if (length + len(new) > switch) != self._is_long:
            self._cached, self._is_long = 0, not self._is_long
        past, logits = self._cached, np.empty((rows, self._logit_count), np.float32)
        rest = new if past == length else np.concatenate([self.tokens[past:], new])
        # A step takes the long factors only if it ends past the switch.
        first = max(int(switch) + 1 - past, 0) if self._is_long else 0
        most = decoding.piece if decoding.takes_rows or rows == 1 else 1
        for piece in _pieces(rest, first, most):
            # A piece before the wanted rows still gives one, which a later piece writes over.
            stop = max(past + len(piece) - (length + len(new) - rows), 1)
            count = min(stop, len(piece)) if decoding.takes_rows else 1
            sizes = (len(piece), past, count)[: 2 + decoding.takes_rows]
            self._run(piece, sizes, logits[stop - count : stop])
            past += len(piece)
        self.tokens += new.tolist()
        self._cached = past
        return logits

    @cached_property
    def _logit_count(self) -> int:
        return self._step.entry.program.layout.output_shapes[0][-1] or 0

    @cached_property
    def _run(self) -> Callable[[Array, tuple[int, ...], Array], object]:
        """A token leaves Python's own data out of cache, so the call is laid out ahead."""
        runner, cache, address = self._step.runner, self._cache, NumpyTensors.address
        if isinstance(runner, CpuRunner) and self._step.entry.program.layout.stages == 1:
            step = runner.stepping(list(map(address, cache)))
            return lambda tokens, sizes, logits: step(sizes, address(tokens), address(logits))
        held: Callable[[], list[Any]] = (
            runner.kept(cache) if isinstance(runner, DeviceRunner) else lambda: cache
        )
        if isinstance(runner, DeviceRunner) and self._step.entry.program.layout.stages == 1:
            on_gpu = runner.stepping(held)
            return lambda tokens, sizes, logits: on_gpu(sizes, tokens, logits)
        return lambda tokens, sizes, logits: runner.execute(
            runner.sizes(sizes),
            [tokens, *held()],
            lambda _: [logits, *held()],
            NumpyTensors,
        )


def require_room(max_length: int, length: int, more: int) -> None:
    if length + more > max_length:
        raise InputError(
            f"{length} tokens and {more} more would pass max_length, which is {max_length}"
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
