"""Calls that skip the checks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Shortcut(NamedTuple):
    """A call with all checks and sizes worked out, for tensors just like those of an earlier
    call.
    """

    inputs: int
    fits: Callable[..., bool]
    call: Callable[..., Any]
