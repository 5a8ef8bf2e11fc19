"""A compiled language model. Stored pickles name this module and its class."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any

from qcompile.errors import InputError
from qcompile.runtime.executable import ENCODER
from qcompile.runtime.generation.answers import Answer, Request, in_batch
from qcompile.runtime.generation.caches import Cache, Text, require_room
from qcompile.runtime.generation.dense import DenseCache
from qcompile.runtime.generation.paged import PagedCache
from qcompile.runtime.generation.recurrent import RecurrentCache
from qcompile.runtime.generation.scheduler import Scheduler
from qcompile.runtime.generation.sequence import Sequence, advanced
from qcompile.runtime.generation.settings import settings_of
from qcompile.runtime.generation.sources import SourceCache
from qcompile.runtime.generation.text import Tokenizer
from qcompile.runtime.generation.tokens import checked_tokens
from qcompile.runtime.model import CompiledModel
from qcompile.signature import Decoding

_BY_POSITION = ("max_new_tokens", "eos_token_id", "temperature", "top_k", "top_p", "seed")


def _kind_of_cache(decoding: Decoding) -> type[Cache]:
    if decoding.source_length:
        return SourceCache
    if decoding.recurrent:
        return RecurrentCache
    return PagedCache if decoding.block else DenseCache


class Decoder:
    """Call it with new tokens, for the logits after the last.

    Any number of threads and iterators may generate at once. Those that wait share their steps.
    """

    def __init__(self, step: CompiledModel) -> None:
        assert step.entry.signature.decoding is not None
        self.model, self.decoding, self.report = step, step.entry.signature.decoding, step.report
        self._cache = _kind_of_cache(self.decoding)(step)
        self._scheduler = Scheduler(self._cache)
        # Its own text. That of a `generate` is forked before it is changed.
        self._held: Sequence | Text = Sequence(self._cache)

    @property
    def length(self) -> int:
        """The number of tokens in its own text."""
        held = self._held
        return len(held.tokens) if isinstance(held, Text) else held.length

    @property
    def target(self) -> str:
        """The name of the target whose code is in use."""
        return self.model.target

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The checkpoint's own, if the decoder was compiled from one that has it."""
        return Tokenizer(self.decoding.tokenizer) if self.decoding.tokenizer else None

    @property
    def source_name(self) -> str | None:
        """The key that `source` must have, if the model has an encoder."""
        encoder = self.model.executable.entries.get(ENCODER)
        return encoder.signature.names[0] if encoder else None

    @property
    def cache_bytes(self) -> int:
        """The keys and values of all its texts."""
        return self._cache.used_bytes

    @property
    def cache_budget(self) -> float:
        """The most that `cache_bytes` may grow to. You may set it."""
        return self._cache.budget

    @cache_budget.setter
    def cache_budget(self, size: int) -> None:
        if not isinstance(size, Integral) or size <= 0:
            raise InputError(f"cache_budget must be a number of bytes, not {size!r}")
        if not self.decoding.block:
            raise InputError("this decoder's sequences have caches of their own, and so no budget")
        self._cache.budget = int(size)

    def reset(self, length: int = 0) -> None:
        """Forgets all but the first `length` tokens."""
        with self._cache.lock():
            self._own().reset(length)

    def __call__(self, tokens: Any, *, all_logits: bool = False) -> Any:
        """As a sequence's call, on the decoder's own text."""
        with self._cache.lock():
            return self._own()(tokens, all_logits=all_logits)

    def sequence(self, source: Mapping[str, Any] | None = None) -> Sequence:
        """A new, empty text. A model with an encoder needs that encoder's input, by its name."""
        encoded = self._cache.encoded(self._cache.checked_source(source))
        return Sequence(self._cache, Text(source=encoded))

    def step(self, additions: Mapping[Sequence, Any]) -> Any:
        """Adds each sequence's new tokens, in one pass over the weights. Gives a row for each."""
        return advanced(self._cache, additions)

    def generate(
        self,
        prompt: Any = None,
        max_new_tokens: int | None = None,
        eos_token_id: int | Iterable[int] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Iterator[int]:
        """Yields each token after the prompt, up to and with an end token. By default it is greedy.

        `options` are those of transformers' `generate`, such as `do_sample` and `input_ids`.
        A model with an encoder also needs `source`, as for `sequence`.
        """
        prompts = prompt, options.pop("input_ids", None), options.pop("inputs", None)
        if len(given := [x for x in prompts if x is not None]) != 1:
            raise InputError("generate takes one prompt: as its first argument, or as input_ids")
        options.pop("token_type_ids", None)
        mask, source = options.pop("attention_mask", None), options.pop("source", None)
        values = max_new_tokens, eos_token_id, temperature, top_k, top_p, seed
        options |= dict(zip(_BY_POSITION, values, strict=True))
        return self._answer(self._request(given[0], mask, source, options))

    def generate_batch(
        self, prompts: Any, max_new_tokens: int | None = None, **options: Any
    ) -> list[list[int]]:
        """For each prompt, the tokens that `generate` gives, up to where its text is full."""
        answers = dict(self.generate_each(prompts, max_new_tokens, **options))
        return [answers[at] for at in range(len(answers))]

    def generate_each(
        self, prompts: Any, max_new_tokens: int | None = None, **options: Any
    ) -> Iterator[tuple[int, list[int]]]:
        """The same answers, each as soon as it is whole, with the number of its prompt."""
        masks = options.pop("attention_mask", None)
        if isinstance(prompts, Mapping):  # from a tokenizer
            prompts, masks = prompts.get("input_ids"), prompts.get("attention_mask")
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError("prompts must be a list that has the tokens of each prompt")
        prompts, options["max_new_tokens"] = list(prompts), max_new_tokens
        if len(masks := [None] * len(prompts) if masks is None else masks) != len(prompts):
            raise InputError(f"attention_mask has {len(masks)} rows, for {len(prompts)} prompts")
        sources = options.pop("source", None)
        if not isinstance(sources, list | tuple):
            sources = [sources] * len(prompts)
        if len(sources) != len(prompts):
            raise InputError(f"source has {len(sources)} entries, for {len(prompts)} prompts")
        requests = []
        for at, given in enumerate(zip(prompts, masks, sources, strict=True)):
            try:
                requests.append(self._request(*given, options))
            except (InputError, IndexError) as error:
                raise type(error)(f"prompt {at}: {error}") from None
        return in_batch(self._scheduler, self._cache, requests)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one `.qcm` file, without the cache's contents. `qcompile.load` opens it."""
        self.model.save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self.model,)

    def __copy__(self) -> Decoder:
        """It shares the code, the weights and the cache, and goes on from the same text."""
        other = Decoder.__new__(Decoder)
        with self._cache.lock():
            vars(other).update(vars(self), _held=self._own().fork())
        return other

    def __deepcopy__(self, _: object) -> Decoder:
        return self.__copy__()

    def _own(self) -> Sequence:
        if isinstance(held := self._held, Text):
            self._held = held = Sequence(self._cache, self._cache.fork(held))
        return held

    def _request(self, prompt: Any, mask: Any, source: Any, options: Mapping[str, Any]) -> Request:
        tokens = checked_tokens(prompt, self.decoding.vocabulary, mask)
        require_room(self.decoding.max_length, 0, len(tokens))
        settings = settings_of(options, dict(self.decoding.defaults), len(tokens))
        return Request(tokens, settings, self._cache.checked_source(source))

    def _answer(self, request: Request) -> Iterator[int]:
        encoded = self._cache.encoded(request.source)
        with self._cache.lock():
            held = self._held
            own = held if isinstance(held, Text) else held._text  # noqa: SLF001
            answer = Answer(self._scheduler, request, encoded, [own])
            self._held = answer.job.text
            del held, own  # or they would keep their blocks
        try:
            while not answer.is_over:
                if answer.tokens:
                    answer.go_on(self.decoding.max_length)
                self._scheduler.serve([answer.job])
                yield answer.choose()
            with self._cache.lock():
                self._held = answer.job.text
        finally:
            self._scheduler.finish(answer.job)
