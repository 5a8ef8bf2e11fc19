"""`qcompile.load`."""

from __future__ import annotations

import os
from typing import Any

from qcompile.runtime.decoder import Decoder
from qcompile.runtime.format import artifact
from qcompile.runtime.model import CompiledModel


def load(path: str | os.PathLike[str], *, mapped: bool = False) -> Any:
    """Opens a `.qcm` file: a decoder if it was saved from one, and else a compiled model.

    It holds native code, so trust it as you would a shared library. With `mapped`, processes share
    the file's weights instead of copying them, and nothing may write into the file meanwhile.
    """
    model = CompiledModel(*artifact.read(path, mapped=mapped))
    model.load_code()
    return Decoder(model) if model.entry.signature.decoding else model
