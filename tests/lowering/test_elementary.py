"""Elementary functions, over the whole range of float32. The oracle is eager in float64."""

import pytest
import torch

import qcompile
from tests.support.graphs import assert_same, schedule_of
from tests.support.routes import NATIVE_TARGETS

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0, -3.0, 1e-45, 3e38, torch.inf, -torch.inf]
UNARY = "log log2 log10 log1p expm1 exp2 sin cos tan asin acos atan sinh cosh asinh acosh atanh"


def values(count=4000):
    spread = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32).view(torch.float32)
    ordinary = torch.randn(count) * 10.0 ** torch.randint(-2, 4, (count,))
    return torch.cat([spread * 1, ordinary, torch.tensor([*SPECIAL, torch.nan])])


def pairs():
    special = torch.cartesian_prod(*[torch.tensor([*SPECIAL, torch.nan])] * 2)
    a, b = values(), values()
    whole = torch.randint(-9, 9, a.shape).float()
    return torch.cat([a, a, special[:, 0]]), torch.cat([b, whole, special[:, 1]])


def assert_precise(names, inputs, target):
    def model(*operands):
        return [getattr(torch, name)(*operands) for name in names]

    results = qcompile.compile(model, inputs, target)(*inputs)
    precise = model(*(x.double() for x in inputs))
    for name, ours, theirs in zip(names, results, precise, strict=True):
        pair = ({name: x.float()} for x in (ours, theirs))
        torch.testing.assert_close(*pair, rtol=1e-6, atol=1e-44, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("target", [NATIVE_TARGETS[0], "generic", "cuda-sim"])
def test_functions_are_precise_everywhere(target):
    assert_precise(UNARY.split(), (values(),), target)
    assert_precise(["pow", "atan2", "hypot"], pairs(), target)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_remainders_and_signs_have_eagers_values(target):
    def model(a, b):
        return a.fmod(b), a % b, a // b, a.sign(), a.copysign(b), a.fmax(b), a.round(decimals=2)

    a, b = pairs()
    # Where the quotient overflows, eager's vector code gives NaN and its scalar code does not.
    kept = ~((a / b).isinf() & (b != 0) & a.isfinite())
    inputs = a[kept], b[kept]
    ours = qcompile.compile(model, inputs, target)(*inputs)
    torch.testing.assert_close(ours, model(*inputs), rtol=0, atol=0, equal_nan=True)


def test_whole_logarithms_and_powers_are_exact():
    def model(n):
        return (2**n).log2(), (10**n).log10(), 3**n, (2**n).log()

    n = torch.arange(11.0)
    assert_same(qcompile.compile(model, (n,))(n), tuple(x.float() for x in model(n.double())))


def test_they_run_in_vectors():
    x = torch.rand(4096)
    compiled = qcompile.compile(lambda x: x.log() + x.pow(x) + x.expm1() + x.atan(), (x,))
    assert "vector runs" in schedule_of(compiled)
    assert not any(name in compiled.entry.program.library for name in (b"logf", b"powf", b"atan2f"))


def test_integers_divide_by_tensors_and_rise_to_any_power():
    def model(a, b):
        return a // b, a % b, a.fmod(b), a**b, a**5

    a, b = torch.cartesian_prod(torch.arange(-5, 6), torch.tensor([-3, -2, -1, 1, 2, 7])).T.clone()
    compiled = qcompile.compile(model, (a, b))
    assert_same(compiled(a, b), model(a, b))
    with pytest.raises(qcompile.InputError, match="divided by zero"):
        compiled(a, b - 1)
