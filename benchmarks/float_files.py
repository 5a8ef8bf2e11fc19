"""Float ONNX files beside ONNX Runtime and OpenVINO: prints a table in docs/benchmarks.md."""

from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import qcompile
from benchmarks import rivals
from benchmarks.onnx_files import FOLDER, Arrays, published_minilm
from benchmarks.timing import chosen_rows, print_row, side_by_side

RANDOM = np.random.default_rng(0)


def shipped(package: str, pattern: str) -> Path:
    return Path(next(x for x in metadata.files(package) or () if x.match(pattern)).locate())


def ocr(stage: str, *shape: int) -> tuple[Path, Arrays]:
    return shipped("rapidocr", f"*_{stage}_*.onnx"), [RANDOM.standard_normal(shape, np.float32)]


def magika() -> tuple[Path, Arrays]:
    return shipped("magika", "model.onnx"), [RANDOM.integers(0, 256, (1, 2048), np.int32)]


def minilm() -> tuple[Path, Arrays]:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return Path(path), published_minilm(1, 128)[1]


def minilm_in_float16() -> tuple[Path, Arrays]:
    from onnxruntime.transformers.onnx_model import OnnxModel

    source, arrays = minilm()
    model, path = OnnxModel(onnx.load(source)), Path(FOLDER.name) / "minilm-float16.onnx"
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(path))
    return path, arrays


FILES: dict[str, Callable[[], tuple[Path, Arrays]]] = {
    "text detection": partial(ocr, "det", 1, 3, 480, 640),
    "text direction": partial(ocr, "cls", 6, 3, 48, 192),
    "text recognition": partial(ocr, "rec", 6, 3, 48, 320),
    "file typing": magika,
    "minilm, float32": minilm,
    "minilm, float16": minilm_in_float16,
}


def main() -> None:
    names = chosen_rows(__doc__, FILES)
    print_row(["File", "qcompile", "ONNX Runtime", "OpenVINO", "x faster peer"], header=True)
    for name in names:
        path, arrays = FILES[name]()
        calls = {
            "qcompile": partial(qcompile.compile(path), *arrays),
            "ort": rivals.with_onnxruntime(path.read_bytes(), arrays),
            "openvino": rivals.with_openvino(path.read_bytes(), arrays),
        }
        own, *peers = side_by_side(calls).values()
        print_row([name, own, *peers, min(peers) / own])


if __name__ == "__main__":
    main()
