"""Each family of translators against eager."""

import pytest
import torch
import torch.nn.functional as F

import qcompile
from tests.support import graphs
from tests.support.chains import assigned
from tests.support.graphs import assert_same, codes, dq, matches_eager, q

EDGES = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 2.0**32, -(2.0**32), 1e-40]
NONE = torch.tensor([], dtype=torch.int64)
MOVES = [
    "x[[]]",
    "x[:, NONE]",
    "x[[1, 0], :, [-1, 2]]",
    "x[:, [[0], [2]], [1, 3]]",
    "x[torch.tensor(1)]",
    "x[torch.tensor([True, False])]",
    "x[:, torch.eye(3, 4, dtype=torch.bool)]",
    "x[x > 0]",
    "x[:, x[0, :, 0] > 0, [1]]",
    "x.masked_select(x[0] > 0)",
    "x.masked_scatter(x > 0, x.flip(0))",
    "assigned(x, x > 0, x[x > 0].flip(0))",
    "x.repeat_interleave(torch.tensor([2, 0, 3]), 1)",
    "x.repeat_interleave(3)",
    "x.repeat(0, 1, 2)",
    "x.take_along_dim(torch.tensor([[[1]], [[3]]]), 2)",
    "x[1, 2, 3].index_select(0, torch.tensor(0))",
    "x.movedim(0, 2).mT.narrow(0, 1, 2).squeeze()",
    "torch.stack(x.unbind(1)[::-1])",
    "torch.hstack(x.chunk(2, 2)[::-1])",
    "torch.cat(x.tensor_split([1, 3], 2)[::-1] + (torch.empty(0),), 2)",
    "x.diagonal(1, 1, 2)",
    "x.rot90(1, (1, 2))",
    "x.tril()",
    "F.channel_shuffle(x.mT, 2)",
    "F.pad(x, (-1, 2), 'reflect')",
    "F.interpolate(x, size=7)",
    "F.interpolate(x[None].repeat(1, 1, 20, 3), scale_factor=2.05)",
    "F.interpolate(x[None, None], scale_factor=2.1)",
]


@pytest.mark.slow
@pytest.mark.parametrize("move", MOVES)
def test_moves(move):
    def model(x):
        return q(eval(move, {**globals(), "x": dq(x), "assigned": assigned}))

    matches_eager(model, codes(2, 3, 4))


@pytest.mark.parametrize("target", ["cpu", "generic"])
def test_quantize_formulas_near_ties_and_at_the_edges(target):
    scale, zero = 0.0123, 7
    ties = (torch.arange(-130, 270) + 0.5) * scale
    near = (ties.view(torch.int32)[:, None] + torch.arange(-2, 3, dtype=torch.int32)).view(
        torch.float32
    )
    real = torch.cat([torch.tensor(EDGES), near.flatten(), torch.tensor(EDGES)])
    scales, zeros = torch.tensor([scale], dtype=torch.float64), torch.tensor([zero])

    def model(x):
        return (
            [
                q(x, scale, zero, dtype)
                for dtype in (torch.uint8, torch.int8, torch.int16, torch.uint16)
            ],
            [
                q(x, scale, zero, torch.int8, (-7, 90)),
                q(x, scale, zero, bounds=(3, 90)),
                q(x.half(), scale, zero),
            ],
            [graphs.q_channels(x[None], each, zeros, 0) for each in (scales, scales.float())],
            [
                torch.quantize_per_tensor(x, scale, zero, d)
                for d in (torch.quint8, torch.qint8, torch.qint32)
            ],
            [
                torch.quantize_per_channel(x[None], scales, zeros, 0, d)
                for d in (torch.quint8, torch.qint8)
            ],
        )

    matches_eager(model, real, target=target)


