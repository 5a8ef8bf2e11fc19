"""A GGUF file's tokenizer: transformers' reading of it, mended where llama.cpp's differs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from tokenizers import normalizers, pre_tokenizers

# A chat's turn ends in one of these, which files often leave out of their keys.
_END_WORDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "<eos>"),
)
# These take digits one at a time.
_SINGLE_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
# These take a word that is a token whole, even if no merges lead to it.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken", "lfm2")
_SPACE = "\u2581"


def tokenizer_of(file: Path, keys: Mapping[str, Any]) -> Any:
    kind, splitting = (keys.get(f"tokenizer.ggml.{x}") for x in ("model", "pre"))
    if kind not in ("gpt2", "llama"):
        return None
    load = transformers.PreTrainedTokenizerFast.from_pretrained
    backend = (tokenizer := load(file.parent, gguf_file=file.name)).backend_tokenizer
    if splitting in _SINGLE_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    backend.model.ignore_merges = splitting in _WHOLE_WORDS
    if kind == "llama" and keys["general.architecture"] == "llama":
        # SentencePiece puts its space before any text, even after a space or a special token.
        first = [normalizers.Prepend(_SPACE)] * keys.get("tokenizer.ggml.add_space_prefix", True)
        backend.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", _SPACE)])
        backend.pre_tokenizer = None
    return tokenizer


def end_tokens(keys: Mapping[str, Any], tokenizer: Any) -> list[int]:
    stated = [keys.get(f"tokenizer.ggml.{x}_token_id") for x in ("eos", "eot", "eom")]
    named = map(tokenizer.get_added_vocab().get, _END_WORDS) if tokenizer else ()
    return [x for x in dict.fromkeys([*stated, *named]) if x is not None]
