"""Products compute only the rows that are read."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from onnx import parser
from torch.export import Dim
from torchao import quantization as ao

import qcompile
from qcompile import api
from qcompile.ir import ops
from qcompile.passes.pipeline import optimize
from qcompile.testing import snapshots
from tests.support.graphs import assert_same, codes, dq, q, schedule_of, whole_numbers


def rows_of_products(source, inputs, shapes=None):
    captured = api.capture(source, inputs, shapes)
    graph, _ = optimize(captured.graph, captured.functions)
    return [x.shape[-2] for x in graph.nodes if isinstance(x.op, ops.MatMul)]


STEPS = {
    "relu": torch.relu,
    "centre": lambda x: x - x.amax(-1, keepdim=True),
    "swap halves": lambda x: torch.cat([x[..., 4:], -x[..., :4]], -1),
    "flip columns": lambda x: x.flip(-1),
    "heads": lambda x: x.unflatten(-1, (2, 4)).transpose(2, 3).flatten(2),
    "positions": lambda x: x + torch.arange(x.shape[1])[:, None],
    "round": lambda x: dq(q(x, 2.0, 128), 2.0, 128),
}
MIXING_STEPS = {
    "flip rows": lambda x: x.flip(1) + x,
    "extreme of rows": lambda x: x - x.amax(1, keepdim=True),
    "extreme of all": lambda x: x - x.amax(),
}


@pytest.mark.slow
@given(st.data())
def test_one_row_is_computed_unless_a_step_mixes_rows(data):
    draw, w = data.draw, whole_numbers(8, 8)
    names = draw(st.lists(st.sampled_from([*STEPS, *MIXING_STEPS]), max_size=3))
    batch, row = draw(st.sampled_from([1, 3])), draw(st.sampled_from([0, -1, 2]))
    shapes = draw(st.sampled_from([None, ({0: Dim.AUTO, 1: Dim.AUTO},)]))

    def model(x):
        x = x + F.linear(x, w)
        for name in names:
            x = (STEPS | MIXING_STEPS)[name](x)
        return x[:, row]

    x = whole_numbers(batch, 5, 8)
    compiled = qcompile.compile(model, (x,), dynamic_shapes=shapes)
    for each in [x, *([whole_numbers(batch * 2 - 1, 9, 8)] if shapes else [])]:
        assert torch.equal(compiled(each), model(each))
    if not shapes:
        is_mixed = any(name in MIXING_STEPS for name in names)
        assert rows_of_products(model, (x,)) == [batch * 5 if is_mixed else batch]


def test_rows_that_another_result_reads_are_kept():
    w, x = whole_numbers(8, 8), whole_numbers(2, 5, 8)
    for other in (lambda y: y, lambda y: y[:, 1]):

        def model(x, other=other):
            y = F.linear(x, w)
            return F.linear(y, w)[:, 0], other(y)

        assert rows_of_products(model, (x,)) == [10, 2]
        assert_same(qcompile.compile(model, (x,))(x), model(x))


def test_snapshots_show_the_rows_that_are_computed():
    w, x = codes(8, 8, dtype=torch.int8), codes(2, 5, 8)

    def model(x):
        return F.linear(dq(x, 1.0, 3), dq(w, 1.0, 0))[:, 0]

    assert rows_of_products(model, (x,)) == [2]
    compiled = qcompile.compile(model, (x,))
    assert "int32[2, 8] = mat" in snapshots.snapshot_text(compiled)
    assert_same(compiled(x), model(x))


def test_a_bad_index_in_an_unread_row_still_raises():
    table, w = whole_numbers(7, 8), whole_numbers(8, 8)

    def model(ids):
        return F.linear(F.embedding(ids, table), w)[0]

    ids = torch.tensor([1, 2, 3])
    assert rows_of_products(model, (ids,)) == [1]
    with pytest.raises(IndexError):
        qcompile.compile(model, (ids,))(torch.tensor([1, 2, 7]))


def test_a_row_chosen_at_run_time():
    model = parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[1, n, 4] x, int64 row) => (float[1, 2] y) <float[4, 2] w = {1,2,3,4,5,6,7,8}> {
            product = MatMul(x, w)
            y = Gather<axis = 1>(product, row)
        }""")
    assert rows_of_products(model, None) == [1]
    compiled, x = qcompile.compile(model), whole_numbers(1, 6, 4).numpy()
    for row in (0, 4, -1):
        expected = x[:, row] @ np.arange(1, 9, dtype=np.float32).reshape(4, 2)
        assert np.array_equal(compiled(x, np.array(row)), expected)
    with pytest.raises(IndexError):
        compiled(x, np.array(6))


@pytest.mark.slow
def test_a_classifier_keeps_its_integer_kernels():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, vocab_size=50)
    bert = transformers.BertModel(config).eval()
    ao.quantize_(bert, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))

    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = bert

        def forward(self, ids):
            return self.bert(ids).pooler_output

    model, inputs = Pooled(), (torch.randint(50, (2, 24)),)
    assert rows_of_products(model, inputs) == [48] * 3 + [2] * 4
    compiled = qcompile.compile(model, inputs)
    assert "weight-only" not in schedule_of(compiled)
    assert qcompile.validate(compiled, model, inputs).ok


def test_a_transposed_convolution_of_a_signal_computes_one_row():
    """It runs as an image, and its output padding would add rows to that."""
    x, w = whole_numbers(1, 8, 50), whole_numbers(8, 4, 16)
    captured = api.capture(lambda x: F.conv_transpose1d(x, w, stride=8, padding=4), [x])
    graph, _ = optimize(captured.graph, captured.functions)
    assert [x.shape[1] for x in graph.nodes if isinstance(x.op, ops.Contraction)] == [1]
