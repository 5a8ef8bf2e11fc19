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
from qcompile.runtime.generation import text
from qcompile.runtime.model import CompiledModel
from qcompile.signature import Decoding
from qcompile.targets import Target, find_targets

if TYPE_CHECKING:
    from qcompile.exporter.captured import Captured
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
    """Compiles a model that generates tokens, with a cache of its own.

    It is a model from transformers, a checkpoint as `from_pretrained` takes it, or an ONNX file.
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
        return Decoder(_of_model(causal_lm, max_length, targets, cache_dtype))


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


def _of_model(
    model: Any,
    max_length: int | None,
    targets: Sequence[Target],
    cache_dtype: str | None,
    tokenizer: str | None = None,
) -> CompiledModel:
    from qcompile import api
    from qcompile.exporter.decoders.capture import capture

    step = capture(api.with_plain_layers(model), max_length, _traced_dtype(cache_dtype))
    return _built(step, targets, cache_dtype, tokenizer, model.main_input_name)


def _of_onnx(
    checkpoint: Checkpoint,
    max_length: int | None,
    targets: Sequence[Target],
    cache_dtype: str | None,
) -> tuple[CompiledModel, bool]:
    """Also tells whether the checkpoint's files hold all of the model."""
    from qcompile.exporter.checkpoints.onnx_folders import described
    from qcompile.exporter.decoders import lengths, onnx_files
    from qcompile.exporter.onnx.files import external_files, read_model

    assert checkpoint.onnx is not None
    model, (stated, defaults, tokenizer) = read_model(checkpoint.onnx), described(checkpoint)
    data = {checkpoint.onnx.parent / name for name in external_files(model)}
    length = lengths.chosen_length(max_length, stated, is_limit=True)
    decoding = Decoding(length, 0, lengths.PIECE, defaults=defaults)
    step = onnx_files.capture_decoder(model, checkpoint.onnx, decoding, _traced_dtype(cache_dtype))
    stored = text.stored(tokenizer) if tokenizer else ""
    return _built(step, targets, cache_dtype, stored), data <= set(checkpoint.files)


def _traced_dtype(cache_dtype: str | None) -> str | None:
    return None if cache_dtype == "int8" else cache_dtype


def _built(
    step: Captured,
    targets: Sequence[Target],
    cache_dtype: str | None,
    tokenizer: str | None,
    source_name: str = "",
) -> CompiledModel:
    """With a `tokenizer`, even an empty one, the caller keeps the result in the disk cache."""
    from qcompile import api

    assert step.signature.decoding is not None
    decoding = replace(step.signature.decoding, tokenizer=tokenizer or "")
    step = replace(step, signature=replace(step.signature, decoding=decoding))
    graphs = api.decoder_entries(step, targets[0], cache_dtype == "int8", source_name)
    del step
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
    names += [checkpoint.onnx.name] if checkpoint.onnx else []
    options = repr((names, versions, max_length, activations, cache_dtype)).encode()
    key = cache.key_of_source(cache.digest_of_files(checkpoint.files) + options, *targets)
    if (contents := cache.load_model(key)) is not None:
        return CompiledModel(*contents)

    if checkpoint.onnx:
        if activations is not None:
            raise InputError("an ONNX file states its own activations")
        step, is_whole = _of_onnx(checkpoint, max_length, targets, cache_dtype)
    else:
        from qcompile.exporter.checkpoints import loading

        model, find_tokenizer = loading.load(checkpoint, activations)
        tokenizer = find_tokenizer()
        stored = text.stored(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else ""
        del tokenizer, find_tokenizer
        step, is_whole = _of_model(model, max_length, targets, cache_dtype, stored), True
    if (
        is_whole and cache.stamps(checkpoint.files) == before
    ):  # else the key may be that of other bytes
        cache.store_model(key, step.contents)
    return step
