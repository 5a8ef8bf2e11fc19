"""The arguments of `generate`, with the names and meanings that transformers gives them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from qcompile.errors import InputError

_USUAL_NEW_TOKENS = 64
# What transformers samples with, where neither the caller nor the model says.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": None, "min_p": None}
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "use_cache", "cache_implementation")
# transformers has these too. They are accepted at the values with which they do nothing.
_NEUTRAL = {
    **dict.fromkeys(["num_beams", "num_return_sequences", "typical_p", "length_penalty"], 1),
    **dict.fromkeys(["return_dict_in_generate", "output_scores", "early_stopping"], 0),
    **dict.fromkeys(["streamer", "stopping_criteria", "logits_processor", "stop_strings"]),
    **dict.fromkeys(["bad_words_ids", "sequence_bias"]),
}


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int = _USUAL_NEW_TOKENS
    min_new_tokens: int = 0
    eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()  # as the first new token
    forced_bos_token_id: int | None = None  # after a text of one token
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    temperature: float = 0.0  # greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None


_NAMES = tuple(x.name for x in fields(Settings))
# A decoder takes these from its model's generation_config.
_TOKEN_LISTS = "eos_token_id", "suppress_tokens", "begin_suppress_tokens"
MODEL_DEFAULTS = (
    *_TOKEN_LISTS,
    *("forced_bos_token_id", "repetition_penalty", "no_repeat_ngram_size"),
    "decoder_start_token_id",  # for the command line
    *_SAMPLING,
)
_ACCEPTED = (*_NAMES, "do_sample", "max_length", "min_length")


def _is_count(x: Any) -> bool:
    return isinstance(x, Integral) and int(x) >= 0


def _within(low: float, high: float) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, Real) and low <= float(x) <= high and math.isfinite(x)


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (_within(0, math.inf), "at least 0"),
    "repetition_penalty": (_within(math.ulp(0), math.inf), "above 0"),
    "top_p": (_within(math.ulp(0), 1), "above 0 and at most 1"),
    "min_p": (_within(0, 1), "from 0 to 1"),
    "do_sample": (lambda x: x in (False, True), "True or False"),
}


def settings_of(given: Mapping[str, Any], model: Mapping[str, Any], prompt_length: int) -> Settings:
    """Arguments win over a `generation_config` among them, and that over the model's own."""
    config = given.get("generation_config")
    chosen: dict[str, Any] = {name: getattr(config, name, None) for name in (*_ACCEPTED, *_NEUTRAL)}
    chosen |= {name: x for name, x in given.items() if x is not None}
    chosen = {name: x for name, x in chosen.items() if x is not None and _has_effect(name, x)}
    chosen = {name: _checked(name, x) for name, x in chosen.items()}
    if chosen.get("do_sample"):
        defaults = {name: x for name, x in _SAMPLING.items() if x is not None} | dict(model)
    else:
        defaults = {name: x for name, x in model.items() if name not in _SAMPLING}
        if "do_sample" in chosen:
            chosen["temperature"] = 0.0
    if "max_length" in chosen and "max_new_tokens" not in chosen:
        if (most := chosen["max_length"]) <= prompt_length:
            raise InputError(f"max_length is {most}, but the prompt has {prompt_length} tokens")
        chosen["max_new_tokens"] = most - prompt_length
    chosen.setdefault("min_new_tokens", max(chosen.get("min_length", 0) - prompt_length, 0))
    merged = defaults | chosen
    return Settings(**{name: _checked(name, merged[name]) for name in _NAMES if name in merged})


def _has_effect(name: str, value: Any) -> bool:
    if name in _ACCEPTED:
        return True
    if name in (*_WITHOUT_EFFECT, "generation_config"):
        return False
    if name not in _NEUTRAL:
        raise InputError(f"generate has no argument {name!r}; it takes {', '.join(_ACCEPTED)}")
    is_empty = isinstance(value, list) and not value
    if not is_empty and (not isinstance(value, Real) or value != _NEUTRAL[name]):
        raise InputError(
            f"generate does not support {name}={value!r}; transformers' own generate does, and "
            "runs on qcompile under torch.compile"
        )
    return False


def _checked(name: str, value: Any) -> Any:
    if name in _TOKEN_LISTS:
        listed = value.tolist() if hasattr(value, "tolist") else value
        tokens = tuple(listed) if hasattr(listed, "__iter__") else (listed,)
        if not all(isinstance(x, Integral) for x in tokens):
            raise InputError(f"{name} must be a token or a list of tokens, not {value!r}")
        return tuple(map(int, tokens))
    is_valid, wanted = _RULES.get(name, (_is_count, "a count"))
    if not is_valid(value):
        raise InputError(f"{name} must be {wanted}, not {value!r}")
    return value
