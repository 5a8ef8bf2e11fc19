"""quint8, qint8 and qint32 tensors."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import qcompile
from tests.support import graphs
from tests.support.chains import assigned
from tests.support.graphs import assert_same, codes, matches_eager, native

DTYPES = [torch.uint8, torch.int8, torch.int32]


def per_channel(*shape, axis=1, dtype=torch.int8):
    scales, zeros = graphs.channel_parameters(shape[axis], torch.float64)
    return torch._make_per_channel_quantized_tensor(codes(*shape, dtype=dtype), scales, zeros, axis)


def test_index_and_repeat_never_touch_float():
    def model(x):
        return x[:, [0], :, :].repeat(1, 2, 1, 1)

    compiled = matches_eager(model, native(2, 3, 4, 5))
    assert graphs.op_names(model, native(2, 3, 4, 5)) == ["gather", "tile"]
    other = native(2, 3, 4, 5, scale=1 / 3, zero=200)
    assert_same(compiled(other), model(other))
    assert len(compiled.report.kernels) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "x.relu(), F.relu6(x), x.clamp(-0.35, 1.25), F.hardtanh(x)",
        "F.pad(x, (1, 2), value=0.35), F.pad(x, (1, 1, 2, 0), 'reflect')",
        "x.masked_fill(x.int_repr() > 99, 0.25), x[x.int_repr() > 99]",
        "assigned(x, 0, 0.45), assigned(x, [1], 0.45), assigned(x, 1, x[0])",
        "assigned(x, [1, 0], torch.arange(5) * 0.05), x.clone().fill_(0.15), x.clone().copy_(y)",
        "torch.cat([x, y], 1), torch.stack([y, x]), x.split(2, 1)",
        "F.interpolate(x, scale_factor=2.1), F.interpolate(x, scale_factor=1.05)",
        "torch.quantize_per_tensor(y.dequantize()[:, [1]], x.q_scale() * 2, "
        "x.q_zero_point(), x.dtype)",
        "x.dequantize() if x.is_quantized and x.qscheme() == torch.per_tensor_affine else x",
        "torch._make_per_tensor_quantized_tensor(x.int_repr(), 0.5, 1).permute(0, 2, 3, 1)",
    ],
)
def test_ops_that_eager_has(code):
    def model(x, y):
        return eval(code, {**globals(), "x": x, "y": y, "assigned": assigned, "F": F})

    compiled = matches_eager(model, native(2, 3, 4, 5), native(2, 3, 4, 5, scale=0.25, zero=9))
    later = native(2, 3, 4, 5, scale=0.3, zero=128), native(2, 3, 4, 5, scale=0.07, zero=0)
    assert_same(compiled(*later), model(*later))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_ops_that_eager_refuses_or_gets_wrong(dtype):
    def model(x, i):
        return (
            x.gather(1, i),
            x.take(i),
            x.roll(2, 1),
            x[i],
            torch.cat([x, x]),
            assigned(x, i[0, :1], x[2]),
        )

    x, i = native(4, 5, dtype=dtype), torch.tensor([[3, 0], [1, 1]])
    compiled = qcompile.compile(model, (x, i))
    expected = [
        torch._make_per_tensor_quantized_tensor(each, 0.1, 3) for each in model(x.int_repr(), i)
    ]
    assert_same(list(compiled(x, i)), expected)
    assert qcompile.validate(compiled, model, (x, i)).ok


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("move", "axis"),
    [
        (lambda x: x[:, [2, 0, 2]], 1),
        (lambda x: x[:, [1]], 1),
        (lambda x: x[[1, 1, 0]].repeat(2, 1, 2, 1), 2),
        (lambda x: x.permute(2, 0, 1).roll(1, 2), 2),
        (lambda x: x.flatten(1), 1),
        (lambda x: x[1].flip(0), 0),
        (lambda x: x.gather(2, torch.zeros(2, 3, 2, dtype=torch.int64)), 1),
        (lambda x: x.take(torch.tensor([23, 0, 9])), 0),
        (lambda x: torch.cat([x, x[:, :1]], 1), 1),
    ],
)
def test_per_channel_parameters_move_with_their_axis(move, axis, dtype):
    compiled = qcompile.compile(move, (per_channel(2, 3, 4, dtype=dtype),))
    x = per_channel(2, 3, 4, dtype=dtype)
    result = compiled(x)
    assert result.q_per_channel_axis() == axis
    assert_same(
        (result.int_repr(), result.dequantize()), (move(x.int_repr()), move(x.dequantize()))
    )


def test_per_channel_ops_that_eager_has():
    for dtype in DTYPES:
        matches_eager(
            lambda x: (
                x[:, 1:],
                x[0],
                x[:, 1],
                x.clone(),
                x.dequantize(),
                x.q_per_channel_scales(),
            ),
            per_channel(2, 3, 40, dtype=dtype),
        )


def test_float_zero_points():
    def model(real):
        x = torch.quantize_per_channel(
            real, torch.tensor([0.1, 0.2]), torch.tensor([20.5, 3.25]), 0, torch.quint8
        )
        return x, x.dequantize()

    matches_eager(model, torch.randn(2, 50))


def test_parameters_on_several_axes_can_be_dequantized_but_not_returned():
    x, index = per_channel(3, 4, axis=0), torch.tensor([[0, 2], [1, 1]])
    assert_same(
        qcompile.compile(lambda x, i: x[i].dequantize(), (x, index))(x, index),
        x.dequantize()[index],
    )
    with pytest.raises(qcompile.UnsupportedError, match="several axes"):
        qcompile.compile(lambda x, i: x[i], (x, index))


@pytest.mark.parametrize("make", [native, per_channel])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_empty_and_clone_keep_parameters_and_memory_format(make, memory_format):
    def model(x):
        last = torch.channels_last
        return (
            x.clone(memory_format=torch.preserve_format),
            torch.empty_like(x),
            torch.empty_like(x, memory_format=last),
            torch.empty_quantized((7, 3), x),
        )

    x = make(2, 3, 4, 5).contiguous(memory_format=memory_format)
    results = qcompile.compile(model, (x,))(x)
    assert_same(results[0], x)
    assert qcompile.compile(torch.clone, (x,))(x).stride() == x.stride()
    for actual, expected in zip(results, model(x), strict=True):
        assert (actual.dtype, actual.shape, actual.stride()) == (
            expected.dtype,
            expected.shape,
            expected.stride(),
        )
        assert_same(graphs.parts(actual)[1:], graphs.parts(expected)[1:])


def test_a_native_buffer_and_the_quantize_modules():
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", native(9, 40))
            self.quantize = torch.ao.nn.quantized.Quantize(0.07, 11, torch.quint8)
            self.dequantize = torch.ao.nn.quantized.DeQuantize()

        def forward(self, index):
            return self.quantize(self.dequantize(self.table[index]).repeat(1, 2))

    graphs.assert_one_folded_kernel(matches_eager(Table(), torch.tensor([8, 0])))


def test_a_native_input_can_be_written_to():
    def model(x):
        x[0] = 0.7

    x = native(2, 3)
    twin = x.clone()
    qcompile.compile(model, (x,))(x)
    model(twin)
    assert_same(x, twin)


def test_the_wrong_kind_of_native_input_is_named():
    compiled = qcompile.compile(lambda cache: cache[0], (per_channel(3, 3),))
    for wrong, message in [
        (native(3, 3, dtype=torch.int8), "per-channel, not per-tensor"),
        (per_channel(3, 3, axis=0), "axis 1, not 0"),
        (codes(3, 3, dtype=torch.int8), "qint8, not int8"),
    ]:
        with pytest.raises(qcompile.InputError, match=f"'cache'.*{message}"):
            compiled(wrong)


class Cache(torch.nn.Module):
    def __init__(self, first, update):
        super().__init__()
        self.register_buffer("k", first.clone())
        self.update = update

    def forward(self, x, beam):
        self.k = self.update(self.k, x, beam)
        return self.k.dequantize()


UPDATES = {
    "reordered": lambda k, x, beam: k.index_select(0, beam),
    "written in place": lambda k, x, beam: k.index_put_((beam[:1],), x[:1]),
    "written through a view": lambda k, x, beam: (k[1].fill_(0.3), k)[1],
    "shifted": lambda k, x, beam: torch.cat(
        [k[1:], torch.quantize_per_tensor(x[:1], k.q_scale(), k.q_zero_point(), k.dtype)]
    ),
    "with new parameters": lambda k, x, beam: torch.quantize_per_tensor_dynamic(
        k.dequantize() + x, k.dtype, False
    ),
    "per channel": lambda k, x, beam: torch.quantize_per_channel(
        k.dequantize() + x, k.q_per_channel_scales() * 2, k.q_per_channel_zero_points(), 1, k.dtype
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UPDATES)
def test_a_buffer_that_the_model_updates(name):
    first = per_channel(3, 4) if name == "per channel" else native(3, 4)
    model, eager = (Cache(first, UPDATES[name]) for _ in range(2))
    inputs = torch.randn(3, 4), torch.tensor([2, 0, 1])
    compiled = qcompile.compile(model, inputs)
    assert qcompile.validate(compiled, model, inputs).ok
    assert_same(model.k, first)
    for _ in range(2):
        assert_same(compiled(*inputs), eager(*inputs))
        assert_same(model.k, eager.k)
    loaded = pickle.loads(pickle.dumps(compiled))
    for _ in range(2):
        assert_same(loaded(*inputs), eager(*inputs))


def test_a_buffer_as_a_result():
    def model(x):
        k[0] = x
        return k, table

    k, table, x = native(3, 4), per_channel(2, 3), torch.randn(4)
    compiled, expected = qcompile.compile(model, (x,)), assigned(k, 0, x)
    assert_same(compiled(x), (expected, table))
    assert_same(k, expected)


def test_a_buffer_keeps_its_scheme():
    model = Cache(per_channel(3, 4), UPDATES["with new parameters"])
    with pytest.raises(qcompile.UnsupportedError, match="change the scheme"):
        qcompile.compile(model, (torch.randn(3, 4), torch.arange(3)))


@pytest.mark.slow
def test_dynamic_quantization_has_the_bits_of_eager():
    def model(x):
        options = [(d, narrow) for d in (torch.quint8, torch.qint8) for narrow in (False, True)]
        options.append((torch.float16, False))
        return [torch.quantize_per_tensor_dynamic(x, *each)[[1, 0]] for each in options]

    compiled = matches_eager(model, torch.randn(2, 9))
    for size in (0, 1e-40, 1e-36, 1e-5, 3e-3, 1, 1e30):
        for x in torch.randn(8, 2, 9) * size:
            for signed in x, x.abs(), -x.abs(), torch.stack([x[0], -x[0]]):
                assert_same(compiled(signed), model(signed))
