"""What the commands do with checkpoints and decoders."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qcompile import pretrained
from qcompile.errors import InputError, has_compiler
from qcompile.files import has_suffix
from qcompile.report import printable
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.loading import load

_BUILD_OPTIONS = ("max_length", "activations", "cache_dtype")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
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
    if is_checkpoint(options.model):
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


class _Chat:
    def __init__(self, options: Namespace) -> None:
        self._options, self._decoder = options, decoder_of(options)
        if (tokenizer := self._decoder.tokenizer) is None:
            raise InputError(
                f"{options.model!r} has no tokenizer; compile a checkpoint that has one, or give "
                "tokens to the decoder in Python"
            )
        self._tokenizer, self._is_raw = tokenizer, options.raw or not tokenizer.has_chat_template
        if options.system and self._is_raw:
            raise InputError("--system needs a chat template")
        self._messages = [{"role": "system", "content": options.system}] * bool(options.system)

    def answer(self, text: str) -> dict[str, Any]:
        options, tokenizer, decoder = self._options, self._tokenizer, self._decoder
        asked = [*self._messages, {"role": "user", "content": text}]
        prompt = tokenizer.encode(text) if self._is_raw else tokenizer.chat(asked)
        room = decoder.decoding.max_length - len(prompt) + 1
        if not prompt or room < 1:
            raise InputError(
                f"the text has {len(prompt):,} tokens, and must have from 1 to "
                f"{decoder.decoding.max_length:,}; --max-length sets that when compiling"
            )
        sampling = {name: getattr(options, name) for name in _SAMPLING}
        if any(sampling[name] is not None for name in ("top_k", "top_p", "min_p")):
            sampling["do_sample"] = options.temperature != 0
        most = room if options.max_new_tokens is None else min(options.max_new_tokens, room)
        tokens: list[int] = []
        made = (tokens.append(x) or x for x in decoder.generate(prompt, most, **sampling))  # type: ignore[func-returns-value]
        pieces = []
        for piece in tokenizer.stream(made, prompt if self._is_raw else ()):
            pieces.append(piece)
            if not options.json:
                print(_harmless(piece), end="", flush=True)
        if len(tokens) == room:
            print("\nqcompile: the text has reached --max-length", end="", file=sys.stderr)
        self._messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
        return {"text": "".join(pieces), "tokens": tokens}


def _harmless(text: str) -> str:
    """A model must not send commands to a terminal."""
    if not sys.stdout.isatty():
        return text
    return "".join(x if x >= "\xa0" or x in "\n\t" else printable(x) for x in text)


def _questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield from filter(None, [line.strip()])


def generate(options: Namespace) -> dict[str, Any]:
    """Prints the text as it comes. With no prompt, it answers each line of the standard input."""
    chat = _Chat(options)
    if options.prompt is not None:
        return chat.answer(options.prompt)
    answers = []
    for question in _questions():
        answers.append(chat.answer(question))
        if not options.json:
            print(flush=True)
    return {"answers": answers}
