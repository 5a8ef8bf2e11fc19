"""Hypothesis strategies for random chains of moves."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.support import graphs

# Around the widths of vectors and tiles.
SIZES = st.sampled_from([1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 40, 65])
MOST_ELEMENTS = 60_000


@dataclass
class Step:
    """`code` is an expression of the tensor `x` and this step's own operands `a` and `b`."""

    code: str
    operands: tuple = ()

    def __call__(self, x, *operands):
        names = {"torch": torch, "F": F, "x": x, "assigned": assigned}
        return eval(self.code, {**names, **dict(zip("ab", operands, strict=False))})


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def _indices(size, *shape, negative=False):
    return torch.randint(-size if negative else 0, size, shape)


@st.composite
def reading_steps(draw, shape):
    rank = len(shape)
    axis, other = draw(st.integers(0, rank - 1)), draw(st.integers(0, rank - 1))
    size, count, small = shape[axis], draw(SIZES), draw(st.integers(1, 4))
    lead = ":, " * axis
    start = draw(st.integers(0, size - 1))
    options = [
        Step(f"x[{lead}a]", (_indices(size, count, negative=True),)),
        Step(f"x[{lead}a]", (_indices(size, small, 2).int(),)),
        Step(f"x[{lead}{_indices(size, small, negative=True).tolist()}]"),
        Step(f"x.index_select({axis}, a)", (_indices(size, count),)),
        Step(f"x.gather({axis}, a)", (_indices(size, *shape[:axis], count, *shape[axis + 1 :]),)),
        Step("x.take(a)", (_indices(shape.numel(), small, count, negative=True),)),
        Step(f"x.repeat({[small if at in (axis, other) else 1 for at in range(rank)]})"),
        Step(f"x.tile(({small},))"),
        Step(f"x.repeat_interleave({small}, {axis})"),
        Step(f"x.unsqueeze({axis}).expand({[*[-1] * axis, small, *[-1] * (rank - axis)]})"),
        Step(f"x.permute({draw(st.permutations(range(rank)))})"),
        Step(f"x.transpose({axis}, -1)"),
        Step(f"x.flatten({min(axis, other)}, {max(axis, other)})"),
        Step(f"x.reshape({list(draw(st.permutations(shape)))})"),
        Step(f"x[{lead}{start}::{small}]"),
        Step(f"x[{lead}:{start + 1}]"),
        Step(f"x.split({count}, {axis})[-1]"),
        Step(f"x.flip({sorted({axis, other})})"),
        Step(f"x.roll({draw(st.integers(-70, 70))}, {axis})"),
        Step(f"x.roll({count})"),
        Step(f"x.unfold({axis}, {min(small, size)}, 2)"),
        Step(f"torch.cat([x, x[{lead}{start}:].flip({axis})], {axis})"),
        Step(f"torch.stack([x, x.flip({other})], {draw(st.sampled_from([axis, -1]))})"),
        Step(
            f"F.pad(x, ({small}, {1 - min(2, shape[-1])}), "
            f"value={draw(st.sampled_from([0, 0.3, -9]))})"
        ),
    ]
    if rank > 1:
        options.append(Step(f"x.select({axis}, {start})"))
        options.append(Step("F.pad(x, (1, 2, 0, 1))"))
        key = "a, b" if rank == 2 else draw(st.sampled_from(["a, ..., b", "..., a, b"]))
        first = shape[0 if key[0] == "a" else -2]
        options.append(
            Step(
                f"x[{key}]", (_indices(first, small, 1), _indices(shape[-1], count, negative=True))
            )
        )
    if rank == 2:
        options.append(Step("F.embedding(a, x)", (_indices(shape[0], small, count),)))
    if rank in (3, 4):
        mode, width = (
            draw(st.sampled_from(["reflect", "replicate", "circular"])),
            min(shape[-2:]) - 1,
        )
        options.append(Step(f"F.pad(x, {(min(width, 2), min(width, 1)) * 2}, {mode!r})"))
        factor, mode = (
            draw(st.sampled_from([2, 3, 2.1, 1.5])),
            draw(st.sampled_from(["nearest", "nearest-exact"])),
        )
        options.append(Step(f"F.interpolate(x, scale_factor={factor}, mode={mode!r})"))
        options.append(Step("F.pixel_shuffle(x.repeat_interleave(4, -3), 2)"))
        if shape[-1] % 2 == shape[-2] % 2 == 0:
            options.append(Step("F.pixel_unshuffle(x, 2)"))
    return draw(st.sampled_from(options))


