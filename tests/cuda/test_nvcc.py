"""What nvcc makes of the kernels. None of this needs a GPU."""

import re

import huggingface_hub
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import qcompile
from qcompile.cli import main
from qcompile.runtime.format import artifact
from qcompile.runtime.model import CompiledModel
from tests.cuda.cubins import cuobjdump, machine_code, needs_nvcc
from tests.support import models
from tests.support.graphs import codes, dq, q

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")


def assert_no_spills(usage):
    stacks = re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    assert stacks and set(stacks) == {("0", "0")}


@pytest.mark.slow
@needs_nvcc
def test_the_instructions_are_the_intended_ones():
    matrix, filters = codes(512, 256, dtype=torch.int8), codes(64, 32, 3, 3, dtype=torch.int8)

    def model(x, image, i):
        return (
            q(F.linear(dq(x), dq(matrix, 0.01, 0))),
            q(F.conv2d(dq(image), dq(filters, 0.01, 0), padding=1)),
            q(dq(x)[i]),
            q(F.conv2d(dq(image)[:, :3], dq(filters[:4, :3], 0.01, 0))),
        )

    inputs = codes(4096, 256), codes(1, 32, 56, 56), torch.tensor([5, 1, 9])
    compiled = qcompile.compile(model, inputs, "cuda")
    files = cuobjdump(compiled, "-lelf", "-lptx")
    assert all(name in files for name in ("sm_80.cubin", "sm_90.cubin", "sm_80.ptx"))
    assert_no_spills(cuobjdump(compiled, "-res-usage"))
    for architecture in ("sm_80", "sm_90"):
        kernels = cuobjdump(compiled, "-sass", "-arch", architecture).split("Function : ")[1:]
        assert sum("IMMA" in text for text in kernels) == 2
        assert sum("IDP.4A" in text for text in kernels) == 1
    gather = cuobjdump(qcompile.compile(lambda x, i: q(dq(x)[i]), inputs[::2], "cuda"), "-sass")
    assert "LDG.E.128" in gather and "STG.E.128" in gather


@pytest.mark.slow
@needs_nvcc
def test_computed_floats_are_stored_whole_and_need_no_float64():
    def model(*xs):
        functions = torch.neg, torch.log, F.elu, torch.log1p, lambda x: x**x, torch.log10
        return [function(x) for function, x in zip(functions, xs, strict=True)]

    kernels = machine_code(qcompile.compile(model, tuple(torch.rand(6, 1 << 20)), "cuda"))
    assert len(kernels) == 12 and all(x.count(r"STG\.E\.128") for x in kernels)
    assert not any(x.count(r"D(ADD|MUL|FMA)|F2F\.F64") or x.spilled_bytes for x in kernels)


@pytest.mark.slow
@needs_nvcc
@torch.no_grad()
def test_resnet_50_compiles():
    x = torch.randn(1, 3, 224, 224)
    network = transformers.ResNetModel(transformers.ResNetConfig(return_dict=False))
    compiled = qcompile.compile(models.pt2e(network, (x,)), (x,), "cuda")
    assert sum("tensor cores" in kernel.schedule for kernel in compiled.report.kernels) == 53
    assert_no_spills(cuobjdump(compiled, "-res-usage"))


@pytest.mark.slow
@needs_nvcc
def test_minilm_compiles_from_the_command_line(tmp_path):
    source = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    assert main(["compile", source, "--target", "cuda", "-o", str(tmp_path / "m.qcm")]) == 0
    compiled = CompiledModel(*artifact.read(tmp_path / "m.qcm"))
    assert sum("tensor cores," in kernel.schedule for kernel in compiled.report.kernels) == 36
    qcompile.testing.assert_kernels(compiled, {"attention in tiles": 6})
    assert_no_spills(cuobjdump(compiled, "-res-usage"))


@pytest.mark.slow
@needs_nvcc
@no_gpu
def test_running_says_what_is_missing(tmp_path):
    compiled = qcompile.compile(torch.neg, (torch.ones(3),), "cuda")
    compiled.save(tmp_path / "m.qcm")
    for attempt in (
        lambda: compiled(torch.ones(3)),
        lambda: compiled(np.ones(3, np.float32)),
        lambda: qcompile.load(tmp_path / "m.qcm"),
    ):
        with pytest.raises(qcompile.ArtifactError, match=r"no NVIDIA driver|no GPU can be used"):
            attempt()


def test_compiling_says_that_nvcc_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(qcompile.Error, match="needs nvcc, which is missing"):
        qcompile.compile(torch.neg, (torch.ones(3),), "cuda")
