"""Inductor, ONNX Runtime and OpenVINO, on as many threads as torch has, without their telemetry."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.timing import Call

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def with_inductor(model: Callable[..., Any], inputs: Sequence[Any]) -> Call:
    # Importing the quantizer registers Inductor's int8 fusions.
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer  # noqa: F401

    torch.compiler.reset()
    with torch._inductor.config.patch({"freezing": True}):
        optimized = torch.compile(model, dynamic=False)
        optimized(*inputs)
    return lambda: optimized(*inputs)


def with_onnxruntime(model: bytes, arrays: Sequence[np.ndarray]) -> Call:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(model, settings)
    named = {entry.name: array for entry, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, named)[0]


def with_openvino(model: bytes, arrays: Sequence[np.ndarray]) -> Call:
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
    # Left to itself, it runs float32 layers in bfloat16 where the processor can.
    core.set_property("CPU", {**settings, "INFERENCE_PRECISION_HINT": "f32"})
    request = core.compile_model(core.read_model(model), "CPU").create_infer_request()
    return lambda: request.infer(list(arrays), share_inputs=True, share_outputs=True)[0]
