"""Native quantized tensors as codes, scale and zero point, for callers without PyTorch."""

import numpy as np
import pytest
import torch

import qcompile
from qcompile.cli import main
from tests.support.graphs import native
from tests.support.processes import run_without_compiler


def model(x):
    return x[[1, 0]].repeat(1, 2), x.dequantize()


def parts(x):
    return x.int_repr().numpy(), x.q_scale(), x.q_zero_point()


@pytest.fixture(scope="module")
def compiled():
    return qcompile.compile(model, (native(2, 9),))


def test_from_python_a_session_and_the_command_line(compiled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled.save("m.qcm")
    x = torch.quantize_per_tensor(torch.rand(2, 9), 0.007, 40, torch.quint8)
    moved, real = model(x)
    np.savez("in.npz", **dict(zip(("x", "x.scale", "x.zero_point"), parts(x), strict=True)))
    script = """
import numpy as np, qcompile, qcompile.cli
given = dict(np.load("in.npz"))
moved, real = qcompile.load("m.qcm")(qcompile.QuantizedArray(*given.values()))
np.savez("python.npz", moved.codes, moved.scale, moved.zero_point, real)
session = qcompile.InferenceSession("m.qcm")
assert [x.name for x in session.get_inputs()] == list(given) and len(session.get_outputs()) == 4
np.savez("session.npz", *session.run(None, given))
assert not qcompile.cli.main("run m.qcm --inputs in.npz -o command.npz".split())
assert not qcompile.cli.main("bench m.qcm --seconds 0".split())
"""
    run_without_compiler(script)
    for name in "python", "session", "command":
        np.testing.assert_equal(
            list(np.load(f"{name}.npz").values()), [*parts(moved), real.numpy()]
        )
    assert not main(["run", "m.qcm", "--inputs", "in.npz"])


def test_each_channel_has_its_parameters():
    scales, zeros = torch.tensor([0.1, 0.2, 0.3]).double(), torch.tensor([1, 2, 3])
    x = torch.quantize_per_channel(torch.rand(2, 3), scales, zeros, 1, torch.qint8)
    compiled, codes = qcompile.compile(torch.dequantize, (x,)), x.int_repr().numpy()
    assert np.array_equal(compiled((codes, scales.numpy(), zeros.numpy())), x.dequantize())
    with pytest.raises(qcompile.InputError, match="each of its 3 channels"):
        compiled((codes, 0.1, 0))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (np.zeros((2, 9), "u1"), "QuantizedArray"),
        ((np.zeros((2, 9), "i1"), 0.1, 0), "dtype uint8"),
        ((np.zeros((2, 9), "u1"), "0.1", 0), r"x\.scale"),
        ((np.zeros((2, 9), "u1"), 0.1, 0.5), "one integer"),
        ((np.zeros((2, 9), "u1"), 0.1, 256), "fit in uint8"),
    ],
)
def test_wrong_parts_are_named(compiled, given, cause):
    with pytest.raises(qcompile.InputError, match=cause):
        compiled(given)


def test_a_call_that_needs_too_much_memory_says_so():
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    outer = qcompile.compile(lambda x: x[:, None] * x, (torch.ones(4),), dynamic_shapes=shapes)
    for x in np.ones(1 << 23, "f"), torch.ones(1 << 23):
        with pytest.raises(qcompile.Error, match="out of memory"):
            outer(x)
