"""`qcompile generate`: one prompt, a chat, or a file of prompts."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qcompile.cli.checkpoints import decoder_of
from qcompile.errors import InputError
from qcompile.files import existing_file, has_suffix
from qcompile.report import printable

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
_LARGEST_FILE = 1 << 30

Record = dict[str, Any]


class _Answerer:
    def __init__(self, options: Namespace) -> None:
        self._options, self._decoder = options, decoder_of(options)
        if (tokenizer := self._decoder.tokenizer) is None:
            raise InputError(
                f"{options.model!r} has no tokenizer; compile a checkpoint that has one, or give "
                "tokens to the decoder in Python"
            )
        self._tokenizer, self._is_raw = tokenizer, options.raw or not tokenizer.has_chat_template
        self._start: Any = dict(self._decoder.decoding.defaults).get("decoder_start_token_id")
        if (name := self._decoder.source_name) and (self._start is None or name != "input_ids"):
            raise InputError(f"the encoder of {options.model!r} takes no text; call it in Python")
        if options.system and self._is_raw:
            raise InputError("--system needs a chat template")
        self._messages = [{"role": "system", "content": options.system}] * bool(options.system)
        self._length = self._decoder.decoding.max_length
        self._most = self._length if options.max_new_tokens is None else options.max_new_tokens
        self._sampling = {name: getattr(options, name) for name in _SAMPLING}
        if any(self._sampling[name] is not None for name in ("top_k", "top_p", "min_p")):
            self._sampling["do_sample"] = options.temperature != 0

    def _asked(self, text: str) -> list[Record]:
        return [*self._messages, {"role": "user", "content": text}]

    def _prompt(self, text: str, name: str = "the text") -> list[int]:
        tokenizer = self._tokenizer
        prompt = tokenizer.encode(text) if self._is_raw else tokenizer.chat(self._asked(text))
        most = self._decoder.decoding.source_length or self._length
        if not 0 < len(prompt) <= most:
            advice = "; --max-length sets that when compiling" * (not self._decoder.source_name)
            raise InputError(
                f"{name} has {len(prompt):,} tokens, and must have from 1 to {most:,}{advice}"
            )
        return prompt

    def _request(self, prompt: list[int]) -> tuple[list[int], Record | None]:
        """The start of the decoder's text, and its source."""
        if self._decoder.source_name:
            return [self._start], {"input_ids": prompt}
        return prompt, None

    def _pieces(self, tokens: Iterator[int], prompt: list[int]) -> Iterator[str]:
        return self._tokenizer.stream(tokens, prompt if self._is_raw else ())

    def answer(self, text: str) -> Record:
        """It prints the answer as that comes, and remembers the turn."""
        prompt, source = self._request(self._prompt(text))
        tokens, pieces = list[int](), list[str]()
        room = self._length - len(prompt) + 1
        options: Record = self._sampling | {"source": source}

        def noted() -> Iterator[int]:
            for token in self._decoder.generate(prompt, min(self._most, room), **options):
                tokens.append(token)
                yield token

        for piece in self._pieces(noted(), prompt):
            pieces.append(piece)
            self._show(_harmless(piece), end="")
        self._show("")
        if len(tokens) == room:
            print("qcompile: the text has reached --max-length", file=sys.stderr)
        self._messages = [*self._asked(text), {"role": "assistant", "content": "".join(pieces)}]
        return {"text": "".join(pieces), "tokens": tokens}

    def answer_each(self, records: dict[int, Record]) -> list[Record]:
        """By their lines' numbers. It prints each in order, once all before it are whole."""
        from qcompile.progress import with_progress

        texts = (self._prompt(x["prompt"], f"line {at}") for at, x in records.items())
        prompts, sources = zip(*map(self._request, texts), strict=True)
        answers, shown = list(records.values()), 0
        waiting = set(range(len(answers)))
        made = self._decoder.generate_each(prompts, self._most, source=sources, **self._sampling)
        for at, tokens in with_progress(made, len(prompts), "answering", "prompt", fewest=1):
            text = "".join(self._pieces(iter(tokens), prompts[at]))
            answers[at] = answers[at] | {"answer": text, "answer_tokens": len(tokens)}
            waiting.remove(at)
            while shown < len(answers) and shown not in waiting:
                self._show(json.dumps(answers[shown]))
                shown += 1
        return answers

    def _show(self, text: str, end: str = "\n") -> None:
        if not self._options.json:
            print(text, end=end, flush=True)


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


def _records(file: Path) -> dict[int, Record]:
    """By the number of their line."""
    name = repr(str(file))
    if file.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{name} is larger than {_LARGEST_FILE:,} bytes; split it")
    if has_suffix(file, ".json") or has_suffix(file, ".csv"):
        raise InputError(f"{name} must be plain text or .jsonl, with one prompt on each line")
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{name} is not text in UTF-8; save it in that encoding")
    lines = {at: x.strip() for at, x in enumerate(text.split("\n"), 1) if x.strip()}
    if not lines:
        raise InputError(f"{name} has no prompts")
    if not has_suffix(file, ".jsonl"):
        return {at: {"prompt": x} for at, x in lines.items()}
    return {at: _record(x, f"line {at} of {name}") for at, x in lines.items()}


def _record(line: str, name: str) -> Record:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(record, dict) or not isinstance(record.get("prompt"), str):
        raise InputError(f'{name} must be an object whose "prompt" is text')
    if "answer" in record:
        raise InputError(f'{name} has an "answer", which the new one would replace; rename it')
    return record


def generate(options: Namespace) -> Record:
    """With no prompt, it answers each line of the standard input."""
    if options.prompts is not None:
        records = _records(existing_file(options.prompts))
        return {"answers": _Answerer(options).answer_each(records)}
    answerer = _Answerer(options)
    if options.prompt is not None:
        return answerer.answer(options.prompt)
    return {"answers": list(map(answerer.answer, _questions()))}
