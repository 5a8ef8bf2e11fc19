"""What kernels are called, and the summary of where time goes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import qcompile
from qcompile.cli.summary import summarise
from qcompile.report import Kernel
from tests.support.graphs import codes, dq, q
from tests.support.onnx_graphs import model_of


def test_kernels_are_titled_and_multiplies_counted_before_and_after_saving(tmp_path):
    kernel, w, real = (
        codes(8, 4, 3, 3, dtype=torch.int8),
        codes(16, 8, dtype=torch.int8),
        torch.rand(5, 16),
    )

    def model(image):
        x = q(F.relu(F.conv2d(dq(image), dq(kernel, 0.01, 0))))
        x = q(F.layer_norm(dq(x).permute(0, 2, 3, 1).reshape(36, 8), (8,)))
        return F.linear(F.gelu(F.linear(dq(x), dq(w, 0.01, 0))), real).softmax(-1)

    qcompile.compile(model, (codes(1, 4, 8, 8),)).save(tmp_path / "m.qcm")
    kernels = qcompile.load(tmp_path / "m.qcm").report.kernels
    assert {"layer norm + quantize", "softmax"} <= {x.title for x in kernels}
    assert [(x.title, x.arithmetic, x.multiplies) for x in kernels if x.multiplies] == [
        ("convolution + quantize", "integer", 36 * 8 * 36),  # the quantize clamps for the ReLU
        ("matmul + gelu", "integer", 36 * 16 * 8),
        ("matmul", "float weights", 36 * 5 * 16),
    ]
    summary = summarise(kernels, [1.0] * len(kernels))
    assert summary.integer_share == pytest.approx(416 / 496)
    assert "Float weights" in [x.group.name for x in summary.advice]


def test_the_general_integer_route_is_pointed_out():
    text = "(uint8[4,32] a) => (int32[4,32] y) { y = MatMulInteger(a, w) }"
    source = model_of(text, w=np.full((32, 32), -128, np.int8))
    kernels = qcompile.compile(source, target="generic").report.kernels
    advice = summarise(kernels, [1.0] * len(kernels)).advice
    assert "Integers widened to 16 bits" in [x.group.name for x in advice]


def test_a_stacks_blocks_count_as_one_module_and_old_kernels_keep_their_names():
    places = ["node '/net/layer.0/fc/MatMul'", "net.layer.11.fc", "net.head\x1b"]
    summary = summarise([Kernel("mat_mul", "", "", place) for place in places], [1.0, 2.0, 1.0])
    assert [(x.name, x.share) for x in summary.modules][:1] == [("net.layer.*.fc", 0.75)]
    assert [x.name for x in summary.kinds] == ["mat_mul"] and summary.integer_share is None
    assert "\x1b" not in str(summary)


def test_an_onnx_nodes_module_is_read_from_pytorchs_notes():
    text = "(float[4,8] a) => (float[4,8] y) { b = MatMul(a, w)  y = MatMul(b, w) }"
    source = model_of(text, w=np.eye(8, dtype=np.float32))
    scopes = "['', 'net', 'net.blocks.3', 'linear_7']"
    source.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    source.graph.node[1].name = "MatMul_12"
    kernels = qcompile.compile(source).report.kernels
    modules = summarise(kernels, [1.0] * len(kernels)).modules
    assert {x.name for x in modules} == {"net.blocks.*", "MatMul_12"}
