import numpy as np
import pytest

from qcompile.ir import build, ops
from qcompile.ir.graph import Graph
from qcompile.ir.polynomial import Symbol
from qcompile.ir.printer import graph_text
from qcompile.ir.types import F32, U8, GraphError, TensorType
from qcompile.ir.verify import size_conditions, verify

N = Symbol("n").value
X = ops.Input(0, TensorType(U8, (2, 3)))()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Reshape((4,))(X), r"cannot reshape uint8\[2, 3\] to \(4,\)"),
        (lambda: ops.Permute((0, 0))(X), "cannot permute"),
        (lambda: ops.Gather(0)(X, X), "indices must be int64"),
        (lambda: ops.Math("add")(X, ops.Permute((1, 0))(X)), "shapes do not broadcast"),
        (lambda: ops.Math("exp")(X), "exp is not defined on uint8"),
        (lambda: ops.Concat(0)(X, build.cast(X, F32)), "cannot concatenate"),
        (lambda: verify(Graph((), (X,))), "not among the graph's inputs"),
        (lambda: verify(Graph((), (ops.Iota(N)(),))), "nothing gives the size n"),
        (lambda: size_conditions(Graph((X,), (ops.Slice(1, 2, 1, 2)(X),))), "needs 4 <= 3"),
    ],
)
def test_a_broken_graph_says_what_is_wrong(make, message):
    with pytest.raises(GraphError, match=message):
        make()


def test_parameters_compare_by_their_bits():
    assert ops.Constant(np.float32([0.1])) == ops.Constant(np.float32([0.1]))
    assert ops.Constant(np.float32([0.0])) != ops.Constant(np.float32([-0.0]))


def test_printing():
    tiled = ops.Tile(1, 2)(build.math("add", X, 7))
    assert graph_text(Graph((X,), (tiled,))).splitlines() == [
        "%input0: uint8[2, 3] = input(position=0)",
        "%add0: uint8[2, 3] = add(%input0, uint8(7))",
        "%tile0: uint8[2, 6] = tile(%add0, axis=1, times=2)",
        "return %tile0",
    ]
