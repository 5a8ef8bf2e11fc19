"""The files beside an ONNX language model: its settings and its tokenizer."""

from __future__ import annotations

from typing import Any, NamedTuple

from qcompile.exporter.checkpoints.blame import reading
from qcompile.exporter.checkpoints.json_files import read_json
from qcompile.exporter.checkpoints.sources import Checkpoint
from qcompile.runtime.generation.settings import MODEL_DEFAULTS, settings_of

_LENGTH_NAMES = "context_length", "max_position_embeddings", "n_positions"


class Described(NamedTuple):
    length: int | None
    defaults: tuple[tuple[str, Any], ...]
    tokenizer: Any


def described(checkpoint: Checkpoint) -> Described:
    """Optimum writes transformers' own files, and GenAI's builder one of its own."""
    files, found = {x.name: x for x in checkpoint.files}, dict[str, Any]()
    for name in "config.json", "genai_config.json", "generation_config.json":
        if name in files:
            with reading(files[name]):
                own = read_json(files[name])
                found |= own["model"] | own.get("search", {}) if name.startswith("genai") else own
    with reading(checkpoint.path):
        stated = ((name, found.get(name)) for name in MODEL_DEFAULTS)
        defaults = {
            name: tuple(x) if isinstance(x, list) else x for name, x in stated if x is not None
        }
        settings_of({}, defaults, 0)  # checks them
        length = next((int(found[x]) for x in _LENGTH_NAMES if found.get(x)), None)
        tokenizer = None
        if "tokenizer.json" in files:
            from transformers import PreTrainedTokenizerFast

            tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint.path)
    return Described(length, tuple(defaults.items()), tokenizer)
