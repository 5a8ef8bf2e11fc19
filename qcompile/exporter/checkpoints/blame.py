"""Turns whatever a bad file causes into an error that names the file and the tensor."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from qcompile.errors import InputError, UnsupportedError
from qcompile.report import printable

_MOST_CHARACTERS = 600


@contextmanager
def reading(file: str | os.PathLike[str], tensor: str = "") -> Iterator[None]:
    """A file's numbers reach several libraries, each of which fails in its own way."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        if getattr(error, "names_file", False):
            raise
        place = f"the tensor {tensor!r} of " * bool(tensor) + repr(os.fspath(file))
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        kind = UnsupportedError if isinstance(error, UnsupportedError) else InputError
        named = kind(printable(f"cannot read {place}: {cause[:_MOST_CHARACTERS]}"))
        vars(named)["names_file"] = True
        raise named from error