@st.composite
def writing_steps(draw, shape):
    axis = draw(st.integers(0, len(shape) - 1))
    size = shape[axis]
    distinct = torch.randperm(size)[: draw(st.integers(1, size))]
    part = (*shape[:axis], len(distinct), *shape[axis + 1 :])
    places = torch.rand(shape).argsort(axis).narrow(axis, 0, len(distinct))
    lead, mask = "slice(None), " * axis, torch.rand(shape) < 0.4
    if size == 1:  # any other write would leave nothing of `x`
        return Step("x.masked_fill(a, 0.37)", (mask,))
    return draw(
        st.sampled_from(
            [
                Step("x.masked_fill(a, 0.37)", (mask,)),
                Step("assigned(x, a, -0.2)", (mask[(..., *[0] * axis)],)),
                Step(f"assigned(x, ({lead}a), b)", (distinct - size, torch.randn(part))),
                Step(f"assigned(x, ({lead}slice(None, None, {draw(st.integers(2, 3))})), 0.5)"),
                Step(f"assigned(x, ({lead}0), x.select({axis}, -1))"),
                Step(f"x.scatter({axis}, a, x.flip({axis}))", (places,)),
                Step(f"x.scatter({axis}, a, 1.1)", (places,)),
                Step(f"x.index_copy({axis}, a, b)", (distinct, torch.randn(part))),
                Step(f"x.index_fill({axis}, a, -0.6)", (distinct,)),
                Step("torch.where(a, x, x.flip(0))", (mask,)),
            ]
        )
    )


UNARY_STEPS = st.sampled_from(
    [
        Step(code)
        for code in (
            "x.relu()",
            "F.relu6(x)",
            "x.clamp(-0.4, 0.7)",
            "-x",
            "x * 0.7 + 0.1",
            "F.leaky_relu(x)",
            "F.hardswish(x)",
            "x.abs()",
        )
    ]
)


@dataclass
class Chain:
    steps: list
    result_shape: torch.Size

    @property
    def operands(self):
        return [operand for step in self.steps for operand in step.operands]

    def __call__(self, x, *operands):
        remaining = iter(operands)
        for step in self.steps:
            x = step(x, *(next(remaining) for _ in step.operands))
        return x

    def __repr__(self):
        return " | ".join(
            f"{s.code} {[tuple(x.shape) for x in s.operands] or ''}" for s in self.steps
        )


@st.composite
def inputs(draw, dtypes=(torch.uint8, torch.int8)):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    shape = draw(
        st.lists(SIZES, min_size=1, max_size=4).filter(
            lambda s: torch.Size(s).numel() < MOST_ELEMENTS / 4
        )
    )
    x = graphs.codes(*shape, dtype=draw(st.sampled_from(dtypes)))
    return (
        x.contiguous(memory_format=torch.channels_last)
        if x.dim() == 4 and draw(st.booleans())
        else x
    )


@st.composite
def chains(draw, shape, kinds=("read", "read", "read", "unary")):
    steps, x = [], torch.zeros(shape)
    for position in range(draw(st.integers(1, 4))):
        kind = draw(st.sampled_from(kinds)) if position else kinds[0]
        step = draw(
            UNARY_STEPS
            if kind == "unary"
            else (reading_steps if kind == "read" else writing_steps)(x.shape)
        )
        result = step(x, *step.operands)
        if result.numel() <= MOST_ELEMENTS and result.dim() <= 6:
            steps.append(step)
            x = result
    return Chain(steps, x.shape)


@st.composite
def parameters(draw, dtype):
    """Calibrated scales and round ones, whose ratios put many values on ties."""
    scale = draw(st.sampled_from([0.01, 0.02, 0.05, 0.25]) | st.floats(0.002, 0.05))
    low, high = graphs.limits(dtype)
    return scale / (200 if dtype.itemsize > 1 and draw(st.booleans()) else 1), draw(
        st.integers(max(low, -300), min(high, 300))
    )