def test_int32_quantize_saturates_where_eager_wraps():
    real = torch.tensor([torch.inf, 3e9, -3e9, 5.0])
    compiled = qcompile.compile(lambda x: q(x, 1.0, 0, torch.int32), (real,))
    assert compiled(real).tolist() == [2**31 - 1, 2**31 - 1, -(2**31), 5]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_dequantize_formulas(dtype):
    scales, zeros = graphs.channel_parameters(4, torch.float64)

    def model(x):
        return (
            [
                dq(x, 0.0123, 77, out_dtype=each)
                for each in (torch.float32, torch.bfloat16, torch.float16)
            ],
            [
                graphs.dq_channels(x, s, z, 0)
                for s, z in ((scales, zeros), (scales.float(), zeros.int()), (scales, None))
            ],
        )

    matches_eager(model, codes(4, 37, dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_exact_float_arithmetic(dtype):
    def model(x, y):
        return (
            [x * y + x, x * 0.3 - 0.7, 2 - x / y, x / 3, -x, x.abs(), x.round(), x.floor(), x**2],
            [x.relu(), x.clamp(-0.3, 0.4), torch.where(x < y, x, 1.0), x == y, x != y, x >= 0.3],
            [
                x.isnan(),
                x.float(),
                x.to(torch.bfloat16),
                x.half(),
                x.bool(),
                torch.maximum(x, y + 1),
            ],
        )

    x, y = (torch.cat([torch.tensor(EDGES), torch.randn(62)]).to(dtype) for _ in range(2))
    matches_eager(model, x, y.flip(0))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_integer_arithmetic_wraps(dtype):
    def model(x, y):
        return (
            [x + y, x * y - 3, -x, x.abs(), x // 7, x % 7, x.div(3, rounding_mode="trunc"), x / 2],
            [
                x & y,
                ~x | 3,
                x ^ y,
                x >> 2,
                x << (y & 7),
                (x > y) & ~(x == 3),
                x.long() * 2,
                x.nonzero(),
            ],
        )

    matches_eager(model, codes(70, dtype=dtype), codes(70, dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "generic"])
def test_approximate_functions_stay_within_their_tolerance(target):
    def model(x):
        names = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos", "rsqrt")
        return [
            *(getattr(x, name)() for name in names),
            F.silu(x),
            F.gelu(x),
            F.gelu(x, approximate="tanh"),
            x.abs() ** 1.3,
        ]

    x = torch.cat(
        [torch.linspace(-12, 12, 4001), torch.linspace(-100, 100, 201), torch.tensor([torch.nan])]
    )
    for actual, expected in zip(
        qcompile.compile(model, (x,), target)(x), model(x.double()), strict=True
    ):
        torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=1e-6, equal_nan=True)


def test_of_equal_indices_the_last_write_wins():
    index, values = torch.randint(0, 4, (3000,)), codes(3000, 64)
    expected = torch.stack([values[(index == row).nonzero().max()] for row in range(4)])
    for after in (lambda x: x, lambda x: x.flip(0)):
        compiled = qcompile.compile(
            lambda x, i, v, f=after: f(x.index_put((i,), v)), (codes(4, 64), index, values)
        )
        assert_same(compiled(codes(4, 64), index, values), after(expected))


@pytest.mark.parametrize(
    ("read", "wraps"),
    [
        (lambda x, i: x[i], True),
        (lambda x, i: x.take(i), True),
        (lambda x, i: x[i][:1], True),
        (lambda x, i: x[None].expand(40, 5)[:, i], True),
        (lambda x, i: x[None][:0, i], True),
        (lambda x, i: x.index_put((i,), x[0]), True),
        (lambda x, i: x.gather(0, i), False),
        (lambda x, i: x.index_select(0, i), False),
        (lambda x, i: F.embedding(i, x[:, None]), False),
        (lambda x, i: x.scatter(0, i, 1), False),
    ],
)
def test_every_index_is_checked(read, wraps):
    x = codes(5)
    compiled = matches_eager(read, x, torch.tensor([0, 4]))
    for bad in (5, -6, 2**32, -(2**63), 2**63 - 1, *([] if wraps else [-1])):
        with pytest.raises(IndexError, match=f"test_ops.py.*index {bad} is out of range .* size 5"):
            compiled(x, torch.tensor([0, bad]))
    good = torch.tensor([1, -5 if wraps else 2])
    assert_same(compiled(x, good), read(x, good))


def test_a_constant_index_is_checked_while_compiling():
    with pytest.raises(IndexError):
        qcompile.compile(lambda x: x[[0, 5]], (codes(5),))


def test_an_empty_axis_has_no_valid_index():
    x, index = codes(3, 4), torch.tensor([0, 1])
    compiled = matches_eager(
        lambda x, i: x[i], x, index, dynamic_shapes=({0: torch.export.Dim("n")}, None)
    )
    with pytest.raises(IndexError, match="size 0"):
        compiled(x[:0], index)


def test_negative_repeats_are_refused():
    compiled = matches_eager(lambda x, n: x.repeat_interleave(n), codes(2), torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        compiled(codes(2), torch.tensor([3, -1]))


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("count", [1, 40])
def test_int64_wraps_also_where_the_compiler_could_reason_from_the_overflow(count, target):
    least = -(2**63)

    def overflowing(x):
        return x + 2**63, x + least, x + 1 > x, x * 2 // 2, x.abs() >= 0, -x == x, x - least

    x = torch.tensor([-2, least, 2**63 - 1, 2**62] * 10)
    compiled = qcompile.compile(overflowing, (x[:count],), target)
    for start in range(4 if count == 1 else 1):
        assert_same(compiled(part := x[start : start + count]), overflowing(part))
