"""The CUDA kernels: in the simulator, and on a GPU where there is one."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from examples.beam_cache import BeamCache
from tests.cuda.devices import OnDevice, needs_gpu, on_both
from tests.exporter.fx.test_bags import native as native_table
from tests.exporter.fx.test_torchao import assert_close, quantized
from tests.lowering.operands import data, weights
from tests.support.graphs import assert_same, codes, dq, q, schedule_of


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@on_both
def test_gather_and_tile_move_16_bytes_at_any_alignment(target):
    def model(x, i):
        return q(dq(x)[i].repeat(1, 2))

    pool, index = codes(9 * 100 + 1), torch.tensor([8, -9, 3])
    run = OnDevice(model, (pool[:900].view(9, 100), index), target, ({1: Dim.AUTO}, None))
    assert schedule_of(run) == "16 bytes for each thread" and run.report.folded
    for x in (pool[:900].view(9, 100), pool[1:].view(9, 100), codes(9, 64), codes(9, 3)):
        assert_same(run(x, index), model(x, index))
    odd = np.frombuffer(bytearray(b"\0" + index.numpy().tobytes()), np.int64, offset=1)
    assert_same(run(x, torch.from_numpy(odd)), model(x, index))


@pytest.mark.slow
@on_both
@settings(max_examples=8)
@given(
    draws=st.data(),
    rows=st.sampled_from([1, 31, 33, 150]),
    columns=st.sampled_from([1, 8, 33, 130]),
    depth=st.sampled_from([3, 16, 65, 200]),
    zero=st.sampled_from([0, 0, -128, 7]),
)
def test_linear(target, draws, rows, columns, depth, zero):
    w, (x, x_zero) = draws.draw(weights(columns, depth)), draws.draw(data(rows, depth))
    run = OnDevice(lambda x: F.linear(dq(x, 1.0, x_zero), dq(w, 1.0, zero)), (x,), target)
    assert ("tensor cores" if depth > 3 and columns > 1 else "dp4a") in schedule_of(run)
    assert torch.equal(run(x).long(), (x.long() - x_zero) @ (w.long() - zero).T)


@pytest.mark.slow
@on_both
@settings(max_examples=8)
@given(
    draws=st.data(),
    channels=st.sampled_from([1, 3, 16, 20]),
    groups=st.sampled_from([1, 1, 3]),
    window=st.sampled_from([(1, 1, 0, 1), (3, 2, 1, 1), (3, 1, 2, 2)]),
    symbolic=st.booleans(),
)
def test_convolution(target, draws, channels, groups, window, symbolic):
    w, (x, zero) = (
        draws.draw(weights(10 * groups, channels, window[0], window[0])),
        draws.draw(data(2, channels * groups, 7, 9)),
    )

    def convolve(x, w):
        return F.conv2d(x, w, None, *window[1:], groups)

    shapes = ({0: Dim.AUTO, 3: Dim.AUTO},) if symbolic else None
    run = OnDevice(lambda x: convolve(dq(x, 1.0, zero), dq(w, 1.0, 0)), (x,), target, shapes)
    assert ("tensor cores" in schedule_of(run)) == (channels * window[0] ** 2 >= 13)
    assert torch.equal(run(x).double(), convolve(x.double() - zero, w.double()))


@on_both
def test_a_product_of_two_activations(target):
    a, b = codes(3, 20, 40), codes(3, 40, 9, dtype=torch.int8)
    run = OnDevice(lambda a, b: dq(a, 1.0, 255) @ dq(b, 1.0, 127), (a, b), target)
    assert "tensor cores" in schedule_of(run)
    assert torch.equal(run(a, b).long(), (a.long() - 255) @ (b.long() - 127))


@pytest.mark.slow
@on_both
@pytest.mark.parametrize(
    ("name", "rows"), [("int8", 1), ("int4 groups", 2), ("int4 groups", 40), ("dynamic int8", 40)]
)
def test_torchao_layers(target, name, rows):
    model, x = quantized(torch.nn.Linear(256, 200), name), torch.randn(rows, 256)
    run = OnDevice(model, (x,), target)
    assert "tensor cores" in schedule_of(run) and run.report.arena_bytes < 256 * 200 * 2
    assert run.compiled.entry.program.weights.size < 256 * 200 * (0.85 if "int4" in name else 1.2)
    assert_close(run(x), model(x))


@on_both
@settings(max_examples=4)
@given(
    st.sampled_from(["int8", "int4 groups"]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([32, 128]),
)
def test_tables(target, name, dtype, width):
    model, ids = (
        quantized(torch.nn.Embedding(600, width, dtype=dtype), name),
        torch.randint(600, (3, 7)),
    )
    run = OnDevice(model, (ids,), target)
    assert_same(run(ids), model(ids))
    assert schedule_of(run) == "16 bytes for each thread"


@on_both
def test_bags(target):
    bag, inputs = (
        native_table("EmbeddingBag", 4, 64, mode="sum"),
        (torch.randint(999, (40,)), torch.tensor([0, 0, 9, 33])),
    )
    torch.testing.assert_close(OnDevice(bag, inputs, target)(*inputs), bag(*inputs))


@on_both
def test_rows_are_reduced_by_warps(target):
    def model(x):
        return F.layer_norm(x, x.shape[-1:]).softmax(-1), x.argmax(1), x.double().sum(0), x.amin()

    run = OnDevice(model, (torch.randn(5, 70),), target, ({0: Dim.AUTO},))
    assert "a warp for each row" in run.report.kernels[0].schedule
    for x in (torch.randn(2, 70), torch.randn(37, 70)):
        torch.testing.assert_close(run(x), model(x))


@on_both
def test_logarithms_and_powers_are_rounded_once(target):
    def model(x, y):
        return x.log(), x.log2(), x.log10(), x.log1p(), y.log1p(), x.expm1(), y.expm1(), x**y

    ends = [0.0, -0.0, 1, -1, 2, -2, 0.5, 3, 10, 1000, 1e-42, 3e38, -3e38, 1e-7, 88.7, -200]
    ends = torch.tensor([*ends, torch.inf, -torch.inf, torch.nan])
    x, y = torch.cartesian_prod(ends, ends).T
    x = torch.cat([x, (torch.randn(9000) * torch.logspace(-3, 1.4, 9000)).exp()])
    y = torch.cat([y, torch.randn(9000) * torch.logspace(-6, 1, 9000)[torch.randperm(9000)]])
    expected = torch.stack(model(x.double(), y.double())).float()
    actual = torch.stack(OnDevice(model, (x, y), target)(x, y))
    torch.testing.assert_close(actual, expected, rtol=1.2e-7, atol=2e-45, equal_nan=True)
    is_same = (actual == expected) | expected.isnan()
    assert is_same[expected == expected.round().clamp(-1e4, 1e4)].all()
    assert is_same.float().mean(1).min() > 0.998


@on_both
def test_masks_and_writes_by_index(target):
    def model(x, i):
        return x[x > 99], x.index_add(0, i, x[:3]), x.index_copy(0, i, x[:3])

    inputs = codes(5, 40).int(), torch.tensor([4, 1, 4])
    torch.set_num_threads(1)  # so that eager's last write wins too
    assert_same(OnDevice(model, inputs, target)(*inputs), model(*inputs))


@on_both
def test_a_cache_is_written_in_place_unless_an_index_is_bad(target):
    cache = BeamCache(2, 1, 40, 32)
    twin, inputs = copy.deepcopy(cache), [torch.randn(2, heads, 1, 32) for heads in (3, 1, 1)]
    run = OnDevice(cache, (*inputs, torch.tensor([0])), target)
    for at in (torch.tensor([0]), torch.tensor([39])):
        assert_close(run(*inputs, at), twin(*inputs, at))
    with pytest.raises(IndexError, match="index 40 is out of range"):
        run(inputs[0], inputs[1] + 1, inputs[2], torch.tensor([40]))
    assert_same(cache.state_dict(), twin.state_dict())
    assert run.report.arena_bytes < cache.keys.numel()


@on_both
def test_a_bad_index_is_raised_at_once_or_deferred(target):
    x, good, bad = codes(5, 32), torch.tensor([4, 0]), torch.tensor([1, 2**40])
    run = OnDevice(lambda x, i: x[i], (x, good), target)
    with pytest.raises(IndexError, match=f"index {2**40} is out of range"):
        run(x, bad)
    assert_same(run(x, good), x[good])
    run.compiled.defer_index_errors = True
    for later in (run.compiled.check_indices, lambda: run(x, good)):
        assert_same(run(x, bad)[0], x[1])
        with pytest.raises(IndexError):
            later()
    assert_same(run(x, good), x[good])
    run.compiled.check_indices()


@on_both
def test_an_artifact_takes_arrays_of_the_host(target, tmp_path):
    def model(x, i):
        x[i] = 7
        return q(dq(x).flip(1))

    x, index = codes(4, 50), torch.tensor([2])
    qcompile.compile(model, (x, index), target).save(tmp_path / "model.qcm")
    array = x.numpy().copy()
    assert np.array_equal(
        qcompile.load(tmp_path / "model.qcm")(array, index.numpy()), model(x, index)
    )
    assert np.array_equal(array, x)


@needs_gpu
def test_the_backend_runs_on_the_current_stream():
    w, x = codes(64, 64, dtype=torch.int8).cuda(), codes(50, 64).cuda()
    fast = torch.compile(
        lambda x: F.linear(dq(x, 1.0, 0), dq(w, 1.0, 0)),
        backend="qcompile",
        options={"strict": True},
    )
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        result = fast(x + 1)
    stream.synchronize()
    assert result.is_cuda and torch.equal(
        result.cpu().long(), (x + 1).cpu().long() @ w.cpu().long().T
    )
