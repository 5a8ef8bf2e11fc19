"""The one way in which tracing replaces what no mode or hook can intercept.

A replacement serves only the thread that traces, and the original is put back afterwards.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`owner` is an instance or a Python module. A class would affect all its instances."""
    own, original, tracer = vars(owner), getattr(owner, name), threading.get_ident()
    was_own, is_active = name in own, True

    def either(*args: Any, **kwargs: Any) -> Any:
        is_traced = is_active and threading.get_ident() == tracer
        return (replacement if is_traced else original)(*args, **kwargs)

    own[name] = either
    try:
        yield
    finally:
        is_active = False  # for whoever took a reference meanwhile
        if was_own:
            own[name] = original
        else:
            del own[name]


@contextmanager
def without_logged_failures() -> Iterator[None]:
    """PyTorch logs a stack for many an error that it also raises. Our own error says the cause."""
    thread = threading.get_ident()
    known = logging.root.manager.loggerDict.copy().items()
    loggers = [
        x for name, x in known if name.startswith("torch.") and isinstance(x, logging.Logger)
    ]

    def passes(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING or threading.get_ident() != thread

    for logger in loggers:
        logger.addFilter(passes)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(passes)
