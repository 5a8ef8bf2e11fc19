"""Runs an ONNX model, and compiles a variant for each call that its general build refuses."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

from qcompile.errors import Error, InputError, UnsupportedError, VaryingInputError
from qcompile.host.forks import BuildLock
from qcompile.runtime.memory import Array
from qcompile.runtime.model import CompiledModel
from qcompile.session.appending import Appending
from qcompile.session.feeds import Feeds
from qcompile.session.models import Models, call, call_again, is_about_sizes
from qcompile.session.recipes import Recipe, recipe_for
from qcompile.session.source import Source
from qcompile.signature import Header

MOST_VARIANTS = 16
_MOST_REFUSALS = 256


class Specialising(Models):
    header: Header

    def __init__(self, model: Path | bytes, threads: int) -> None:
        self._threads, self._lock = threads, BuildLock()
        self._variants: OrderedDict[Recipe, CompiledModel] = OrderedDict()
        # These are kept too, since finding one again would take a translation.
        self._refusals: OrderedDict[Recipe, Error] = OrderedDict()
        self._general: CompiledModel | None = None
        self._has_tried_general = False
        self._needed = VaryingInputError()  # what every variant must fix
        with self._lock.held():
            self._source = Source(model)
            self.header = self._source.header
            self._appending: Appending | None = None
            if self.header.caches:
                with suppress(InputError, UnsupportedError):
                    self._appending = Appending(
                        self._built(Recipe(appends=True), None), self.header
                    )
            if self._appending is None:
                self._build_general()
        self.signature = self._general.entry.signature if self._general else None

    def _build_general(self) -> None:
        if all(x.shape is not None or not x.dtype for x in self.header.inputs):
            try:
                self._general = self._built(Recipe(), None)
            except VaryingInputError as error:
                self._needed = copy(error)
        self._has_tried_general = True

    def run_quickly(self, given: Mapping[str, Any]) -> list[Array] | None:
        if self._appending:
            return self._appending.run(given)
        return call_again(self._general, given) if self._general else None

    def run(self, feeds: Feeds) -> list[Array]:
        if not self._has_tried_general:
            with self._lock.held():
                if not self._has_tried_general:
                    self._build_general()
        refusals: list[Error] = []
        for model in self._candidates(feeds):
            if isinstance(model, Error):
                refusals.append(model)
                continue
            try:
                return call(model, feeds)
            except InputError as error:
                if not is_about_sizes(error, model, feeds):
                    raise
                refusals.append(error)
        # The most general build words a wrong call best.
        raise copy(next((x for x in refusals if isinstance(x, InputError)), refusals[-1]))

    def _candidates(self, feeds: Feeds) -> Iterator[CompiledModel | Error]:
        """From the one that serves the most calls to the one that serves the fewest."""
        if self._general and len(feeds) == len(self.header.inputs):
            yield self._general
        values, sizes = set(self._needed.values), set(self._needed.sizes)
        every = {(name, axis) for name, x in feeds.items() for axis in range(x.ndim)}
        while True:
            found = self._variant(recipe_for(self.header, feeds, values, sizes), feeds)
            yield found
            fixed = len(values) + len(sizes)
            if isinstance(found, VaryingInputError):
                values |= found.values
                sizes |= found.sizes
            if len(values) + len(sizes) == fixed:
                if sizes >= every:
                    return
                sizes |= every

    def _variant(self, recipe: Recipe, feeds: Feeds) -> CompiledModel | Error:
        """Only a call that needs a new build waits for another's."""
        if found := self._known(recipe):
            return found
        with self._lock.held():
            if found := self._known(recipe):
                return found
            try:
                found = self._variants[recipe] = self._built(recipe, feeds)
            except (InputError, UnsupportedError) as error:
                found = self._refusals[recipe] = copy(error)  # without the frames that it holds
            for kept, most in ((self._variants, MOST_VARIANTS), (self._refusals, _MOST_REFUSALS)):
                if len(kept) > most:
                    kept.popitem(last=False)
            return found

    def _known(self, recipe: Recipe) -> CompiledModel | Error | None:
        with suppress(KeyError):
            self._variants.move_to_end(recipe)
            return self._variants[recipe]
        return self._refusals.get(recipe)

    def _built(self, recipe: Recipe, feeds: Feeds | None) -> CompiledModel:
        model = self._source.compiled(recipe, feeds)
        if self.header.caches:  # its builds have the same weights
            model = CompiledModel(model.executable.sharing_weights(), model.state)
        model.runner.threads = self._threads
        return model
