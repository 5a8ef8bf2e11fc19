"""Checkpoints and language models. A start from the disk cache imports no compiler."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from typing import TYPE_CHECKING, Any

from qcompile import cache
from qcompile.errors import Error, InputError, has_compiler, needs_compiler
from qcompile.host.garbage import collecting_seldom
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.executable import MAIN
from qcompile.runtime.generation import text
from qcompile.runtime.model import CompiledModel
from qcompile.targets import Target, find_targets

if TYPE_CHECKING:
    from qcompile.exporter.checkpoints.sources import Checkpoint

ACTIVATIONS = ("float", "int8")
CACHE_DTYPES = ("float32", "bfloat16", "float16", "int8")
_READERS = (
    "gguf",
    "huggingface_hub",
    "jinja2",
    "safetensors",
    "tokenizers",
    "torchao",
    "transformers",
)


def from_pretrained(source: str | os.PathLike[str], activations: str | None = None) -> Any:
    """A transformers model whose quantized layers hold a checkpoint's own codes and scales.

    `source` is a `.gguf` file, a folder, a hub name, or `owner/name/file.gguf` on the hub.
    `activations` is "float", or "int8" to round each block of 32. None follows the format.
    """
    _require_choice("activations", activations, ACTIVATIONS)
    with needing_readers("qcompile.from_pretrained"):
        from qcompile.exporter.checkpoints import loading, sources

        return loading.load(sources.located(source), activations).model


@collecting_seldom()
def compile_decoder(
    causal_lm: Any,
    max_length: int | None = None,
    target: str | Sequence[str] = "cpu",
    activations: str | None = None,
    cache_dtype: str | None = None,
) -> Decoder:
    """Compiles a causal language model, with a cache of its own.

    It is a model from transformers, or a checkpoint as `from_pretrained` takes it.
    `max_length` is the most tokens that the cache holds: 2,048, unless the model takes fewer.
    The cache has the model's dtype unless you name one, and float16 for a GGUF file.
    """
    _require_choice("activations", activations, ACTIVATIONS)
    _require_choice("cache_dtype", cache_dtype, CACHE_DTYPES)
    with needing_readers("qcompile.compile_decoder"):
        from qcompile.exporter.checkpoints import sources

        targets = find_targets(target)
        if isinstance(causal_lm, str | os.PathLike):
            checkpoint = sources.located(causal_lm)
            cache_dtype = cache_dtype or ("float16" if checkpoint.is_gguf else None)
            return Decoder(
                _of_checkpoint(checkpoint, max_length, targets, activations, cache_dtype)
            )
        if activations is not None:
            raise InputError("activations is for a checkpoint; give it to from_pretrained")
        return Decoder(_step(causal_lm, max_length, targets, cache_dtype))


def _require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value is not None and (not isinstance(value, str) or value not in choices):
        raise InputError(f"{name} must be None or one of {list(choices)}, not {value!r}")


@contextmanager
def needing_readers(what: str) -> Iterator[None]:
    if not has_compiler():
        raise needs_compiler(what)
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _READERS:
            raise needs_compiler(what, error) from None
        raise Error(
            f"{what} needs the package {error.name!r} to read this checkpoint. Run "
            "`pip install '.[checkpoints]'` in a clone of qcompile."
        ) from None


def _step(
    model: Any,
    max_length: int | None,
    targets: Sequence[Target],
    cache_dtype: str | None,
    tokenizer: str | None = None,
) -> CompiledModel:
    """With a `tokenizer`, even an empty one, the caller keeps the result in the disk cache."""
    from qcompile import api

    graphs = api.capture_decoder(api.with_plain_layers(model), max_length, targets[0], cache_dtype)
    step = graphs[MAIN]
    assert step.signature.decoding is not None
    decoding = replace(step.signature.decoding, tokenizer=tokenizer or "")
    graphs[MAIN] = replace(step, signature=replace(step.signature, decoding=decoding))
    # It keeps no graph, which would keep the source's weights alive.
    return CompiledModel(api.executable_of(graphs, targets, uses_cache=tokenizer is None))


def _of_checkpoint(
    checkpoint: Checkpoint,
    max_length: int | None,
    targets: Sequence[Target],
    activations: str | None,
    cache_dtype: str | None,
) -> CompiledModel:
    before, versions = cache.stamps(checkpoint.files), []
    for package in _READERS:
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(package))
    names = [] if checkpoint.is_gguf else [x.name for x in checkpoint.files]
    options = repr((names, versions, max_length, activations, cache_dtype)).encode()
    key = cache.key_of_source(cache.digest_of_files(checkpoint.files) + options, *targets)
    if (contents := cache.load_model(key)) is not None:
        return CompiledModel(*contents)

    from qcompile.exporter.checkpoints import loading

    model, find_tokenizer = loading.load(checkpoint, activations)
    tokenizer = find_tokenizer()
    stored = text.stored(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else ""
    del tokenizer, find_tokenizer
    step = _step(model, max_length, targets, cache_dtype, stored)
    if cache.stamps(checkpoint.files) == before:  # else the key may be that of other bytes
        cache.store_model(key, step.contents)
    return step
