"""What the compiler makes, and what an artifact holds. It never changes, so anyone may share it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from qcompile.errors import ArtifactError, UnsupportedError
from qcompile.report import Report
from qcompile.runtime.program import Program
from qcompile.runtime.weights import shared_in_process
from qcompile.signature import Signature

MAIN, ENCODER = "main", "encoder"


class Build(NamedTuple):
    """A graph's code and weights for one target."""

    program: Program
    report: Report


@dataclass(frozen=True)
class Entry:
    """One function. It has a build for each target, best first."""

    signature: Signature
    builds: tuple[Build, ...]

    @cached_property
    def _chosen(self) -> Build:
        """The first that this machine runs, or else the last, which asks the least."""
        runnable = (x for x in self.builds if not x.program.target.missing_here())
        return next(runnable, self.builds[-1])

    @property
    def program(self) -> Program:
        return self._chosen.program

    @property
    def report(self) -> Report:
        return self._chosen.report

    def require_runnable(self) -> None:
        targets = [x.program.target for x in self.builds]
        if len(targets) > 1 and self.program.target.missing_here():
            lacks = (f"{x.name} needs {x.missing_here()[0]}" for x in targets)
            raise ArtifactError(f"this CPU runs none of the model's targets: {'; '.join(lacks)}")


@dataclass(frozen=True)
class Executable:
    """Named entry points. The first is the one that `qcompile.load` and `qcompile.h` call.

    They all declare the same state, which whoever calls them owns.
    """

    entries: Mapping[str, Entry]
    # Those of the model's source files, which an artifact leaves out of its messages.
    source_folders: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        object.__setattr__(self, "entries", MappingProxyType(dict(self.entries)))
        if len({entry.signature.state for entry in self.entries.values()}) > 1:
            raise UnsupportedError("the entry points of one model must change the same buffers")

    @classmethod
    def of(cls, signature: Signature, builds: Iterable[Build]) -> Executable:
        return cls({MAIN: Entry(signature, tuple(builds))})

    @property
    def first(self) -> Entry:
        return next(iter(self.entries.values()))

    def sharing_weights(self) -> Executable:
        """Its entries, and other executables made by this call, hold equal weights once."""

        def shared(entry: Entry) -> Entry:
            builds = (Build(shared_in_process(x.program), x.report) for x in entry.builds)
            return replace(entry, builds=tuple(builds))

        return replace(self, entries={name: shared(x) for name, x in self.entries.items()})
