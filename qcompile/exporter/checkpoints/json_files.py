"""A checkpoint's files of settings."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from qcompile.errors import InputError
from qcompile.exporter.checkpoints.blame import reading

_MOST_JSON_BYTES = 1 << 28


def read_json(file: Path) -> Any:
    with reading(file):
        if file.stat().st_size > _MOST_JSON_BYTES:
            raise InputError(f"it has more than {_MOST_JSON_BYTES:,} bytes")
        return json.loads(file.read_bytes())
