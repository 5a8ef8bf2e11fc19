import os
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from qcompile.ir import ops
from qcompile.ir.polynomial import Substitution, Symbol
from qcompile.lowering.kernels.fingerprints import Fingerprints, OpaqueError
from qcompile.lowering.kernels.lowerer import Lowerer
from tests.support.graphs import assert_same, codes, dq, q


@dataclass
class Network:
    """Each of its results is exact, whatever the kernels."""

    seed: int = 0
    scale: float = 0.0123
    zero: int = 3
    picked: int = 1

    def __post_init__(self):
        torch.manual_seed(self.seed)
        self.weight, self.offsets = codes(24, 40, dtype=torch.int8), torch.randn(5)

    def __call__(self, x, rows):
        sums = F.linear(dq(x, 0.5, self.zero), dq(self.weight, 0.25, 0))
        real = sums[rows] * self.scale
        return real, q(real.flip(1), self.scale * 900, self.zero), real + self.offsets[self.picked]


def inputs(count=9):
    return codes(count, 40), torch.tensor([0, 2, -1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def written(monkeypatch, tmp_path):
    monkeypatch.setenv("QCOMPILE_CACHE_DIR", str(tmp_path))
    kernels, write = [], Lowerer._write
    monkeypatch.setattr(Lowerer, "_write", lambda *args: kernels.append(args[1]) or write(*args))
    return kernels


def checked(model, **options):
    compiled = qcompile.compile(model, given := inputs(), **options)
    assert_same(compiled(*given), model(*given))
    return compiled


@pytest.mark.parametrize("target", ["cpu", "generic"])
def test_other_weights_and_scales_need_no_new_code(written, target):
    first = checked(Network(picked=slice(0, 1)), target=target)
    count, other = len(written), Network(seed=1, scale=0.0371, picked=slice(0, 1))
    other.offsets = Network().offsets
    second = checked(other, target=target)
    assert len(written) == count > 0 and first.report.kernels == second.report.kernels
    with pytest.raises(IndexError, match="9"):
        second(inputs()[0], torch.tensor([0, 9, 1]))


@pytest.mark.parametrize("change", [{"zero": 4}, {"scale": 0.5}, {"picked": 2}])
def test_a_constant_in_the_code_makes_new_code_and_both_stay(written, change, tmp_path):
    models = Network(**change), Network(scale=0.25)
    for model in models:
        count = len(written)
        checked(model)
        assert len(written) > count
    for entry in tmp_path.glob("*.entry"):
        entry.unlink()
    count = len(written)
    for model in models:
        checked(model)
    assert len(written) == count


def test_a_damaged_kernel_is_written_again(written, tmp_path):
    checked(Network())
    count = len(written)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    checked(Network())
    assert len(written) == 2 * count


@pytest.mark.slow
def test_another_process_finds_them(written, tmp_path):
    shapes = ({0: Dim("rows", min=3)}, None)
    program = (
        "from tests.lowering.test_kept_kernels import *\n"
        "checked(Network(), dynamic_shapes=({0: Dim('rows', min=3)}, None))"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ)
    for entry in tmp_path.glob("*.entry"):
        entry.unlink()
    compiled = checked(model := Network(), dynamic_shapes=shapes)
    assert not written
    assert_same(compiled(*(larger := inputs(77))), model(*larger))


@settings(max_examples=25)
@given(
    st.builds(
        Network,
        st.integers(0, 3),
        st.sampled_from([0.0123, 0.77, 1.0, 0.5, 3e-30]),
        st.sampled_from([0, 3, 128]),
        st.integers(0, 1),
    ),
    st.sampled_from([None, Dim("rows", min=3), Dim("rows", min=3, max=12)]),
)
def test_models_that_share_a_cache_keep_their_results(folder, model, rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QCOMPILE_CACHE_DIR", str(folder))
        checked(model, dynamic_shapes=rows and ({0: rows}, None))


def test_a_fingerprint_covers_limits_typical_sizes_and_closures():
    def of(value, typical=8):
        return Fingerprints(Substitution({Symbol("n"): typical}))((value,))

    def adding(n):
        return lambda x: x + n

    size, bounded = Symbol("n").value, Symbol("n", 0, 9).value
    values = [
        *(ops.Iota(size), ops.Size(size), ops.Iota(bounded), ops.Iota(size + 1)),
        *(0.0, -0.0, 0, False, "0", ("a", "b"), ("ab",), {1}, {2}),
        *(adding(1), adding(2), partial(max, 1), partial(max, 2), partial(min, 1)),
    ]
    assert len({*map(of, values), of(values[0], 9)}) == len(values) + 1
    assert of(ops.Iota(Symbol("n").value)) == of(values[0]) and of(adding(1)) == of(adding(1))
    with pytest.raises(OpaqueError):
        of(object())
