"""A text that its owner extends, by calls."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from qcompile.errors import InputError
from qcompile.runtime.generation.caches import Cache, Part, Text, require_room
from qcompile.runtime.generation.tokens import checked_tokens, ids_and_mask


class Sequence:
    """Call it with new tokens, for the logits after the last. Its memory returns when it goes."""

    def __init__(self, cache: Cache, text: Text | None = None) -> None:
        self._cache, self._text = cache, text or Text()

    @property
    def length(self) -> int:
        """The number of its tokens."""
        return len(self._text.tokens)

    def __call__(self, tokens: Any, *, all_logits: bool = False) -> Any:
        """The logits are float32: a torch tensor for a torch tensor, and else a NumPy array.

        With `all_logits`, they have a row for each token.
        """
        logits = advanced(self._cache, {self: tokens}, all_logits=all_logits)
        return logits if all_logits else logits[0]

    def reset(self, length: int = 0) -> None:
        """Forgets all but the first `length` tokens."""
        with self._cache.lock():
            if not isinstance(length, Integral) or not 0 <= length <= self.length:
                raise InputError(
                    f"the cache has {self.length} tokens, so it cannot keep {length!r}"
                )
            self._cache.forget(self._text, int(length))
            del self._text.tokens[length:]

    def fork(self) -> Sequence:
        """Another that goes on from the same tokens, and shares their keys and values."""
        with self._cache.lock():
            return Sequence(self._cache, self._cache.fork(self._text))

    def __copy__(self) -> Sequence:
        return self.fork()

    def __deepcopy__(self, _: object) -> Sequence:
        return self.fork()

    def __reduce__(self) -> Any:
        raise InputError(
            "a sequence cannot be pickled; keep its tokens, and give them to a new one"
        )


def advanced(cache: Cache, additions: Mapping[Sequence, Any], *, all_logits: bool = False) -> Any:
    """The logits of each sequence after its new tokens. If it fails, none has changed."""
    decoding, torch = cache.decoding, sys.modules.get("torch")
    if not isinstance(additions, Mapping) or not additions:
        raise InputError("a step takes a mapping from one or more sequences to their new tokens")
    if not all(isinstance(x, Sequence) and x._cache is cache for x in additions):
        raise InputError(
            "a step takes only sequences from this decoder's `sequence`, and their forks"
        )
    news = {x._text: checked_tokens(new, decoding.vocabulary) for x, new in additions.items()}
    with cache.lock():
        lengths = {text: len(text.tokens) for text in news}
        for text, new in news.items():
            require_room(decoding.max_length, lengths[text], len(new))
        try:
            for text, new in news.items():
                text.tokens += new
                cache.reserve(text)
            logits = cache.compute(
                [Part(x, len(x.tokens), len(new) if all_logits else 1) for x, new in news.items()]
            )
        except BaseException:
            for text, length in lengths.items():
                cache.forget(text, length)
                del text.tokens[length:]
            raise
    is_tensor = torch and isinstance(ids_and_mask(next(iter(additions.values())))[0], torch.Tensor)
    return torch.from_numpy(logits) if torch and is_tensor else logits
