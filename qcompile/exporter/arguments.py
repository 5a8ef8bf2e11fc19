"""Keeps translators from ignoring an argument by accident."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def unread_parameters(translator: Callable[..., Any]) -> frozenset[str]:
    """Those after the first that its code never reads."""
    code = translator.__code__
    loads = (x.argval for x in dis.get_instructions(code) if "LOAD_FAST" in x.opname)
    read = {name for each in loads for name in (each if isinstance(each, tuple) else [each])}
    return (
        frozenset(list(inspect.signature(translator).parameters)[1:]) - read - set(code.co_cellvars)
    )
