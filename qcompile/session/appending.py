"""Runs an ONNX language model without copying its cache at each call.

The keys and values that a call returns are read-only views of buffers with room to spare. A call
that is given them writes only its new tokens, unless a longer view of those buffers is still alive.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter, call, is_
from typing import Any

import numpy as np

from qcompile.errors import InputError
from qcompile.host.locks import ProcessLock
from qcompile.host.memory import untouched_zeros
from qcompile.runtime.calls.cpu import CpuRunner
from qcompile.runtime.calls.tensors import numpy_dtype
from qcompile.runtime.memory import Array, address_of
from qcompile.runtime.model import CompiledModel
from qcompile.session.feeds import Feeds, checked_feeds
from qcompile.signature import Header

_ROOM_STEP = 128


def _is_plain_step(feeds: Feeds, past: int) -> bool:
    """Whether the call is for one sequence, with no padding, that goes on from its past."""
    ids, mask, positions = map(feeds.get, ("input_ids", "attention_mask", "position_ids"))
    if ids is None or ids.shape[0] != 1 or not ids.size:
        return False
    total = past + ids.size
    return (
        (mask is None or (mask.shape == (1, total) and not np.count_nonzero(mask != 1)))
        and (positions is None or np.array_equal(positions, np.arange(past, total)[None]))
        and ("use_cache_branch" not in feeds or bool(feeds["use_cache_branch"].all()))
    )


class _Buffers:
    """One sequence's caches, in one block of memory."""

    def __init__(self, specs: Sequence[Any], room: int, runner: CpuRunner) -> None:
        # For each run of equal caches: their shape together, their dtype, start and strides.
        self._room, self._layouts, self._places = room, list[Any](), list[tuple[Any, ...]]()
        self.size = 0
        for (name, (_, heads, _, width)), run in groupby(specs, attrgetter("dtype", "shape")):
            shape, dtype = (len(list(run)), 1, heads, room, width), numpy_dtype(name)
            strides = tuple(math.prod(shape[at + 1 :]) * dtype.itemsize for at in range(5))
            self._layouts.append((shape, dtype, self.size, strides))
            self._places += ((self.size + at * strides[0], strides) for at in range(shape[0]))
            self.size += shape[0] * strides[0]
        self._memory = np.frombuffer(untouched_zeros(self.size), np.uint8)
        self.address = address_of(self._memory)
        self._step = runner.stepping([self.address + start for start, _ in self._places])
        self._bases: list[tuple[int, weakref.ref[Array]]] = []  # with their lengths
        self._latest: list[weakref.ref[Array]] = []

    def gave_last(self, pasts: Sequence[Any]) -> bool:
        return bool(self._latest) and all(map(is_, pasts, map(call, self._latest)))

    def holds(self, pasts: Sequence[Array]) -> bool:
        """They may have come back through another library, or have been cut shorter."""
        return all(
            address_of(x) == self.address + start
            and all(
                n == 1 or a == b for n, a, b in zip(x.shape, x.strides, strides[1:], strict=True)
            )
            for x, (start, strides) in zip(pasts, self._places, strict=True)
        )

    def claim(self, past: int, total: int) -> Array | None:
        """The base of new views of this length. None if others have tokens after `past`."""
        self._bases = [x for x in self._bases if x[1]() is not None]
        if total > self._room or any(length > past for length, _ in self._bases):
            return None
        base = np.asarray(_Base(self))
        self._bases.append((total, weakref.ref(base)))
        return base

    def _views(self, base: Array, length: int) -> list[Array]:
        views: list[Array] = []
        for shape, dtype, start, strides in self._layouts:
            views.extend(np.ndarray((*shape[:3], length, shape[4]), dtype, base, start, strides))
        return views

    def fill(self, pasts: Sequence[Array]) -> None:
        for view, past in zip(self._views(self._memory, pasts[0].shape[2]), pasts, strict=True):
            view[...] = past

    def step(self, tokens: Array, past: int, logits: Array, base: Array) -> list[Array]:
        """Only the holder of a claim calls it, so calls never overlap."""
        sizes = (len(tokens), past, *[self._room] * len(self._places))
        self._step(sizes, [address_of(tokens)], address_of(logits))
        views = self._views(base, past + len(tokens))
        self._latest = list(map(weakref.ref, views))
        return views


class _Base:
    """Lends the buffers to NumPy for reading, and keeps them alive."""

    def __init__(self, buffers: _Buffers) -> None:
        self._buffers = buffers
        self.__array_interface__ = {
            "version": 3,
            "shape": (buffers.size,),
            "typestr": "|u1",
            "data": (buffers.address, True),
        }


class Appending:
    def __init__(self, model: CompiledModel, header: Header) -> None:
        self._model, self._header, self._lock = model, header, ProcessLock()
        self._specs: Sequence[Any] = model.entry.signature.inputs[2:]
        self._logits: Any = model.entry.signature.outputs[0]
        self._names = [x.name for x in self._specs]
        others = tuple(x for x in header.inputs if x.name not in header.caches)
        self._others = replace(header, inputs=others, defaults=())
        made = ["logits", *map(header.caches.get, self._names)]
        self._order = [made.index(x.name) for x in header.outputs]
        self._buffers = weakref.WeakValueDictionary[int, _Buffers]()

    def run(self, given: Mapping[str, Any]) -> list[Array] | None:
        """None for a call that needs the general build."""
        if not isinstance(given, Mapping) or len(given) != len(self._header.inputs):
            return None
        pasts: list[Any] = list(map(given.get, self._names))
        buffers = self._buffers_at(pasts[0])
        # Checking them would take a tenth of a token's time.
        if buffers and buffers.gave_last(pasts):
            rest = {x.name: given[x.name] for x in self._others.inputs if x.name in given}
            feeds = checked_feeds(self._others, rest)
        else:
            feeds = checked_feeds(self._header, given)
            pasts = [feeds[name] for name in self._names]
            shapes = [(*x.shape[:2], pasts[0].shape[2], x.shape[3]) for x in self._specs]
            if [x.shape for x in pasts] != shapes:
                return None
            buffers = self._buffers_at(pasts[0])
            buffers = buffers if buffers and buffers.holds(pasts) else None
        is_plain = _is_plain_step(feeds, pasts[0].shape[2])
        return self._step(feeds["input_ids"][0].copy(), pasts, buffers) if is_plain else None

    def _buffers_at(self, past: Any) -> _Buffers | None:
        return self._buffers.get(address_of(past)) if type(past) is np.ndarray else None

    def _step(
        self, tokens: Array, pasts: list[Array], buffers: _Buffers | None
    ) -> list[Array] | None:
        past, runner = pasts[0].shape[2], self._model.runner
        total = past + len(tokens)
        with self._lock():
            base = buffers.claim(past, total) if buffers else None
        if buffers is None or base is None:
            assert isinstance(runner, CpuRunner)
            buffers = _Buffers(self._specs, 2 * (total + -total % _ROOM_STEP), runner)
            buffers.fill(pasts)
            base, self._buffers[buffers.address] = buffers.claim(past, total), buffers
            assert base is not None
        shape = [x if isinstance(x, int) else len(tokens) for x in self._logits.shape]
        logits = np.empty(shape, numpy_dtype(self._logits.dtype))
        try:
            results = [logits, *buffers.step(tokens, past, logits, base)]
        except InputError:  # about sizes, in terms that the caller does not know
            return None
        return [results[at] for at in self._order]
