"""The `qcompile` command."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence

from qcompile.cli import commands
from qcompile.cli.options import make_parser
from qcompile.errors import ArtifactError, Error, InputError, UnsupportedError, needs_compiler
from qcompile.files import sparing_what_is_read
from qcompile.report import printable

_EXIT_CODES = {InputError: 2, IndexError: 2, UnsupportedError: 3, ArtifactError: 4}
_OTHER_FAILURE, _INTERRUPTED = 5, 130
_NOISY_AT_IMPORT = ("torchao", "torch.utils._pytree")  # about GPUs and deprecations


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    try:
        outcome = _outcome(options)
        if shown := json.dumps(outcome.data) if options.json else outcome.text:
            print(shown, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (Error, IndexError, MemoryError) as error:
        if options.json:
            print(json.dumps({"error": type(error).__name__, "message": str(error)}))
        lines = map(printable, str(error).splitlines())
        print("qcompile: error:", "\n".join(lines), file=sys.stderr)
        return next(
            (x for kind, x in _EXIT_CODES.items() if isinstance(error, kind)), _OTHER_FAILURE
        )
    return outcome.status


def _outcome(options: argparse.Namespace) -> commands.Outcome:
    if hasattr(sys.stdout, "reconfigure"):  # a model's names need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    for name in _NOISY_AT_IMPORT:
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with sparing_what_is_read():
            return commands.COMMANDS[options.command](options)
    except ModuleNotFoundError as error:
        raise needs_compiler("this", error) from None
