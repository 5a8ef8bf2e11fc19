"""The exceptions that qcompile raises."""

from typing import Any


class Error(Exception):
    """Base of every qcompile error."""


class UnsupportedError(Error):
    """The model uses something that qcompile cannot compile."""


class InputError(Error, ValueError):
    """An argument does not fit what the model was compiled for."""

    _is_about_sizes = False


class ArtifactError(Error):
    """Compiled code cannot be loaded or run on this machine."""


class ValidationError(Error):
    """A compiled model broke the accuracy contract. `validation` says how."""

    def __init__(self, message: str = "", validation: Any = None) -> None:
        super().__init__(message)
        self.validation = validation


def size_error(message: str) -> InputError:
    """For a call that other sizes would make right."""
    error = InputError(message)
    error._is_about_sizes = True
    return error
