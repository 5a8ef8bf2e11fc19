"""Examples by keyword, and what a model tells of itself."""

import collections

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch.export import Dim

import qcompile
from tests.support.graphs import assert_same
from tests.support.onnx_graphs import model_of


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3, 2)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x, past=None, *, mask, **rest):
        self.seen.add_(1)
        return self.head(x[:2] * mask[:2]) * rest["gain"]


def encoded(rows):
    return collections.UserDict(gain=2.0, mask=torch.rand(rows, 1), x=torch.rand(rows, 3))


@torch.no_grad()
def test_keywords_keep_the_modules_names_state_and_variants():
    model, rows = Masked(), {0: Dim.AUTO}
    compiled = qcompile.compile(model, encoded(4), dynamic_shapes={"x": rows, "mask": rows})
    assert [(x.name, x.dtype, x.shape[1]) for x in compiled.inputs] == [
        ("x", "float32", 3),
        ("mask", "float32", 1),
    ]
    assert "head" in {kernel.place for kernel in compiled.report.kernels}
    for given in encoded(5), encoded(1):
        torch.testing.assert_close(compiled(**given), model(**given))
    assert model.seen == 4
    assert_same(compiled(given["x"], given["mask"], 2.0), compiled(**given))
    assert qcompile.validate(compiled, model, encoded(6)).ok
    assert not qcompile.validate(compiled, Masked(), encoded(6)).ok


@pytest.mark.parametrize(
    ("source", "given", "message"),
    [
        (lambda x: x, {"y": 1}, r"cannot be called with \['y'\]"),
        (lambda **rest: 1, {"a b": 1}, "must be names of parameters"),
        (model_of("(float[n] x) => (float[n] y) { y = Neg(x) }"), {"z": 1}, r"inputs \['x'\]"),
    ],
)
def test_wrong_keywords_are_named(source, given, message):
    with pytest.raises(qcompile.InputError, match=message):
        qcompile.compile(source, given)


def test_a_model_describes_itself_after_loading(tmp_path):
    source = model_of("(float[n,3] x, int32[1] k) => (float[n,3] y) { y = Tile(x, r) }", r=[1, 2])
    onnx.helper.set_model_props(source, {"alphabet": "añ中\n"})
    examples = {"k": np.int32([1]), "x": np.ones((7, 3), np.float32)}
    compiled = qcompile.compile(source, examples, target="generic")
    compiled.save(tmp_path / "m.qcm")
    for model in compiled, qcompile.load(tmp_path / "m.qcm"):
        assert [(x.name, x.dtype, x.shape) for x in (*model.inputs, *model.outputs)] == [
            ("x", "float32", ("n", 3)),
            ("k", "int32", (1,)),
            ("y", "float32", ("n", 6)),
        ]
        assert (model.target, model.metadata) == ("generic", {"alphabet": "añ中\n"})
        assert model.entry.signature.bounds[0].typical == 7


@pytest.mark.parametrize("kind", [dict, transformers.BatchEncoding])
@pytest.mark.parametrize("as_one", [False, True])
def test_a_tokenizers_output_in_each_form(kind, as_one):
    def encoded(length):
        ids = torch.randint(9, (1, length))
        return kind({"attention_mask": (ids > 2).long(), "input_ids": ids})

    def by_name(input_ids, attention_mask):
        return (input_ids * attention_mask)[:, :2]

    def whole(batch):
        assert type(batch) is kind
        return by_name(**batch)

    example, length = encoded(4), torch.export.Dim("length")
    shapes = {name: {1: length} for name in example}
    model, inputs = (whole, (example,)) if as_one else (by_name, example)
    compiled = qcompile.compile(model, inputs, dynamic_shapes=(shapes,) if as_one else shapes)
    assert qcompile.validate(compiled, model, inputs).ok
    for batch in encoded(6), encoded(1):  # the second needs another trace
        assert torch.equal(compiled(batch), by_name(**batch))
        assert torch.equal(compiled(dict(batch)), by_name(**batch))
        assert as_one or torch.equal(compiled(**batch), by_name(**batch))


def test_slips_with_a_tokenizers_output_are_named():
    def model(input_ids):
        return input_ids.flip(1)

    encoded = transformers.BatchEncoding({"input_ids": [[1, 2]]})
    with pytest.raises(qcompile.UnsupportedError, match="return_tensors"):
        qcompile.compile(model, encoded)
    with pytest.raises(qcompile.UnsupportedError, match="give the mapping itself"):
        qcompile.compile(model, (encoded.convert_to_tensors("pt"),))
