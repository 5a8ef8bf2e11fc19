"""Chooses a language model's next token."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qcompile.errors import Error, InputError
from qcompile.runtime.generation.settings import Settings
from qcompile.runtime.memory import Array


class Sampler:
    def __init__(self, settings: Settings, prompt_length: int = 0) -> None:
        self._settings, self._first_end = settings, prompt_length + settings.min_new_tokens
        self._prompt_length = prompt_length
        self._random = np.random.default_rng(settings.seed) if settings.temperature else None

    def __call__(self, logits: Array, text: Sequence[int] = ()) -> int:
        """`text` is every token so far. The logits are changed in place."""
        settings = self._settings
        if len(text) == 1 and (forced := settings.forced_bos_token_id) is not None:
            if forced >= len(logits):
                raise InputError(f"forced_bos_token_id is {forced}, which is no token")
            return forced
        if (penalty := settings.repetition_penalty) != 1:
            seen = logits[earlier := np.array(text, np.int64)]
            logits[earlier] = np.where(seen < 0, seen * penalty, seen / penalty)
        if banned := [x for x in self._banned(text) if 0 <= x < len(logits)]:
            logits[banned] = -np.inf
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            if banned and logits[best] == -np.inf:
                raise Error("the arguments of generate rule out every token")
            raise Error(f"the model gave a logit of {logits[best]}; qcompile.validate finds where")
        if self._random is None:
            return best
        tokens = np.arange(len(logits))
        if 0 < settings.top_k < len(logits):
            tokens = np.argpartition(logits, -settings.top_k)[-settings.top_k :]
        weights = np.exp((logits[tokens].astype(float) - logits[best]) / settings.temperature)
        if settings.top_p < 1:
            order = np.argsort(-weights)
            totals = weights[order].cumsum()
            kept = order[: np.searchsorted(totals, settings.top_p * totals[-1]) + 1]
            tokens, weights = tokens[kept], weights[kept]
        weights[weights < settings.min_p] = 0  # the best token's is 1
        return int(self._random.choice(tokens, p=weights / weights.sum()))

    def _banned(self, text: Sequence[int]) -> list[int]:
        settings, size = self._settings, self._settings.no_repeat_ngram_size
        banned = [*settings.suppress_tokens, *settings.eos_token_id * (len(text) < self._first_end)]
        banned += settings.begin_suppress_tokens * (len(text) == self._prompt_length)
        if 0 < size <= len(text):
            runs = np.lib.stride_tricks.sliding_window_view(np.array(text), size)
            banned += runs[(runs[:, :-1] == runs[-1, 1:]).all(1), -1].tolist()
        return banned
