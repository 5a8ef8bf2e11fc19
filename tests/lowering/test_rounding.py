"""The cheaper forms of dividing and rounding give the codes of the plain ones."""

import numpy as np
import onnx
import pytest
import torch

import qcompile
from tests.lowering.cpu.machine_code import assembly
from tests.support.graphs import dq, q
from tests.support.routes import NATIVE_TARGETS

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 3e38, -3e38, 1e-45, 1e-30]


def quantizer(scale=None):
    constant = "" if scale is None else f", float scale = {{{scale}}}"
    return onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 19]>
        graph (float[4096] x{", float scale" * (scale is None)}) => (uint8[4096] y)
        <uint8 zero = {{100}}{constant}> {{ y = QuantizeLinear(x, scale, zero) }}"""
    )


def beside_ties(scale):
    ties = ((np.arange(-110, 170) + 0.5) * scale).astype(np.float32)
    near = (ties.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    return np.resize(np.concatenate([near.ravel(), np.float32(SPECIAL)]), 4096)


@pytest.mark.parametrize("target", NATIVE_TARGETS)
def test_a_quantize_divides_exactly_by_any_scale(target):
    compiled, random = qcompile.compile(quantizer(), None, target), np.random.default_rng(0)
    odd = [0.0, np.inf, np.nan, -0.3, 1e-42, 1e-20, 1e20, 3e38, 1.9999999]
    for scale in np.float32([*odd, *np.exp(random.uniform(-30, 30, 300))]):
        with np.errstate(all="ignore"):
            x = beside_ties(scale)
            expected = np.nan_to_num(np.rint(x / scale) + 100, nan=0).clip(0, 255)
        assert np.array_equal(compiled(x, np.array(scale)), expected), scale


def test_a_known_scale_needs_no_division():
    assert "vdivps" not in assembly(quantizer(0.0123))
    assert "vdivps" in assembly(quantizer(1e-20))


def test_codes_that_one_kernel_makes_and_reads_stay_floats():
    def model(x, y):
        return dq(q(dq(x, 0.25, 3) + dq(y, 0.5, 7), 0.5, 40), 0.5, 40) * dq(y, 0.5, 7)

    x, y = torch.cartesian_prod(*[torch.arange(256, dtype=torch.uint8)] * 2).T.contiguous()
    assert "vpackuswb" not in assembly(model, (x, y))
    for target in NATIVE_TARGETS:
        assert torch.equal(qcompile.compile(model, (x, y), target)(x, y), model(x, y))
