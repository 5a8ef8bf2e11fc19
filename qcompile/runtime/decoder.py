"""A compiled language model. Stored pickles name this module and its class."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from qcompile.errors import InputError
from qcompile.host.locks import ProcessLock
from qcompile.runtime.generation.sampling import Sampler
from qcompile.runtime.generation.sequence import Sequence, require_room
from qcompile.runtime.generation.settings import Settings, settings_of
from qcompile.runtime.generation.text import Tokenizer
from qcompile.runtime.generation.tokens import checked_tokens, ids_and_mask
from qcompile.runtime.memory import Array
from qcompile.runtime.model import CompiledModel


class Decoder:
    """Call it with new tokens, for the logits after the last.

    Any number of threads and iterators may generate at once, each on a cache of its own.
    """

    def __init__(self, step: CompiledModel) -> None:
        assert step.entry.signature.decoding is not None
        self.model, self.decoding, self.report = step, step.entry.signature.decoding, step.report
        self._held, self._lock = Sequence(step), ProcessLock()

    @property
    def length(self) -> int:
        """The number of tokens in the cache."""
        return len(self._held.tokens)

    @property
    def target(self) -> str:
        """The name of the target whose code is in use."""
        return self.model.target

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The checkpoint's own, if the decoder was compiled from one that has it."""
        return Tokenizer(self.decoding.tokenizer) if self.decoding.tokenizer else None

    def reset(self, length: int = 0) -> None:
        """Forgets all but the first `length` tokens."""
        with self._lock():
            if not isinstance(length, Integral) or not 0 <= length <= self.length:
                raise InputError(
                    f"the cache has {self.length} tokens, so it cannot keep {length!r}"
                )
            self._own().truncate(int(length))

    def __call__(self, tokens: Any, *, all_logits: bool = False) -> Any:
        """The logits are float32: a torch tensor for a torch tensor, and else a NumPy array.

        With `all_logits`, they have a row for each token.
        """
        torch, new = sys.modules.get("torch"), checked_tokens(tokens, self.decoding.vocabulary)
        with self._lock():
            logits = self._own().advance(new, len(new) if all_logits else 1)
        logits = logits if all_logits else logits[0]
        is_tensor = torch and isinstance(ids_and_mask(tokens)[0], torch.Tensor)
        return torch.from_numpy(logits) if torch and is_tensor else logits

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
        """
        prompts = prompt, options.pop("input_ids", None), options.pop("inputs", None)
        if len(given := [x for x in prompts if x is not None]) != 1:
            raise InputError("generate takes one prompt: as its first argument, or as input_ids")
        options.pop("token_type_ids", None)
        mask = options.pop("attention_mask", None)
        tokens = checked_tokens(given[0], self.decoding.vocabulary, mask)
        require_room(self.decoding.max_length, 0, len(tokens))
        options |= {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id, "seed": seed}
        options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        settings = settings_of(options, dict(self.decoding.defaults), len(tokens))
        return self._answer(tokens, settings)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one `.qcm` file, without the cache's contents. `qcompile.load` opens it."""
        self.model.save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self.model,)

    def __copy__(self) -> Decoder:
        """It shares the code and the weights, and goes on from the same text."""
        other = Decoder(self.model)
        with self._lock():
            other._held = self._held.copy()
        return other

    def __deepcopy__(self, _: object) -> Decoder:
        return self.__copy__()

    def _own(self) -> Sequence:
        """The held text, apart from any iterator that is still extending it."""
        if self._held.is_lent:
            self._held = self._held.copy()
        return self._held

    def _answer(self, tokens: Array, settings: Settings) -> Iterator[int]:
        sampler = Sampler(settings, len(tokens))
        with self._lock():
            # Pages that are already in use cost no faults.
            self._held = sequence = Sequence(self.model) if self._held.is_lent else self._held
            sequence.truncate(0)
            sequence.is_lent = True
        try:
            for _ in range(settings.max_new_tokens):
                yield (token := sampler(sequence.advance(tokens)[0], sequence.tokens))
                if token in settings.eos_token_id:
                    break
                tokens = np.array([token])
            with self._lock():
                self._held = sequence
        finally:
            sequence.is_lent = False
