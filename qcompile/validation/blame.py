"""Turns whatever a user's model raises into one error that says which model it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from qcompile.errors import ArtifactError, Error, InputError
from qcompile.report import printable

COMPILED, REFERENCE, FLOAT_MODEL = "the compiled model", "the reference", "float_model"
_LONGEST = 400


def first_line(error: BaseException) -> str:
    return printable(str(error).strip().partition("\n")[0][:_LONGEST])


@contextmanager
def blaming(who: str, failure: str = "does not run on these inputs") -> Iterator[None]:
    try:
        yield
    except (MemoryError, ArtifactError):
        raise
    except Exception as error:
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        raise InputError(f"{who} {failure}: {kind}{first_line(error)}") from error
