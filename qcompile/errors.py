"""The exceptions that qcompile raises."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Error(Exception):
    """Base of every qcompile error."""


class UnsupportedError(Error):
    """The model uses something that qcompile cannot compile."""


class VaryingInputError(UnsupportedError):
    """The model may compile once the `values` of these inputs, and these `sizes`, are fixed.

    A size is the name of an input, and an axis.
    """

    def __init__(
        self, message: str = "", values: Iterable[str] = (), sizes: Iterable[tuple[str, int]] = ()
    ) -> None:
        super().__init__(message)
        self.values, self.sizes = frozenset(values), frozenset(sizes)


class InputError(Error, ValueError):
    """An argument does not fit what the model was compiled for."""


class SizeError(InputError):
    """A call that other sizes would make right."""


class ArtifactError(Error):
    """Compiled code cannot be loaded or run on this machine."""


class ValidationError(Error):
    """A compiled model broke the accuracy contract. `validation` says how."""

    def __init__(self, message: str = "", validation: Any = None) -> None:
        super().__init__(message)
        self.validation = validation


@contextmanager
def naming_exhaustion() -> Iterator[None]:
    """Around a stage of compiling, which says what it ran out of. It also serves as a decorator."""
    try:
        yield
    except MemoryError as error:
        raise Error(f"out of memory while compiling the model. {error}".rstrip()) from None
    except RecursionError:
        raise UnsupportedError(
            "the model, or the code that compiles it, is nested too deeply for Python's limit of "
            f"{sys.getrecursionlimit():,} calls; sys.setrecursionlimit raises that"
        ) from None


def has_compiler() -> bool:
    """False where only the distribution `qcompile-runtime` is installed."""
    return Path(__file__).with_name("exporter").is_dir()


def needs_compiler(what: str, cause: ModuleNotFoundError | None = None) -> Error:
    """For an installation that has only the runtime, or lacks one of the compiler's packages."""
    if cause is not None and has_compiler():
        return Error(
            f"{what} needs the package {cause.name!r}, which is not installed. Install qcompile "
            "with its dependencies: `pip install .` in a clone."
        )
    return Error(
        f"{what} needs the compiler, but only qcompile-runtime is installed. Run "
        "`pip uninstall qcompile-runtime`, and then `pip install .` in a clone of qcompile."
    )
