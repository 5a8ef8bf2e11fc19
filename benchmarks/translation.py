"""Encoder-decoder models in int8, beside CTranslate2: prints a table in docs/benchmarks.md."""

import tempfile
from collections.abc import Callable
from typing import Any

import ctranslate2
import numpy as np
import torch
import transformers
from torchao import quantization as ao

import qcompile
from benchmarks.timing import chosen_rows, print_row, side_by_side

MODELS = {"whisper-base": "openai/whisper-base", "flan-t5-small": "google/flan-t5-small"}
NEW = 32
TEXT = (
    "Translate to German: The ferry to the island leaves the harbour at seven in the morning, and "
    "it does not come back before the evening, unless a storm is on its way."
)


def whisper(name: str, decoder: Any, folder: str) -> dict[str, Callable[[], list[int]]]:
    peer = ctranslate2.models.Whisper(folder, intra_threads=torch.get_num_threads())
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.tokenizer.set_prefix_tokens("en", "transcribe", predict_timestamps=False)
    prompt, end = processor.tokenizer.prefix_tokens, processor.tokenizer.eos_token_id
    sound = np.random.default_rng(0).normal(0, 0.1, 16000 * 30)
    source = processor(sound, sampling_rate=16000, return_tensors="np")
    features = ctranslate2.StorageView.from_array(np.ascontiguousarray(source["input_features"]))
    options = {"beam_size": 1, "max_length": 2 * NEW, "suppress_tokens": [-1, end]}
    return {
        "qcompile": lambda: list(decoder.generate(prompt, NEW, min_new_tokens=NEW, source=source)),
        "ctranslate2": lambda: peer.generate(features, [prompt], **options)[0].sequences_ids[0],
    }


def t5(name: str, decoder: Any, folder: str) -> dict[str, Callable[[], list[int]]]:
    peer = ctranslate2.Translator(folder, intra_threads=torch.get_num_threads())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    source = tokenizer(TEXT)
    words = [tokenizer.convert_ids_to_tokens(source["input_ids"])]
    options = {"beam_size": 1, "min_decoding_length": NEW, "max_decoding_length": NEW}
    return {
        "qcompile": lambda: list(decoder.generate([0], NEW, min_new_tokens=NEW, source=source)),
        "ctranslate2": lambda: peer.translate_batch(words, **options)[0].hypotheses[0],
    }


def measure(row: str) -> None:
    """From the source to the last token."""
    name, is_speech = MODELS[row], "whisper" in row
    kind = "AutoModelForSpeechSeq2Seq" if is_speech else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, kind).from_pretrained(name).eval()
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig())
    decoder = qcompile.compile_decoder(model, 448, cache_dtype="float16")
    with tempfile.TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(name)
        converter.convert(folder, quantization="int8", force=True)
        calls = (whisper if is_speech else t5)(name, decoder, folder)
        if (lengths := {len(call()) for call in calls.values()}) != {NEW}:
            raise RuntimeError(f"the runtimes make {lengths} tokens")
        times = side_by_side(calls, 5, 0.3, 3)
    print_row([row, *times.values(), times["ctranslate2"] / times["qcompile"]])


def main() -> None:
    rows = chosen_rows(__doc__, MODELS)
    print_row(["Model", "qcompile, ms", "CTranslate2, ms", "Ratio"], header=True)
    for row in rows:
        measure(row)


if __name__ == "__main__":
    main()
