"""The routes that every back end has."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.products.route import Route


class EmptyRoute(Route):
    name, least_cost = "empty", 0.0

    def accepts(self, problem: Problem) -> bool:
        return 0 in (problem.data.type.size, problem.weights.type.size)

    def pack(self, problem: Problem) -> Node:
        return build.full(problem.node.shape, 0, problem.node.dtype)


class DepthwiseRoute(Route):
    """Each channel has too few terms for a tile, so the vectors run across channels."""

    name, least_cost = "depthwise", 0.1

    def accepts(self, problem: Problem) -> bool:
        op = problem.node.op
        return isinstance(op, ops.Convolution) and problem.weights.shape[2] == 1 and op.groups > 1

    def pack(self, problem: Problem) -> Node:
        op = problem.node.op
        assert isinstance(op, ops.Convolution)
        node, windows = problem.node, self.for_each_output(problem, problem.data)
        height, width, _, outputs = (
            int(dim) for dim in problem.weights.shape if isinstance(dim, int)
        )
        for axis, size in ((2, width), (1, height)):
            windows = build.windows(
                windows, axis, node.shape[axis], size, op.strides[axis - 1], op.dilations[axis - 1]
            )
        problem.store(problem.weights)
        weights = build.reshape(problem.weights, (height, 1, width, outputs))
        terms = build.math("mul", build.cast(windows, node.dtype), build.cast(weights, node.dtype))
        return build.reshape(build.reduce("add", terms, (2, 4)), node.shape)

    @staticmethod
    def for_each_output(problem: Problem, image: Node) -> Node:
        """The image, stored with each channel as often as it has outputs."""
        channels, outputs = image.shape[3], problem.node.shape[3]
        assert isinstance(channels, int) and isinstance(outputs, int)
        repeated = image if outputs == channels else ops.Repeat(3, outputs // channels)(image)
        problem.store(image, repeated)
        return repeated


SHARED_ROUTES = (EmptyRoute(), DepthwiseRoute())
