"""A size that may vary takes every value that eager does."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import qcompile
from tests.support.graphs import assert_same, matches_eager
from tests.support.onnx_graphs import model_of

ROWS = ({0: Dim.AUTO},)


def stored(compiled):
    """An artifact cannot be traced again."""
    return pickle.loads(pickle.dumps(compiled))


def rows(count):
    return torch.randint(9, (count, 6)).float()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[: x.shape[0] // 3 * 3].reshape(-1, 9) * 2,
        lambda x: x[::3].t().flatten() + 1,
        lambda x: x[1::2].t().contiguous() @ x[1::2],
    ],
)
def test_what_only_chose_a_layout_is_no_condition(model):
    compiled = stored(matches_eager(model, rows(20), dynamic_shapes=ROWS))
    for x in map(rows, range(10)):
        assert_same(compiled(x), model(x))


@pytest.mark.parametrize(
    "model",
    [lambda x: x[:2] * 2, lambda x: x + 1 if x.shape[0] == 1 else x, lambda x: x.squeeze(0)],
)
def test_sizes_that_need_another_trace(model):
    compiled = matches_eager(model, rows(5), dynamic_shapes=ROWS)
    for x in map(rows, (1, 0, 7, 1)):
        assert_same(compiled(x), model(x))
    assert qcompile.validate(compiled, model, (rows(1),)).ok
    with pytest.raises(qcompile.InputError, match="x"):
        stored(compiled)(rows(1))


def test_no_other_trace_is_made_of_a_model_that_has_changed():
    w = torch.ones(6)
    compiled = matches_eager(lambda x: x[:2] * w, rows(5), dynamic_shapes=ROWS)
    w.add_(1)
    with pytest.raises(qcompile.InputError, match="has changed"):
        compiled(rows(1))


@pytest.mark.parametrize("dim", [Dim.AUTO, Dim.DYNAMIC, Dim("n")])
def test_an_example_of_size_one(dim):
    compiled = matches_eager(torch.neg, rows(1), dynamic_shapes=({0: dim},))
    x = rows(4)
    assert_same((compiled if dim is Dim.AUTO else stored(compiled))(x), -x)


def test_a_named_size_that_fails_a_guard_of_pytorch():
    def model(x):
        return F.max_pool1d(x.t(), 3, 2, 1).t().flatten()

    compiled, x = (
        stored(matches_eager(model, rows(20), dynamic_shapes=({0: Dim("n", max=30)},))),
        rows(2),
    )
    assert_same(compiled(x), model(x))
    with pytest.raises(qcompile.InputError, match="x has 31 on axis 0; the model takes at most 30"):
        compiled(rows(31))


def test_one_star_argument():
    compiled = matches_eager(lambda *xs: xs[0] + 1, rows(3), dynamic_shapes=(ROWS,))
    assert stored(compiled)(rows(5)).shape == (5, 6)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_take_along_dim_keeps_its_sizes_symbolic(axis):
    def model(x):
        return torch.take_along_dim(x, x.argmax(axis, keepdim=True) - int(axis == 1), axis)

    compiled, x = stored(matches_eager(model, rows(5), dynamic_shapes=ROWS)), rows(3)
    assert_same(compiled(x), model(x))


def test_a_refusal_is_in_the_callers_terms():
    positions, ids = torch.arange(512)[None], torch.ones(1, 600, dtype=torch.long)
    from_torch = qcompile.compile(
        lambda input_ids: input_ids + positions[:, : input_ids.shape[1]],
        (ids[:, :8],),
        dynamic_shapes=({1: Dim.DYNAMIC},),
    )
    from_onnx = model_of(
        """(int64[1, n] input_ids) => (int64[1, n] y) { n = Shape<start=1>(input_ids)
            some = Slice(positions, zero, n, one) y = Add(input_ids, some) }""",
        positions=positions.numpy(),
        zero=np.int64([0]),
        one=np.int64([1]),
    )
    for compiled in (from_torch, qcompile.compile(from_onnx)):
        with pytest.raises(qcompile.InputError) as caught:
            compiled(ids)
        assert str(caught.value) == "input_ids has 600 on axis 1; the model takes at most 512"


def test_unequal_sizes_name_both_inputs_whatever_they_are_called():
    model = model_of("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "{0.real}"
    with pytest.raises(qcompile.InputError, match=r"\{0.real\} has 2 on axis 0, and b has 3 on"):
        qcompile.compile(model)(np.ones(2, np.float32), np.ones(3, np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", ["batch", "s1", "n0", "größe"])
def test_a_dimension_keeps_its_name(name, count):
    def model(x, y):
        return x[x > 3], y + 1

    inputs = rows(count), rows(2)
    compiled = stored(matches_eager(model, *inputs, dynamic_shapes=({0: Dim(name)}, *ROWS)))
    x, y = (each.shape[0] for each in compiled.inputs)
    assert x == name and len({x, y, compiled.outputs[0].shape[0]}) == 3
    inputs = rows(5), rows(4)
    assert_same(compiled(*inputs), model(*inputs))


def test_one_name_is_one_size_though_the_example_has_one_row():
    batch = {0: Dim("batch")}
    compiled = matches_eager(lambda x, y: (-x, -y), rows(1), rows(1), dynamic_shapes=(batch, batch))
    assert [x.shape for x in (*compiled.inputs, *compiled.outputs)] == [("batch", 6)] * 4
    with pytest.raises(qcompile.InputError, match="y has 3 on axis 0"):
        compiled(rows(2), rows(3))


def test_an_exported_program_keeps_its_names():
    shapes = ({0: Dim("batch"), 1: 2 * Dim("pairs")},)
    program = torch.export.export(torch.nn.ReLU(), (rows(3),), dynamic_shapes=shapes)
    assert qcompile.compile(program).inputs[0].shape == ("batch", "2*pairs")
