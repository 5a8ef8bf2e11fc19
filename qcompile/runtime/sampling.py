"""Chooses a language model's next token."""

from __future__ import annotations

import math

import numpy as np

from qcompile.errors import Error, InputError
from qcompile.runtime.memory import Array


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be at least 0, not {temperature!r}")
        if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 1):
            raise InputError(f"top_k must be a count of at least 1, not {top_k!r}")
        if top_p is not None and not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise Error(f"the model gave a logit of {logits[best]}; qcompile.validate finds where")
        if not self._temperature:
            return best
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = np.argpartition(logits, -self._top_k)[-self._top_k :]
        weights = np.exp((logits[tokens].astype(float) - logits[best]) / self._temperature)
        if self._top_p is not None:
            order = np.argsort(-weights)
            totals = weights[order].cumsum()
            kept = order[: np.searchsorted(totals, self._top_p * totals[-1]) + 1]
            tokens, weights = tokens[kept], weights[kept]
        return int(self._random.choice(tokens, p=weights / weights.sum()))
