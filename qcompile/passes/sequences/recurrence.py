"""Gives the recurrent layers of a shared step their state: a slot for each sequence, in pools."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import F32, DType
from qcompile.passes.sequences.pools import Pools


class Slots:
    def __init__(self, pools: Pools, slots: Node, owners: Node, positions: Node) -> None:
        """Each sequence has a slot. Each row has an owner and a position."""
        self._pools, self._slots, self._owners, self._positions = pools, slots, owners, positions
        self._rows = owners.shape[0]
        sequences = build.iota(slots.shape[0])
        self._firsts, self._stops = (ops.Bisect(x)(owners, sequences) for x in (False, True))

    def _at(self, x: Node, rows: Node) -> Node:
        """Even a sequence that was given no rows reads within the tensor."""
        return ops.Gather(0)(x, build.math("min", build.math("max", rows, 0), self._rows - 1))

    def _pool(self, kind: str, dtype: DType, *shape: Dim) -> Node:
        return self._pools.new(self._pools.new_name(kind), dtype, shape)

    def _keep(self, pool: Node, states: Node) -> None:
        places = [build.iota(size, axis, states.rank) for axis, size in enumerate(states.shape)]
        self._pools.write(pool, states, [build.along(self._slots, 0, states.rank), *places[1:]])

    def recent(self, node: Node) -> Node:
        (x,), (rows, length, channels) = node.inputs, node.shape
        assert isinstance(length, int)
        if length == 1:
            return build.reshape(x, node.shape)
        pool, own = self._pool("recent", x.dtype, length - 1, channels), build.iota(rows)
        slots = ops.Gather(0)(self._slots, self._owners)
        offsets = build.math("sub", own, ops.Gather(0)(self._firsts, self._owners))

        def earlier(lag: int) -> Node:
            place = build.math("add", offsets, length - 1 - lag)
            kept = ops.Gather(0)(
                pool, slots, build.math("min", build.math("max", place, 0), length - 2)
            )
            is_new, exists = (
                build.along(build.math("le", lag, each), 0, 2)
                for each in (offsets, self._positions)
            )
            found = build.where(is_new, self._at(x, build.math("sub", own, lag)), kept)
            return build.where(exists, found, build.scalar(0, x.dtype))

        taps = [*map(earlier, range(length - 1, 0, -1)), x]
        taps = [build.reshape(tap, (rows, 1, channels)) for tap in taps]
        self._keep(pool, self._at(build.concat(taps[1:], 1), build.math("sub", self._stops, 1)))
        return build.concat(taps, 1)

    def scan(self, node: Node) -> Node:
        assert isinstance(node.op, ops.Scan)
        size = product(ops.Scan.state_shape(node.inputs[1].shape, node.shape))
        pool = self._pool("states", F32, size)
        is_new = build.math("eq", self._at(self._positions, self._firsts), 0)
        by_sequence = self._slots, self._firsts, self._stops, is_new
        scan = ops.SharedScan(node.op.corrects)(*node.inputs, pool, *by_sequence)
        result, states = build.results(scan)
        self._keep(pool, states)
        return result
