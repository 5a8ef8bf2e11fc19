"""The compiler's intermediate forms, as text files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from qcompile.errors import InputError
from qcompile.files import refuse_replacing, replacing
from qcompile.ir.graph import Graph
from qcompile.ir.printer import graph_text
from qcompile.report import Kernel, format_table

_OWN_FILES = re.compile(r"graph-\d\d-[a-z-]+\.txt|function-\d+\.(tir|s|cu)")


class Dump:
    """No file name comes from the model."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def add_graph(self, name: str, graph: Graph) -> None:
        self.files[f"graph-{len(self.files):02}-{name}.txt"] = graph_text(graph)

    def add_function(self, number: int, suffix: str, text: str) -> None:
        self.files[f"function-{number}.{suffix}"] = text

    def add_index(self, kernels: Sequence[Kernel], numbers: Sequence[Sequence[int]]) -> None:
        rows = [
            (", ".join(map(str, functions)), x.name, x.place, x.result, x.schedule)
            for x, functions in zip(kernels, numbers, strict=True)
        ]
        self.files["kernels.txt"] = format_table(
            ("functions", "kernel", "layer", "result", "schedule"), rows
        )

    def write(self, folder: Path) -> None:
        """Replaces an earlier dump in the folder, and leaves other files alone."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            earlier = [path for path in folder.iterdir() if _OWN_FILES.fullmatch(path.name)]
            for path in (*earlier, *(folder / name for name in self.files)):
                refuse_replacing(path)
            for path in earlier:
                path.unlink()
        except OSError as error:
            raise InputError(
                f"cannot write to the folder {str(folder)!r}: {error.strerror}"
            ) from None
        for name, text in self.files.items():
            with replacing(folder / name) as file:
                file.write(f"{text.rstrip()}\n".encode())
