"""Graphs that need no gradients, which the backend restates without AOTAutograd."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torchao import quantization as ao
from torchao.quantization import to_nf4

import qcompile
from qcompile.dynamo import compiler, expansions


@pytest.fixture
def slow_graphs(monkeypatch):
    """Those that went through AOTAutograd."""
    graphs, through = [], compiler._through_autograd

    def recording(module, *rest):
        graphs.append(module)
        return through(module, *rest)

    monkeypatch.setattr(compiler, "_through_autograd", recording)
    return graphs


def backend(function, **settings):
    return torch.compile(function, backend="qcompile", fullgraph=True, **settings)


def sharing(tensors):
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return [storages.index(x) for x in storages]


def assert_as_eager(compiled, function, *inputs):
    """In its results, in what it writes, and in which of all those share memory."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    got, want = [*compiled(*ours), *ours], [*function(*theirs), *theirs]
    torch.testing.assert_close(got, want)
    assert sharing(got) == sharing(want)


def layers(count):
    torch.manual_seed(0)
    parts = [(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)) for _ in range(count)]
    model = torch.nn.Sequential(*(x for pair in parts for x in pair)).eval()
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_equal_layers_are_traced_once(mode, built, slow_graphs, monkeypatch):
    traced, run = [], expansions.Expander._run
    monkeypatch.setattr(expansions.Expander, "_run", lambda *x: traced.append(x) or run(*x))
    model, x = layers(6), torch.randn(5, 64)
    with mode():
        torch.testing.assert_close(backend(model)(x), model(x), rtol=1e-4, atol=1e-4)
    assert len(traced) == 2
    assert not slow_graphs
    assert [x.arithmetic for x in built[0].report.kernels if x.arithmetic] == ["weight-only"] * 6


def test_calls_that_differ_only_in_a_number_are_kept_apart(slow_graphs):
    def function(x):
        return x * 1, x * 1.0, x * True, 1 / (x * 0.0), 1 / (x * -0.0), x[1:] + 0, x[:-1] + 0

    assert_as_eager(backend(function), function, torch.arange(1, 5))
    assert not slow_graphs


def test_operands_from_equal_calls_stay_apart_in_a_decomposition(slow_graphs):
    def function(x, y):
        return F.smooth_l1_loss(x, y, reduction="none"), torch.lerp(x.abs(), y.abs(), 0.25)

    assert_as_eager(backend(function), function, torch.randn(9), torch.randn(9))
    assert not slow_graphs


def test_a_tensor_made_from_numbers_is_fresh_in_each_use(slow_graphs):
    def function(x):
        first, second = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 2.0])
        return first.add_(x), second, torch.tensor([3.0, 4.0]) * x

    compiled = backend(function)
    for _ in range(2):
        assert_as_eager(compiled, function, torch.randn(2))
    assert not slow_graphs


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_of_results_and_inputs_follow_changing_sizes(mode, built, slow_graphs):
    def function(x, cache):
        cache[: len(x) // 2] += x[: len(x) // 2]
        y = x * 2
        return y, y[len(x) // 2 :].t(), *y.chunk(2, 1), cache.reshape(-1), x.contiguous()

    compiled = backend(function, dynamic=True)
    with mode():
        for rows in 7, 10:
            assert_as_eager(compiled, function, torch.randn(rows, 4), torch.randn(rows, 4))
    assert len(built) == 1
    assert not slow_graphs


_STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.t(),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.contiguous(),
    lambda a, b: a.reshape(16).view(4, 4),
    lambda a, b: a[1].mul_(b[:, 2].clone()) + b,
    lambda a, b: a.detach(),
    lambda a, b: a.clamp_(min=0).to(b.dtype),
    lambda a, b: a.unbind(1)[2].copy_(b[0].clone()) - a,
]
_PROGRAMS = st.lists(st.tuples(st.sampled_from(_STEPS), *[st.integers(0, 9)] * 2), max_size=7)


@settings(max_examples=25)
@given(_PROGRAMS)
def test_random_writes_and_views(program):
    def function(x, y):
        tensors = [x, y, x - y]
        for step, a, b in program:
            tensors.append(step(tensors[a % len(tensors)], tensors[b % len(tensors)]))
        return tensors

    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(compiler, "_through_autograd")
        assert_as_eager(backend(function), function, torch.randn(4, 4), torch.randn(4, 4))


def test_inputs_that_share_memory_see_each_other_s_writes(slow_graphs):
    def function(a, b):
        return a.add_(1) + b

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert backend(function)(ours[:4], ours[2:]).equal(function(theirs[:4], theirs[2:]))
    assert len(slow_graphs) == 1


@pytest.mark.filterwarnings("ignore:qcompile cannot compile")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_running_statistics_are_updated(mode):
    ours, theirs, x = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3), torch.randn(8, 3)
    with mode():
        torch.testing.assert_close(backend(ours)(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_switches_of_gradients_and_autocast(slow_graphs):
    def inside(x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return x @ x

    def narrow(x):
        with torch.autocast("cpu"):
            return x @ x

    def leaving(x):
        torch.set_grad_enabled(False)
        return x + 1

    x = torch.eye(3)
    with torch.enable_grad():
        assert not backend(inside)(x.clone().requires_grad_()).requires_grad
        assert not slow_graphs
        assert backend(narrow)(x).dtype == torch.bfloat16
        backend(leaving)(x)
        assert not torch.is_grad_enabled()


def in_nf4(model):
    model.bfloat16().weight = torch.nn.Parameter(to_nf4(model.weight, 64, 16), requires_grad=False)


@pytest.mark.parametrize(
    "narrow",
    [
        torch.nn.Module.half,
        torch.nn.Module.bfloat16,
        lambda model: ao.quantize_(model, ao.Float8WeightOnlyConfig()),
        in_nf4,
    ],
    ids=["float16", "bfloat16", "float8", "nf4"],
)
def test_narrow_floats_get_the_kernel_that_they_get_ahead_of_time(narrow, built, slow_graphs):
    narrow(model := torch.nn.Linear(256, 128, bias=False))
    x = torch.randn(2, 256, dtype=model.weight.dtype)
    with torch.no_grad():
        got = backend(model, options={"validate": True})(x)
        ahead = qcompile.compile(model, (x,))
        torch.testing.assert_close(got, ahead(x), rtol=0, atol=0)
    ours, theirs = ([x.schedule for x in y.report.kernels if x.arithmetic] for y in built)
    assert ours == theirs
    assert "weight-only" in [x.arithmetic for x in built[0].report.kernels]
    assert not slow_graphs


def test_16_bit_weights_that_change_are_packed_in_advance_only_once(built):
    model, x = torch.nn.Linear(256, 128).bfloat16(), torch.randn(2, 256).bfloat16()
    compiled = backend(model)
    with torch.no_grad():
        for _ in range(4):
            torch.testing.assert_close(compiled(x), model(x))
            model.weight.data.mul_(2)
    assert [len(x.inputs) for x in built] == [2, 3]
