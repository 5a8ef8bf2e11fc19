"""The `graph_snapshot` fixture. Until a test uses it, nothing else of qcompile is imported."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable
from itertools import count
from typing import Any

import pytest

_LONGEST_NAME = 80


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("qcompile").addoption(
        "--qcompile-update",
        action="store_true",
        help="write the graph snapshots that are new, differ or have an older format",
    )


def _file_name(test: str) -> str:
    """A checksum tells apart the names that a file system might not."""
    plain = re.sub(r"[^a-z0-9_]+", "-", test.lower()).strip("-")[:_LONGEST_NAME]
    return plain if plain == test else f"{plain}-{zlib.crc32(test.encode()):08x}"


@pytest.fixture
def graph_snapshot(request: pytest.FixtureRequest) -> Callable[[Any], None]:
    """Compares a compiled model's optimised graph with the text in `__snapshots__`."""
    from qcompile.testing import snapshots

    folder = request.path.parent / "__snapshots__" / request.path.stem
    name, calls = _file_name(request.node.nodeid.partition("::")[2]), count(1)

    def compare(compiled: Any) -> None:
        __tracebackhide__ = True
        suffix = "" if (number := next(calls)) == 1 else f".{number}"
        update = request.config.getoption("--qcompile-update")
        snapshots.check(compiled, folder / f"{name}{suffix}.txt", update=update)

    return compare
