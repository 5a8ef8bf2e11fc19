"""Weight formats, random weights in them, and small models around those."""

import functools
import platform
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.export import Dim

from qcompile import api
from qcompile.ir import build, ops
from qcompile.ir.formats import E4M3, E5M2, E8M0, Floats, Integers, Part, Table, WeightFormat
from qcompile.ir.types import BF16, F16, F32, I8, U8
from qcompile.lowering import build as lowering
from tests.support import c_runner
from tests.support.routes import backend_of

INT4, UINT4, UINT6, INT8 = Integers(4, -8), Integers(4), Integers(6), Integers(8, -128)
IQ4 = Table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
FP4 = Table(tuple(sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)))
UNEVEN = Table(tuple(np.sinh(np.linspace(-1, 1.1, 16)).astype(F32).tolist()))


def halves(group=0):
    return Part(Floats(F16), group)


def singles(group=0):
    return Part(Floats(F32), group)


def two_levels(number, group):
    return halves(256), Part(number, group)


def with_offsets(bits, *parts):
    return WeightFormat(Integers(bits), 0, parts, parts)


# Each with its bits for a weight, in rows of 512: on a CPU, and then in CUDA if that differs.
FORMATS = {
    "int8 by rows": (WeightFormat(INT8, 0, (singles(),)), 8.0625),
    "int4 in groups": (WeightFormat(INT4, 0, (singles(32),)), 5),
    "packed int4": (WeightFormat(UINT4, 8, *[(Part(Floats(BF16), 32),)] * 2), 5),
    "4 bits with zero points": (
        WeightFormat(UINT4, Part(UINT4, 128), (halves(128),)),
        4.15625,
        4.25,
    ),
    "3 bits with zero points": (
        WeightFormat(Integers(3), Part(Integers(3), 32), (halves(32),)),
        3.59375,
        4,
    ),
    "2 bits with float zero points": (WeightFormat(Integers(2), singles(64), (halves(64),)), 2.75),
    "float16": (WeightFormat(Floats(F16)), 16),
    "bfloat16": (WeightFormat(Floats(BF16)), 16),
    "e4m3 in blocks": (WeightFormat(Floats(E4M3), 0, (singles(128),)), 8.25),
    "e5m2 by rows": (WeightFormat(Floats(E5M2), 0, (singles(),)), 8.0625),
    "NF4": (WeightFormat(UNEVEN, 0, (singles(64),)), 4.5),
    "Q4_0": (WeightFormat(UINT4, 8, (halves(32),)), 4.5),
    "Q4_1": (with_offsets(4, halves(32)), 5),
    "Q5_0": (WeightFormat(Integers(5), 16, (halves(32),)), 5.5),
    "Q5_1": (with_offsets(5, halves(32)), 6),
    "Q8_0": (WeightFormat(INT8, 0, (halves(32),)), 8.5),
    "Q2_K": (with_offsets(2, *two_levels(UINT4, 16)), 2.625),
    "Q3_K": (WeightFormat(Integers(3), 4, two_levels(Integers(6, -32), 16)), 3.4375),
    "Q4_K": (with_offsets(4, *two_levels(UINT6, 32)), 4.5),
    "Q5_K": (with_offsets(5, *two_levels(UINT6, 32)), 5.5),
    "Q6_K": (WeightFormat(UINT6, 32, two_levels(INT8, 16)), 6.5625),
    "IQ4_NL": (WeightFormat(IQ4, 0, (halves(32),)), 4.5),
    "IQ4_XS": (WeightFormat(IQ4, 0, two_levels(Integers(6, -32), 32)), 4.25),
    "MXFP4": (WeightFormat(FP4, 0, (Part(Floats(E8M0), 32),)), 4.25),
}


def _drawn(number, shape, random):
    """As a tensor holds them, and as doubles."""
    if isinstance(number, Table):
        held = random.integers(len(number.levels), size=shape).astype(U8)
        return held, np.array(number.levels, np.float64)[held]
    if isinstance(number, Integers):
        real = random.integers(number.low, number.low + 2**number.bits, shape)
        return real.astype(I8 if number.low < 0 else U8), real.astype(np.float64)
    real = random.uniform(0.1, 3, shape) if number.dtype == E8M0 else random.normal(size=shape)
    real = real.astype(F32).astype(number.dtype)
    return real.view(number.holders[0]), real.astype(np.float64)


def random_weights(form, rows, terms):
    """Their node, and their values in doubles."""
    random, held = np.random.default_rng(0), []

    def drawn(number, group):
        group = group or terms
        stored, real = _drawn(number, (rows, -(-terms // group)), random)
        held.append(stored)
        return real[:, np.arange(terms) // group]

    def product(parts):
        return np.prod([drawn(x.number, x.group) for x in parts], 0)

    codes = drawn(form.codes, 1)
    zeros = product([form.zero]) if isinstance(form.zero, Part) else form.zero
    real = (codes - zeros) * product(form.scales)
    real = real + product(form.offsets) if form.offsets else real
    return ops.DecodeWeights(form)(*map(build.constant, held)), torch.from_numpy(real)


def whole_in_blocks(rows, terms):
    """Floats that rounding each block of 32 to int8 leaves as they are."""
    codes = torch.randint(-127, 128, (rows, terms))
    codes[:, ::32] = 127
    return codes * 2.0 ** torch.randint(-2, 2, codes.shape)[:, torch.arange(terms) // 32]


def times(x, weights):
    return ops.MatMul()(x, build.permute(weights, (1, 0)))


def rows_of(weights, ids):
    return ops.Gather(0)(weights, build.checked(ids, weights.shape[0], wrap=False))


@functools.cache
def _captured(terms, columns):
    """Only its inputs and its signature are used. With no `terms`, the input is of indices."""
    x = torch.zeros(9, terms) if terms else torch.zeros(9, dtype=torch.long)
    return api.capture(lambda x: torch.zeros(x.shape[0], columns), (x,), ({0: Dim.DYNAMIC},))


def compiled_for(target, function, terms, columns):
    """`function` takes a node of any number of rows. Gives the model, and a way to call it."""
    captured = _captured(terms, columns)
    graph = replace(captured.graph, outputs=(function(*captured.graph.inputs),))
    backend = backend_of(target)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering, "backend_for", lambda _: backend)
        compiled = api.compile_captured(replace(captured, graph=graph), [backend.target])
    is_native = target.machine == platform.machine()
    return compiled, compiled if is_native else functools.partial(c_runner.run, compiled)
