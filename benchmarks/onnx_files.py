"""Quantized ONNX files beside ONNX Runtime and OpenVINO: prints a table in docs/benchmarks.md."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download

import qcompile
from benchmarks import networks, rivals
from benchmarks.timing import chosen_rows, print_row, side_by_side

Arrays = list[np.ndarray]
FOLDER = tempfile.TemporaryDirectory()


def in_qdq_form(name: str, *, reduce_range: bool = False) -> tuple[Path, Arrays]:
    from onnxruntime import quantization

    (model, batches), bits = networks.NETWORKS[name](), 7 if reduce_range else 8
    plain, path = (Path(FOLDER.name) / f"{name}{suffix}.onnx" for suffix in ("", f"-{bits}"))
    names = [f"x{at}" for at in range(len(batches[0]))]
    feeds = [dict(zip(names, map(torch.Tensor.numpy, x), strict=True)) for x in batches]
    torch.onnx.export(
        model, batches[0], plain, input_names=names, external_data=False, verbose=False
    )

    class Reader(quantization.CalibrationDataReader):
        remaining: Iterator[dict[str, np.ndarray]] = iter(feeds)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.remaining, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        plain, path, Reader(), per_channel=True, reduce_range=reduce_range, activation_type=unsigned
    )
    return path, list(feeds[0].values())


def published_minilm(batch: int, length: int) -> tuple[Path, Arrays]:
    ids = networks.minilm(length)[1][0][0].numpy()
    ids = np.resize(ids, (batch, length))
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    return Path(path), [ids, np.ones_like(ids), np.zeros_like(ids)]


FILES: dict[str, Callable[[], tuple[Path, Arrays]]] = {
    **{name: partial(in_qdq_form, name) for name in ("resnet50", "mobilenetv2")},
    **{
        f"minilm-{b}x{n}": partial(published_minilm, b, n)
        for b, n in ((1, 5), (1, 16), (1, 128), (1, 400), (8, 50))
    },
}


@cache
def artifact_of(path: Path) -> Path:
    """Compiled once, with no example."""
    artifact = Path(FOLDER.name) / f"{path.stem}.qcm"
    qcompile.compile(path).save(artifact)
    return artifact


def measure(name: str) -> None:
    path, arrays = FILES[name]()
    artifact, source = artifact_of(path), path.read_bytes()
    start = time.perf_counter()
    model = qcompile.load(artifact)
    loading = (time.perf_counter() - start) * 1e3
    peers = {
        "ort": rivals.with_onnxruntime(source, arrays),
        "openvino": rivals.with_openvino(source, arrays),
    }
    times = side_by_side({"qcompile": partial(model, *arrays), **peers}, seconds=0.2)
    speedup = min(times[peer] for peer in peers) / times["qcompile"]
    print_row(
        [name, *times.values(), speedup, artifact.stat().st_size / 1e6, len(source) / 1e6, loading]
    )


def main() -> None:
    names = chosen_rows(__doc__, FILES)
    print_row(
        [
            "File",
            "qcompile",
            "ONNX Runtime",
            "OpenVINO",
            "x faster peer",
            "Artifact, MB",
            "ONNX, MB",
            "Load, ms",
        ],
        header=True,
    )
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
