"""What a session runs: one stored model, or the builds of an ONNX file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qcompile.errors import InputError, SizeError
from qcompile.runtime.calls import flat
from qcompile.runtime.format.artifact import Contents
from qcompile.runtime.memory import Array
from qcompile.runtime.model import CompiledModel
from qcompile.session.feeds import Feeds
from qcompile.signature import Header, Signature


class Models(ABC):
    header: Header | None
    signature: Signature | None  # None where nothing can be built before the first call

    @abstractmethod
    def run(self, feeds: Feeds) -> list[Array]:
        """All the outputs."""

    @abstractmethod
    def run_quickly(self, given: Mapping[str, Any]) -> list[Array] | None:
        """The same, for the calls that have a shorter way. The feeds have not been checked."""


def _listed(result: Any) -> list[Array]:
    return list(result) if isinstance(result, tuple) else [result]


def call(model: CompiledModel, feeds: Feeds) -> list[Array]:
    """For a model from ONNX, whose inputs and results do not nest."""
    return _listed(model(*map(feeds.__getitem__, model.entry.signature.names)))


def call_again(model: CompiledModel, given: Mapping[str, Any]) -> list[Array] | None:
    """The same, if the feeds are just like some that the session has checked and given it."""
    names = model.entry.signature.names
    if type(given) is not dict or len(given) != len(names):
        return None
    shortcut = model.shortcut_for(inputs := tuple(map(given.get, names)))
    try:
        return shortcut and _listed(shortcut.call(*inputs))
    except SizeError:  # in a branch that the earlier call did not take
        return None


def is_about_sizes(error: InputError, model: CompiledModel, feeds: Feeds) -> bool:
    inputs = tuple(map(feeds.__getitem__, model.entry.signature.names))
    return isinstance(error, SizeError) or not model.takes(inputs)


class Stored(Models):
    def __init__(self, contents: Contents, threads: int) -> None:
        self.signature = contents.executable.first.signature
        header = self.signature.header
        if self.signature.decoding:
            raise InputError("this .qcm file holds a decoder; open it with qcompile.load")
        self.header = header and replace(header, defaults=())  # those were compiled in
        self._model = CompiledModel(*contents)
        self._model.runner.threads = threads

    def run(self, feeds: Feeds) -> list[Array]:
        if self._model.entry.signature.source == "torch":
            return self._run_nested(feeds)
        try:
            return call(self._model, feeds)
        except InputError as error:
            if not is_about_sizes(error, self._model, feeds):
                raise
            shapes = {name: list(x.shape) for name, x in feeds.items()}
            raise InputError(
                f"{error}. A .qcm file cannot be specialised for the shapes {shapes}. Open the "
                ".onnx file instead, or compile it again: with wider bounds, with different "
                "names for dimensions that differ, or with --dim NAME=1 for one that broadcasts."
            ) from None

    def run_quickly(self, given: Mapping[str, Any]) -> list[Array] | None:
        is_flat = self._model.entry.signature.source != "torch"
        return call_again(self._model, given) if is_flat else None

    def _run_nested(self, feeds: Feeds) -> list[Array]:
        signature = self._model.entry.signature
        return flat.results(signature, self._model(*flat.arguments(signature, feeds.values())))
