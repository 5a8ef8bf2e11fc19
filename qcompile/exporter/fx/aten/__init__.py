"""Translators for torch ops, one module a family. Importing this package registers them."""

from qcompile.exporter.fx.aten import (
    creation,
    elementwise,
    indexing,
    joining,
    quantization,
    resizing,
    shapes,
)

__all__ = ["creation", "elementwise", "indexing", "joining", "quantization", "resizing", "shapes"]
