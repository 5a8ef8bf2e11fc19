"""Writes supported-ops.md from the exporters' tables."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from qcompile.exporter.fx import aten, registry  # noqa: F401
from qcompile.exporter.fx.native import module_ops
from qcompile.exporter.onnx import operators  # noqa: F401
from qcompile.exporter.onnx.registry import MICROSOFT, TRANSLATORS

PAGE = Path(__file__).with_name("supported-ops.md")
_INTRODUCTION = """\
# Supported ops

`./run docs/supported_ops.py` generates this page. [Ops](ops.md) gives their limits. Any other op
compiles if PyTorch decomposes it, or ONNX defines it, in terms of these.
"""


def _section(title: str, names: Iterable[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in sorted(set(names), key=lambda x: (x.strip("_"), x)))
    return f"## {title}\n\n{textwrap.fill(listed, 100, break_on_hyphens=False)}\n"


def _in(namespace: str, table: Iterable[str]) -> list[str]:
    pairs = (name.partition(".")[0].split("::") for name in table)
    return [name for space, name in pairs if space == namespace]


def text() -> str:
    sections = {
        "ATen": _in("aten", registry.TRANSLATORS),
        "PT2E's `quantized_decomposed`": _in("quantized_decomposed", registry.TRANSLATORS),
        "ATen, on native quantized tensors": [
            *_in("aten", registry.NATIVE_TRANSLATORS),
            *module_ops.ACTIVATIONS,
        ],
        "Native modules' `torch.ops.quantized`": module_ops.MODULE_OPS,
        "ONNX": [name for domain, name in TRANSLATORS if not domain],
        f"ONNX, `{MICROSOFT}`": [name for domain, name in TRANSLATORS if domain == MICROSOFT],
    }
    return "\n".join([_INTRODUCTION, *(_section(*pair) for pair in sections.items())])


if __name__ == "__main__":
    PAGE.write_text(text())
