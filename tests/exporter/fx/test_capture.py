"""Sources, signatures, symbolic sizes, mutation and refusals."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import qcompile
from tests.support import graphs
from tests.support.graphs import assert_same, codes, dq, matches_eager, q

INDEX = torch.tensor([2, 0])


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", codes(5, 40))

    def forward(self, index, *, times=2):
        return {"rows": q(dq(self.table)[index].repeat(times, 1))}


@pytest.mark.parametrize("form", ["exported", "decomposed", "file"])
def test_exported_programs_keep_their_symbolic_sizes(form, tmp_path):
    model = Lookup()
    source = torch.export.export(
        model, (INDEX,), {"times": 3}, dynamic_shapes=({0: Dim("n", max=9)}, None)
    )
    if form == "decomposed":
        source = source.run_decompositions()
    if form == "file":
        torch.export.save(source, tmp_path / "model.pt2")
        source = tmp_path / "model.pt2"
    compiled = qcompile.compile(source)
    graphs.assert_one_folded_kernel(compiled)
    for count in (0, 1, 9):
        index = torch.randint(0, 5, (count,))
        assert_same(compiled(index, times=3), model(index, times=3))
    with pytest.raises(
        qcompile.InputError, match="index has 10 on axis 0; the model takes at most 9"
    ):
        compiled(torch.zeros(10, dtype=torch.int64), times=3)
    with pytest.raises(qcompile.InputError, match="'times' was compiled in as 3"):
        compiled(INDEX, times=2)


def test_a_chain_from_the_pt2e_quantizer():
    from torchao.quantization.pt2e import MinMaxObserver
    from torchao.quantization.pt2e import quantizer as quantizers
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    class EveryMove(quantizers.Quantizer):
        def annotate(self, model):
            spec = quantizers.QuantizationSpec(
                torch.int8, MinMaxObserver, -128, 127, torch.per_tensor_affine
            )
            for node in model.graph.nodes:
                if node.target in (torch.ops.aten.index.Tensor, torch.ops.aten.repeat.default):
                    node.meta["quantization_annotation"] = quantizers.QuantizationAnnotation(
                        {node.args[0]: spec}, spec, _annotated=True
                    )
            return model

        def validate(self, model):
            pass

    class Model(torch.nn.Module):
        def forward(self, x):
            return x[:, [0, 2]].repeat(1, 2, 1)

    x = torch.randn(2, 3, 50) * torch.tensor([[1.0], [9], [2]])
    prepared = prepare_pt2e(torch.export.export(Model(), (x,)).module(), EveryMove())
    prepared(x)
    report = matches_eager(convert_pt2e(prepared), x).report
    assert len(report.folded) == 2 and not report.unfolded and len(report.kernels) == 1


def test_related_sizes_are_checked():
    def model(x, y):
        return q(torch.cat([dq(x), dq(y)]).view(3, -1).flip(1)), x.shape[0] * 5

    n = Dim("n", max=1000)
    compiled = matches_eager(
        model, codes(4, 3), codes(8, 3), dynamic_shapes={"x": {0: n}, "y": {0: 2 * n}}
    )
    inputs = codes(33, 3), codes(66, 3)
    assert_same(compiled(*inputs), model(*inputs))
    with pytest.raises(
        qcompile.InputError, match=r"y has 7 on axis 0; the model takes 2\*n, where x has 4"
    ):
        compiled(codes(4, 3), codes(7, 3))


def test_a_python_branch_on_a_size_is_guarded(tmp_path):
    def model(x):
        return x.flip(0) if x.shape[0] % 2 == 0 else x

    compiled = matches_eager(model, codes(4), dynamic_shapes=({0: Dim.AUTO},))
    assert compiled(torch.arange(6).byte()).tolist() == [5, 4, 3, 2, 1, 0]
    assert compiled(torch.arange(3).byte()).tolist() == [0, 1, 2]
    compiled.save(tmp_path / "even.qcm")
    with pytest.raises(qcompile.InputError, match=r"x has 5 on axis 0; .* only multiples of 2"):
        qcompile.load(tmp_path / "even.qcm")(codes(5))


def test_an_integer_input_may_be_symbolic():
    def model(x, times):
        return x.repeat(times)

    compiled = matches_eager(model, codes(40), 3, dynamic_shapes=(None, Dim.DYNAMIC))
    x = codes(40)
    assert_same(compiled(x, 7), model(x, 7))
    for wrong in (-1, 2**47, 2**70, 1.5):
        with pytest.raises(qcompile.InputError):
            compiled(x, wrong)


def test_a_size_read_from_a_tensor():
    def model(x, n):
        return q(dq(x).repeat(n.item(), 1))

    x = codes(2, 9)
    compiled = matches_eager(model, x, torch.tensor(3))
    assert_same(compiled(x, torch.tensor(5)), model(x, torch.tensor(5)))
    with pytest.raises(qcompile.InputError):
        compiled(x, torch.tensor(-1))


def test_structures_and_names():
    pair = collections.namedtuple("Pair", "first second")

    def model(parts, nothing):
        return pair(parts["a"][0].flip(0), [parts["b"], None, 3])

    parts = {"a": [codes(3)], "b": codes(2)}
    compiled = matches_eager(model, parts, None)
    assert_same(compiled(nothing=None, parts=dict(reversed(parts.items()))), model(parts, None))
    with pytest.raises(qcompile.InputError, match=r"""parts\['b'\].*uint8"""):
        compiled({"a": [codes(3)], "b": torch.ones(2)}, None)
    with pytest.raises(qcompile.InputError, match="takes the inputs"):
        compiled(parts)


def test_one_example_tensor_for_two_inputs_does_not_tie_them():
    x, y = codes(3), codes(3)
    assert_same(qcompile.compile(lambda a, b: torch.cat([a, b]), (x, x))(x, y), torch.cat([x, y]))


def test_weights_are_copied():
    model = Lookup()
    compiled, before = qcompile.compile(model, (INDEX,)), model(INDEX)
    model.table.zero_()
    assert_same(compiled(INDEX), before)


def test_writes_through_views_reach_every_alias():
    def model(x):
        y = x.clone()
        row, copy = y[1], y.t().reshape(-1)
        y.view(-1)[::2] += 1
        y.t()[0].zero_()
        copy.add_(3)
        y.chunk(2, 1)[1].mul_(2)
        return y, row, copy

    matches_eager(model, codes(3, 4))


def test_mutated_inputs_and_buffers_stay_shared_and_compiling_changes_neither():
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.zeros(4, 3, dtype=torch.uint8))
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, x, at):
            self.codes[at] = x
            self.calls = self.calls + 1
            return self.codes.flip(0), x.add_(1)

    cache, twin, x = Cache(), Cache(), codes(2, 3)
    copy = x.clone()
    compiled = qcompile.compile(cache, (x, INDEX))
    for at in (INDEX, INDEX + 1):
        assert_same((x, cache.state_dict()), (copy, twin.state_dict()))
        assert_same(compiled(x, at), twin(copy, at))
    with pytest.raises(IndexError):
        compiled(x, INDEX + 9)
    with pytest.raises(qcompile.InputError, match="share its memory"):
        compiled(cache.codes[:2], INDEX)
    assert_same((x, cache.state_dict()), (copy, twin.state_dict()))


def test_one_error_lists_every_unsupported_op_with_its_line():
    def model(x):
        first = torch.special.bessel_j1(x)
        return torch.special.bessel_j0(first.flip(0))

    with pytest.raises(qcompile.UnsupportedError) as raised:
        qcompile.compile(model, (torch.rand(4),))
    line = model.__code__.co_firstlineno
    assert f"special_bessel_j1 ({__file__}:{line + 1})" in str(raised.value)
    assert f"special_bessel_j0 ({__file__}:{line + 2})" in str(raised.value)


def test_names_from_the_model_stay_text():
    name = 'a"; rm -rf $(x)\x1b[2J\n/'
    model = torch.nn.Sequential(collections.OrderedDict({name: torch.nn.Dropout()}))
    with pytest.raises(qcompile.UnsupportedError, match=r"call model\.eval") as raised:
        qcompile.compile(model, (torch.rand(3),))
    assert "rm -rf $(x)\\x1b[2J\\n/" in str(raised.value)
    matches_eager(model.eval(), torch.rand(3))


def nested(depth):
    return [nested(depth - 1)] if depth else codes(1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((F.relu, torch.rand(3)), qcompile.InputError, "must be a tuple"),
        ((F.relu,), qcompile.InputError, "needs example_inputs"),
        ((3, ()), qcompile.InputError, "cannot compile a int"),
        (("missing.pt2",), qcompile.InputError, "no file"),
        ((__file__,), qcompile.InputError, "not an ONNX model, nor a whole .pt2"),
        ((F.relu, (torch.rand(3),), "z80"), qcompile.InputError, "no target 'z80'"),
        (
            (F.relu, (torch.rand(3),), "cpu", {"y": None}),
            qcompile.InputError,
            "dynamic_shapes names",
        ),
        ((F.relu, (nested(40),)), qcompile.InputError, "nested at most 32"),
        ((torch.neg, (torch.rand([1] * 33),)), qcompile.UnsupportedError, "at most 32 axes"),
        ((torch.neg, (torch.rand(3, dtype=torch.cfloat),)), qcompile.UnsupportedError, "complex64"),
        ((torch.neg, (torch.rand(3, device="meta"),)), qcompile.UnsupportedError, "on meta"),
        (
            (lambda x: x if x[0] > 0 else -x, (torch.rand(3),)),
            qcompile.UnsupportedError,
            "could not trace",
        ),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        qcompile.compile(*arguments)
