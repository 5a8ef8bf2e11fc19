"""What the commands do with checkpoints and decoders."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

from qcompile import pretrained
from qcompile.errors import InputError, has_compiler
from qcompile.files import has_suffix
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.loading import load

_BUILD_OPTIONS = ("max_length", "activations", "cache_dtype")
_MADE_UP_TOKENS = 32


def is_checkpoint(name: str) -> bool:
    if not has_compiler():
        return has_suffix(name, ".gguf")
    from qcompile.exporter.checkpoints import sources

    return sources.is_checkpoint(name)


def files_of(name: str) -> tuple[Path, ...]:
    with pretrained.needing_readers("this"):
        from qcompile.exporter.checkpoints import sources

        return sources.located(name).files


def artifact_name(name: str) -> str:
    """A folder's or a hub model's name has no suffix, though it may have a dot."""
    return Path(name).stem if has_suffix(name, ".gguf") else Path(name).resolve().name


def refuse_build_options(options: Namespace) -> None:
    for name in (x for x in _BUILD_OPTIONS if getattr(options, x) is not None):
        raise InputError(f"--{name.replace('_', '-')} is only for compiling a checkpoint")


def decoder_of(options: Namespace) -> Decoder:
    if is_checkpoint(options.model) or has_suffix(options.model, ".onnx"):
        chosen = {name: getattr(options, name) for name in _BUILD_OPTIONS}
        return pretrained.compile_decoder(options.model, target=options.target or "cpu", **chosen)
    refuse_build_options(options)
    if options.target:
        raise InputError("a .qcm file's target was set when it was compiled")
    if not isinstance(decoder := load(options.model), Decoder):
        raise InputError(f"{options.model!r} is not a language model")
    return decoder


def validation(options: Namespace, given: list[Any]) -> tuple[Decoder, Any]:
    """`given` has the tokens, unless they are to be made up."""
    from qcompile.validation.check import validate

    is_artifact = not is_checkpoint(options.model)
    decoder = decoder_of(
        Namespace(**vars(options) | {"activations": None} if is_artifact else vars(options))
    )
    model = pretrained.from_pretrained(options.reference or options.model, options.activations)
    plain = options.float_model and pretrained.from_pretrained(options.float_model)
    count, words = min(_MADE_UP_TOKENS, decoder.decoding.max_length), decoder.decoding.vocabulary
    tokens = given or [[(1 + 7919 * at) % words for at in range(count)]]
    return decoder, validate(decoder, model, tokens, float_model=plain)
