import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import qcompile
from qcompile import api
from qcompile.dynamo import freezing
from qcompile.ir import build
from tests.support import graphs
from tests.support.graphs import assert_same, codes, dq, q

INDEX = torch.tensor([2, 0, -1])


def backend(model, dynamic=None, fullgraph=False, **options):
    return torch.compile(
        model, backend="qcompile", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def chain(x, index):
    return q(dq(x)[:, index].repeat(2, 1, 1))


@pytest.mark.slow
def test_it_is_found_without_an_import():
    program = """
import sys, torch
assert torch.compile(lambda x: x.flip(0), backend="qcompile")(torch.arange(2)).tolist() == [1, 0]
assert "qcompile.lowering.build" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd="/")


def test_one_compilation_serves_every_size(built):
    compiled = backend(chain, dynamic=True, strict=True)
    for shape in [(4, 5, 40), (9, 7, 33), (2, 30, 100)]:
        x = codes(*shape)
        assert_same(compiled(x, INDEX), chain(x, INDEX))
    (model,) = built
    graphs.assert_one_folded_kernel(model)
    with pytest.raises(IndexError):
        compiled(x, INDEX + 40)


@pytest.mark.slow
def test_python_numbers_that_change(built):
    def model(x, shift, scale):
        return q(dq(x).roll(shift, 1)[shift] * scale, scale)

    compiled, x = backend(model), codes(9, 40)
    for shift, scale in [(1, 0.5), (2, 0.25), (-3, 0.1), (5, 0.3)]:
        assert_same(compiled(x, shift, scale), model(x, shift, scale))
    assert built


@pytest.mark.filterwarnings("ignore:qcompile cannot")
def test_graph_breaks_keep_views_and_writes(built):
    def model(x, total):
        y = chain(x, INDEX)
        row = y[0]
        torch._dynamo.graph_break()
        row.zero_()
        total.add_(1)
        return q(dq(y).flip(0))

    x, total = codes(2, 3, 40), torch.zeros(1)
    assert_same(backend(model)(x, total), model(x, torch.zeros(1)))
    assert total.item() == 1 and sum(len(each.report.folded) for each in built) == 2


def picked_rows(x, keys):
    return q(dq(x)[(torch.special.bessel_j0(2 * keys.flip(0)) * 4).long()].repeat(1, 2))


def test_an_unsupported_op_runs_in_eager_warns_once_and_does_not_cut_the_chain(built):
    compiled, inputs = backend(picked_rows), (codes(5, 40), torch.rand(5))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_same(compiled(*inputs), picked_rows(*inputs))
    (message,) = (str(each.message) for each in caught if "qcompile" in str(each.message))
    assert "bessel_j0" in message and "test_backend.py" in message
    graphs.assert_one_folded_kernel(built[-1])


def test_strict_makes_it_an_error():
    with pytest.raises(qcompile.UnsupportedError, match="bessel_j0"):
        backend(picked_rows, strict=True)(codes(5, 40), torch.rand(5))


def test_an_unknown_option_is_named():
    with pytest.raises(qcompile.InputError, match="strcit"):
        backend(chain, strcit=True)(codes(2, 3, 4), INDEX)


@pytest.mark.filterwarnings("ignore:qcompile cannot")
def test_random_numbers_are_drawn_in_order():
    def model(x):
        first, second = torch.rand(4), torch.rand(4)
        return first, (second + x).sort().values * 2

    results = []
    for each in (backend(model), model):
        torch.manual_seed(1)
        results.append(each(torch.ones(4)))
    assert_same(*results)


def test_weights_are_never_stale(built):
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = torch.nn.Parameter(codes(3, 40), requires_grad=False)
            self.register_buffer("scales", torch.rand(3))

        def forward(self, index):
            return q(graphs.dq_channels(self.codes, self.scales, None, 0)[index], 0.3)

    model = Table()
    compiled = backend(model, strict=True)
    for change in (
        lambda: None,
        lambda: model.load_state_dict(Table().state_dict()),
        lambda: model.codes.data.add_(1),
        lambda: model.scales.numpy().fill(0.5),
        lambda: setattr(model, "scales", torch.rand(3)),
    ):
        change()
        assert_same(compiled(INDEX), model(INDEX))
    graphs.assert_one_folded_kernel(built[0])


class Packed(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x):
        return q(F.linear(dq(x, 1.0, 0), dq(self.weight, 1.0, 0)), 256.0, 128)


@pytest.mark.parametrize("lend", [torch.Tensor.numpy, np.from_dlpack, lambda x: x[1:].numpy()])
def test_a_write_through_an_earlier_array_is_seen(lend, built):
    model, x = Packed(codes(8, 32, dtype=torch.int8)), codes(2, 32) // 8
    array, compiled = lend(model.weight), backend(model, strict=True)
    for _ in range(2):
        assert_same(compiled(x), model(x))
        assert_same(compiled(x), model(x))
        array[:] = array[::-1].copy()
    assert len(built) == 2


def test_weights_that_nothing_can_write_to_are_not_compared(tmp_path, monkeypatch):
    torch.save(codes(600, 512, dtype=torch.int8), tmp_path / "weight.pt")
    model, x = Packed(torch.load(tmp_path / "weight.pt")), codes(2, 512) // 128
    own, compiled = qcompile.compile(model, (x,)), backend(model, strict=True)
    monkeypatch.delattr(freezing, "_has_same_bits")
    for _ in range(2):
        assert_same(compiled(x), own(x))


def test_gradients_flow(built):
    def model(x, weight):
        return dq(x)[INDEX] * weight

    x, weight = codes(3, 8), torch.rand(8, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(f(x, weight).sum(), weight) for f in (backend(model), model)
    )
    assert_same(ours, theirs)
    assert built


def test_native_tensors_inside_a_graph(built):
    def model(x):
        native = F.interpolate(
            torch.quantize_per_tensor(x, 0.1, 9, torch.quint8)[:, [1]], scale_factor=2.1
        )
        return native, native.dequantize(), F.interpolate(x, scale_factor=2.1)

    x = torch.randn(1, 2, 4, 4)
    assert_same(backend(model, strict=True)(x), model(x))
    assert len(built) == 1


@pytest.mark.filterwarnings("ignore:qcompile cannot")
def test_a_native_tensor_may_cross_into_eager(built):
    def model(x):
        return torch.quantize_per_tensor(x, 0.1, 9, torch.quint8).flip(0).sigmoid().dequantize() * 2

    x = torch.randn(40)
    assert_same(backend(model)(x), model(x))
    assert len(built) == 2


def test_a_run_time_mask_in_a_full_graph(built):
    def model(x, mask):
        return q(dq(x)[mask])

    inputs = codes(9, 40), torch.rand(9) < 0.5
    assert_same(backend(model, fullgraph=True, strict=True)(*inputs), model(*inputs))
    graphs.assert_one_folded_kernel(*built)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "checked"), [(True, [True, False, False]), (2, [True, False, True])]
)
def test_the_validate_option_finds_a_planted_fault(option, checked, monkeypatch):
    x, real = codes(2, 3, 40), api.build
    assert_same(backend(chain, validate=option)(x, INDEX), chain(x, INDEX))
    torch.compiler.reset()

    def faulty(captured, *rest):
        outputs = tuple(build.math("xor", x, 1) for x in captured.graph.outputs)
        return real(replace(captured, graph=replace(captured.graph, outputs=outputs)), *rest)

    monkeypatch.setattr(api, "build", faulty)
    compiled = backend(chain, validate=option)
    for is_checked in checked:
        if is_checked:
            with pytest.raises(qcompile.ValidationError, match="elements differ"):
                compiled(x, INDEX)
        else:
            compiled(x, INDEX)
