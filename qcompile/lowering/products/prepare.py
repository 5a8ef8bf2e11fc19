"""Restates each contraction as the operands that its micro-kernel reads.

Padding, widening and packing are ordinary nodes: those of constants are done here, once, and the
others become kernels or join an epilogue.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Self

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide, strides_of
from qcompile.ir.evaluate import evaluate_nodes
from qcompile.ir.graph import Graph, Node, Op, coming_from
from qcompile.ir.polynomial import Dim, Substitution, product
from qcompile.ir.types import F32, I8, I16, I32, U8, Array, TensorType
from qcompile.lowering.products import clipping, low_bit, pairing, winograd
from qcompile.lowering.products.microkernels import (
    BYTE_KERNELS,
    PAIRED,
    WORD,
    Microkernel,
    clipped_kernel,
    float_kernel,
    wide_kernel,
)
from qcompile.lowering.products.product import ROW_SHIFT, Axis, Product, Streamed
from qcompile.targets import Target

# With fewer rows than this, reading the weights takes longer than multiplying by them.
_FEW_ROWS = 12
MOST_STREAMED_ROWS = 8
_SAMPLED_PANELS = 4
_FEWEST_WINOGRAD_TILES = 16


def prepare_products(
    graph: Graph, target: Target, kind: type[Preparation]
) -> tuple[Graph, set[Node]]:
    """Also gives the nodes that must be stored, because a product reads them many times."""
    done: dict[Node, Node] = {}
    stored: set[Node] = set()
    shared: dict[tuple[Op, tuple[Node, ...]], Node] = {}
    for old in graph.nodes:
        node = old.with_inputs(*(done[operand] for operand in old.inputs))
        if isinstance(node.op, ops.Contraction):
            with coming_from(node.origin):
                node = kind(node, target, Substitution(graph.hints), stored, shared).result()
        done[old] = node
    return graph.map_roots(done.__getitem__), stored


def _padded(x: Node, axis: int, length: Dim) -> Node:
    return build.pad_with(x, axis, 0, length - x.shape[axis], build.scalar(0, x.dtype))


def _round_up(size: Dim, step: int) -> Dim:
    return ceil_divide(size, step) * step


class Preparation:
    allows_any_alignment = True

    def __init__(
        self,
        node: Node,
        target: Target,
        typical: Substitution,
        stored: set[Node],
        shared: dict[tuple[Op, tuple[Node, ...]], Node],
    ) -> None:
        self._node, self._target, self._stored, self._shared = node, target, stored, shared
        self._data, self._weights = node.inputs
        self._known = build.value_of(self._weights)
        self._typical = typical
        self._few_rows = typical.integer(product(node.shape[:-1])) < _FEW_ROWS

    def of(self, other: Node) -> Self:
        return type(self)(other, self._target, self._typical, self._stored, self._shared)

    def result(self) -> Node:
        op, data = self._node.op, self._data
        if 0 in (data.type.size, self._weights.type.size):
            return build.full(self._node.shape, 0, self._node.dtype)
        if isinstance(op, ops.Convolution) and self._weights.shape[2] == 1 and op.groups > 1:
            return self._depthwise(op)
        return self.product()

    def product(self) -> Node:
        op, data = self._node.op, self._data
        if data.dtype == F32:
            return self._float_product(float_kernel(self._target))
        kernel = BYTE_KERNELS.get(self._target.name)
        has_bytes = self._known is not None and self._weights.dtype == I8 and data.dtype != I16
        if has_bytes and kernel in (None, PAIRED) and self._suits_winograd():
            return self._winograd()
        if has_bytes and kernel is PAIRED:
            kernel = self._avx2_byte_kernel()
        if kernel is None or not has_bytes:
            return self._product(wide_kernel(self._target))
        sums = self._product(kernel)
        if data.dtype == kernel.data:
            return sums
        # Flipping the sign bit moved every code by 128.
        assert self._known is not None
        summed = tuple(range(3)) if isinstance(op, ops.Convolution) else -2
        totals = self._known.sum(summed, I32, keepdims=True) * (128 if data.dtype == U8 else -128)
        return build.math("add", sums, build.constant(totals))

    def _float_product(self, kernel: Microkernel) -> Node:
        node, data, weights = self._node, self._data, self._weights
        if not isinstance(node.op, ops.MatMul) or self._known is not None:
            return self._product(kernel)
        if (packed := low_bit.pack(weights, kernel.columns)) is not None:
            form, words = packed
            depth, (rows, columns) = words.shape[1] * form.group, node.shape
            operands = _padded(data, 1, depth), build.constant(words)
            self._stored.update(operands)
            walk = Product(
                node.op.name,
                kernel,
                node.type,
                (1, 0),
                ((rows, depth),),
                (),
                depth,
                columns,
                False,
                True,
                form,
            )
            return walk(*operands)
        # A model that appends to a cache is mostly called with one token, whatever its example was.
        is_decoding = not isinstance(node.shape[-2], int) and _is_cache(weights)
        if self._typical.integer(node.shape[-2]) > MOST_STREAMED_ROWS and not is_decoding:
            return self._product(kernel)
        self._stored.add(data)
        batched = (build.reshape(x, (product(x.shape[:-2]), *x.shape[-2:])) for x in node.inputs)
        return build.reshape(Streamed()(*batched), node.shape)

    def _avx2_byte_kernel(self) -> Microkernel | None:
        _, weights, walk = self._geometry(PAIRED)
        panels = _by_panel(self._packed(weights, PAIRED, True))
        sample = panels[:: max(len(panels) // _SAMPLED_PANELS, 1)]
        assert isinstance(walk.run, int) and isinstance(walk.columns, int)
        if clipping.suits(walk.run, walk.columns):
            return clipped_kernel(clipping.best_group(sample))
        return PAIRED if self._few_rows or pairing.arrange(sample).cost < 1 else None

    def _suits_winograd(self) -> bool:
        node, known = self._node, self._known
        if (
            node.op != ops.Convolution((1, 1), (1, 1), 1)
            or known is None
            or known.shape[:2] != (3, 3)
        ):
            return False
        channels, outputs = known.shape[2:]
        if (
            channels % winograd.CHANNEL_STEP
            or outputs % 8
            or min(channels, outputs) < 32
            or outputs > winograd.MOST_OUTPUTS
        ):
            return False
        # Its weights are eight times the size, and ragged tiles are multiplied in full.
        tiles, pixels = (
            self._typical.integer(product(x))
            for x in (winograd.tile_grid(node.shape), node.shape[:3])
        )
        return (
            tiles >= _FEWEST_WINOGRAD_TILES
            and pixels >= 10 * tiles
            and winograd.is_exact_for(known)
        )

    def _winograd(self) -> Node:
        assert self._known is not None
        kernel, (channels, outputs) = wide_kernel(self._target), self._known.shape[2:]
        points = winograd.WinogradInput()(self._data)
        weights = self._packed(
            build.constant(winograd.transformed_weights(self._known)), kernel, True
        )
        result = TensorType(I32, (points.shape[0], winograd.POINTS, outputs))
        rows = ((points.shape[0], winograd.POINTS * channels),)
        walk = Product(
            "convolution",
            kernel,
            result,
            (winograd.POINTS, channels),
            rows,
            (),
            channels,
            outputs,
            True,
            True,
        )
        products = walk(points, weights)
        self._stored.update((self._data, points, products))
        return winograd.WinogradOutput(self._node.shape)(products)

    def _depthwise(self, op: ops.Convolution) -> Node:
        """Each channel has too few terms for a tile, so the vectors run across channels."""
        node, windows = self._node, self._data
        self._stored.add(windows)
        height, width, _, outputs = (
            int(dim) for dim in self._weights.shape if isinstance(dim, int)
        )
        if outputs != op.groups:
            windows = ops.Repeat(3, outputs // op.groups)(windows)
            self._stored.add(windows)
        for axis, size in ((2, width), (1, height)):
            windows = build.windows(
                windows, axis, node.shape[axis], size, op.strides[axis - 1], op.dilations[axis - 1]
            )
        self._stored.add(self._weights)
        weights = build.reshape(self._weights, (height, 1, width, outputs))
        terms = build.math("mul", build.cast(windows, node.dtype), build.cast(weights, node.dtype))
        return build.reshape(build.reduce("add", terms, (2, 4)), node.shape)

    def _converted(self, kernel: Microkernel) -> Node:
        data = self._data
        if data.dtype == kernel.data:
            return data
        flip = ops.Lookup(bytes(code ^ 0x80 for code in range(256)), kernel.data)
        op = ops.Cast(I16) if kernel.data == I16 else flip
        return self._shared.setdefault((op, (data,)), op(data))

    def _geometry(self, kernel: Microkernel) -> tuple[Node, Node, Product]:
        """The data, the weights as [batch, terms, columns], and how the kernel walks the data."""
        node, op, data, weights = self._node, self._node.op, self._converted(kernel), self._weights
        if not isinstance(op, ops.Convolution):
            count, depth = product(node.shape[:-2]), _round_up(data.shape[-1], kernel.depth)
            rows: tuple[Axis, ...] = ((node.shape[-2], depth),)
            weights = build.reshape(
                _padded(weights, weights.rank - 2, depth), (count, depth, node.shape[-1])
            )
            walk = Product(
                op.name,
                kernel,
                node.type,
                (count, node.shape[-2] * depth),
                rows,
                (),
                depth,
                node.shape[-1],
                False,
                True,
            )
            return _padded(data, data.rank - 1, depth), weights, walk
        height, width, channels, outputs = (
            int(dim) for dim in weights.shape if isinstance(dim, int)
        )
        is_dense = op.groups == 1 and op.dilations[1] == 1  # then a kernel row is one run
        whole = -(-channels // kernel.depth) * kernel.depth
        wider = next(
            n for n in range(width, width + kernel.depth) if n * channels % kernel.depth == 0
        )
        if is_dense and self.allows_any_alignment and wider * channels < width * whole:
            data, weights = (
                _padded(data, 2, data.shape[2] + wider - width),
                _padded(weights, 1, wider),
            )
            width = wider
        elif whole != channels:
            grouped = build.reshape(data, (*data.shape[:3], op.groups, channels))
            data = build.reshape(_padded(grouped, 4, whole), (*data.shape[:3], op.groups * whole))
            weights, channels = _padded(weights, 2, whole), whole
        image, row, pixel, _ = strides_of(data.shape)
        rows = tuple(
            zip(node.shape[:3], (image, row * op.strides[0], pixel * op.strides[1]), strict=True)
        )
        if (height, width, op.strides) == (1, 1, (1, 1)):
            rows = ((product(node.shape[:3]), pixel),)
        taps = (
            (height, row * op.dilations[0]),
            (1 if is_dense else width, pixel * op.dilations[1]),
        )
        columns, run = outputs // op.groups, channels * (width if is_dense else 1)
        weights = build.permute(
            build.reshape(weights, (height * width * channels, op.groups, columns)), (1, 0, 2)
        )
        return (
            data,
            weights,
            Product(
                op.name,
                kernel,
                node.type,
                (op.groups, channels),
                rows,
                taps,
                run,
                columns,
                True,
                True,
            ),
        )

    def _packed(self, weights: Node, kernel: Microkernel, in_panels: bool) -> Node:
        count, terms, columns = weights.shape
        panels, words = ceil_divide(columns, kernel.columns), ceil_divide(terms, kernel.depth)
        weights = _padded(build.cast(weights, kernel.weights), 2, panels * kernel.columns)
        if in_panels:
            split = build.reshape(weights, (count, words, kernel.depth, panels, kernel.columns))
            packed = build.permute(split, (0, 3, 1, 4, 2))
        else:
            split = build.reshape(weights, (count, words, kernel.depth, weights.shape[2]))
            packed = build.permute(split, (0, 1, 3, 2)) if kernel.depth > 1 else split
        if self._known is None:
            return packed
        return build.constant(np.ascontiguousarray(evaluate_nodes([packed], {})[0]))

    def _product(self, kernel: Microkernel) -> Node:
        data, weights, walk = self._geometry(kernel)
        # Packing a ragged last panel at run time would go element by element.
        in_panels = self._known is not None or (
            isinstance(walk.columns, int) and walk.columns % kernel.columns == 0
        )
        operands = [data, self._packed(weights, kernel, in_panels)]
        if kernel is PAIRED:
            steps = pairing.arrange(_by_panel(operands[1]))
            offsets = _word_offsets(walk)[steps.words]
            operands[1:] = map(build.constant, (steps.weights, offsets, steps.panels))
        elif kernel.group:
            operands[1:] = map(
                build.constant, clipping.arrange(_by_panel(operands[1]), kernel.group)
            )
        self._stored.update(operands)
        return replace(walk, in_panels=in_panels)(*operands)


def _is_cache(node: Node) -> bool:
    while isinstance(node.op, ops.Move | ops.Elementwise):
        node = node.inputs[0]
    return isinstance(node.op, ops.Write)


def _by_panel(weights: Node) -> Array:
    packed = build.value_of(weights)
    assert packed is not None
    return packed.reshape(-1, packed.shape[2], packed.shape[3] * packed.shape[4])


def _word_offsets(walk: Product) -> Array:
    """Where each word of a sum lies, from the start of its row's data."""
    assert isinstance(walk.run, int)
    offsets = np.arange(0, walk.run, WORD)
    for extent, stride in reversed(walk.taps):
        assert isinstance(extent, int)
        pitch = stride if isinstance(stride, int) else 1 << ROW_SHIFT
        offsets = (np.arange(extent)[:, None] * pitch + offsets).ravel()
    return offsets.astype(I32 if offsets.max() < 2**31 else np.int64)
