"""Random float graphs over [N, C, H, W] tensors, with forks, convolutions and matmuls."""

import math
import random

import torch
import torch.nn.functional as F
from torch.export import Dim

import qcompile
from tests.support.op_samples import assert_keeps_tolerance

CHANNELS = 8


def _weights(choose, *shape):
    generator = torch.Generator().manual_seed(choose.randrange(1 << 30))
    return torch.randn(shape, generator=generator) / math.sqrt(math.prod(shape[1:]))


def _convolution(choose):
    size, groups = choose.choice([1, 3]), choose.choice([1, 1, 2, CHANNELS])
    w, stride = _weights(choose, CHANNELS, CHANNELS // groups, size, size), choose.choice([1, 1, 2])
    return lambda x, _: F.conv2d(x, w.to(x.dtype), None, stride, size // 2, 1, groups)


def _linear(choose):
    w = _weights(choose, CHANNELS, CHANNELS)
    return lambda x, _: F.linear(x.movedim(1, 3), w.to(x.dtype)).movedim(3, 1)


def _slice(choose):
    cut = choose.choice(
        [slice(1, None), slice(None, -1), slice(None, None, 2), slice(None, None, 3)]
    )
    return (lambda x, _: x[:, :, cut]) if choose.random() < 0.5 else (lambda x, _: x[..., cut])


def _attention(x, y):
    rows, others = x.flatten(2).mT, y.flatten(2)
    return ((rows @ others).softmax(-1) @ others.mT).mT.reshape(x.shape)


def _branch(x, y):
    """Flat, since `torch.cond` is particular about strides."""
    operands = x.flatten().clone(), y.square().sum().tanh()
    if not torch.compiler.is_exporting():  # in eager, `torch.cond` would run Dynamo for each size
        return (torch.mul if y.sum() > 0.5 else torch.sub)(*operands).view(x.shape)
    return torch.cond(y.sum() > 0.5, lambda a, b: a * b, lambda a, b: a - b, operands).view(x.shape)


STEPS = {
    "convolution": _convolution,
    "linear": _linear,
    "slice": _slice,
    **{
        name: lambda _, step=step: step
        for name, step in {
            "attention": _attention,
            "branch": _branch,
            "residual": lambda x, _: x + x.flip(3).tanh(),
            "gate": lambda x, y: x * y.sum((2, 3), keepdim=True).sigmoid(),
            "gelu": lambda x, _: F.gelu(x),
            "norm": lambda x, _: F.layer_norm(
                x.movedim(1, 3) + torch.arange(CHANNELS), (CHANNELS,)
            ).movedim(3, 1),
            "log softmax": lambda x, _: x.log_softmax(1),
            "transpose": lambda x, _: x.transpose(2, 3).contiguous(),
            "flatten": lambda x, _: x.flatten(2)[..., None],
            "thirds": lambda x, _: x[..., : x.shape[3] // 3 * 3].reshape(
                *x.shape[:2], x.shape[2] * 3, x.shape[3] // 3
            ),
            "join": lambda x, _: torch.cat([x, x.relu()], 2),
            "pad": lambda x, _: F.pad(x, (1, 0, 0, 2)),
            "max pool": lambda x, _: F.max_pool2d(x, 3, 2, 1),
            "average pool": lambda x, _: F.avg_pool2d(x, 3, 3),
            "upsample": lambda x, _: F.interpolate(x, scale_factor=2),
            "repeat": lambda x, _: x.repeat(1, 1, 1, 2),
        }.items()
    },
}


class RandomGraph:
    """Each step takes the latest tensor and any earlier one."""

    def __init__(self, seed):
        choose = random.Random(seed)
        self.names = choose.choices(list(STEPS), k=choose.randint(2, 6))
        self._steps = [(STEPS[x](choose), choose.randint(0, at)) for at, x in enumerate(self.names)]

    def __call__(self, x):
        values = [x]
        for step, other in self._steps:
            values.append(step(values[-1], values[other]))
        return values[-1]


def check_graph(seed, target="cpu"):
    """Compiles with symbolic sizes, and compares with float64 at each size that eager takes.

    Gives what became of each call: "right", or "retraced" if the first trace could not take it.
    """
    graph, choose, outcomes = RandomGraph(seed), random.Random(seed), []
    torch.manual_seed(seed)
    sizes = [
        (2, 20, 19),
        *([choose.choice(x) for x in ([0, 1, 2, 3], range(1, 24), range(1, 24))] for _ in range(4)),
    ]
    compiled, shapes = None, (dict.fromkeys([0, 2, 3], Dim.AUTO),)
    for batch, height, width in sizes:
        x = torch.randn(batch, CHANNELS, height, width)
        try:
            expected, precise = graph(x), graph(x.double())
        except RuntimeError:
            continue
        compiled = compiled or qcompile.compile(graph, (x,), target, shapes)
        assert_keeps_tolerance(compiled(x), expected, precise)
        outcomes.append("right" if compiled.takes((x,)) else "retraced")
    return outcomes
