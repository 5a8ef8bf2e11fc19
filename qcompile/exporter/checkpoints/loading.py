"""From a checkpoint's files to a model."""

from __future__ import annotations

from qcompile.errors import InputError
from qcompile.exporter.checkpoints.assembly import Loaded
from qcompile.exporter.checkpoints.blame import reading
from qcompile.exporter.checkpoints.sources import Checkpoint


def load(checkpoint: Checkpoint, activations: str | None) -> Loaded:
    if checkpoint.onnx:
        raise InputError(
            f"{str(checkpoint.onnx)!r} is an ONNX file, which has no model in transformers; give "
            "that file to compile_decoder, compile or validate"
        )
    if checkpoint.is_gguf:
        from qcompile.exporter.checkpoints.gguf_files.model import load as read
    else:
        from qcompile.exporter.checkpoints.folders.model import load as read
    with reading(checkpoint.path):
        return read(checkpoint, activations)
