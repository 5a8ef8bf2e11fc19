"""What LLVM makes of a model."""

from qcompile import api
from qcompile.dump import Dump
from qcompile.targets import find_target


def assembly(source, inputs=None):
    """For AVX2, whatever the host is."""
    api.lowered(api.capture(source, inputs), find_target("x86-avx2"), dump := Dump())
    return "".join(text for file, text in dump.files.items() if file.endswith(".s"))
