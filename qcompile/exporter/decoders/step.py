"""One step of a language model: new tokens and a cache in, and their logits out."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.decoders.recurrent import KEPT

# Takes 0 for keys or 1 for values, and the new ones. Gives all of them so far.
Append = Callable[[int, torch.Tensor], torch.Tensor]


class Cache:
    """What transformers asks of a cache. It keeps every token, so the masks apply any window.

    To recurrent layers it looks empty, so they take their tokens as one run.
    """

    is_compileable = False

    def __init__(self, past: int, append: Append) -> None:
        self._past, self._append = past, append

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._past

    get_query_offset = get_seq_length

    def get_mask_sizes(self, queries: Any, *_: Any, **__: Any) -> tuple[int, int]:
        return self._past + (len(queries) if isinstance(queries, torch.Tensor) else queries), 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        return self._append(0, keys), self._append(1, values)

    def get_recurrent_state(self, *_: Any, **__: Any) -> None:
        return None

    get_conv_state = get_recurrent_state

    def get_recurrent_states_to_keep(self, *_: Any, **__: Any) -> int:
        return 0

    def update_recurrent_state(self, state: Any, *_: Any, **__: Any) -> Any:
        return state

    update_conv_state = update_recurrent_state


class TracedCache(Cache):
    """A step goes on from earlier ones, so it can drop no state."""

    def update_recurrent_state(self, state: Any, *_: Any, **__: Any) -> Any:
        if state is not KEPT:
            raise UnsupportedError("the model has a kind of recurrent layer that is not supported")

    update_conv_state = update_recurrent_state


@cache
def _both_caches() -> type:
    from transformers import EncoderDecoderCache

    class BothCaches(Cache, EncoderDecoderCache):  # type: ignore[misc]
        """Its keys and values of the source are worked out anew, as at a first step."""

        is_sliding = is_linear = is_dummy = ()

        def __init__(self, own: Cache, source: Cache) -> None:
            vars(self).update(vars(own), self_attention_cache=own, cross_attention_cache=source)
            self.is_updated = {}

    return BothCaches


def logits_of(
    model: Any, tokens: torch.Tensor, own: Cache, source: tuple[torch.Tensor, Append] | None = None
) -> torch.Tensor:
    """A row for each token. The passes leave out the work for those that nothing reads."""
    known = inspect.signature(model.forward).parameters
    name = "cache" if "cache" in known else "past_key_values"
    given, options = tokens, dict[str, Any]({name: own})
    if source:
        given = source[0].to(model.dtype) if source[0].is_floating_point() else source[0]
        options[name] = _both_caches()(own, Cache(0, source[1]))
        options["decoder_input_ids"] = tokens[None]
    elif "position_ids" in known and any(hasattr(x, "rope_type") for x in model.modules()):
        # As `generate` does. Some models would otherwise count from 0 in every step.
        places = torch.arange(tokens.shape[0], device=tokens.device) + own.get_seq_length()
        options["position_ids"] = places[None]
    return model(given[None], use_cache=True, return_dict=True, **options).logits[0].float()
