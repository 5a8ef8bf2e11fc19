"""Quantizes Whisper to 8 bits, compiles its encoder and decoder, and transcribes a .wav file."""

import argparse
import time

import numpy as np
import transformers
from scipy import signal
from scipy.io import wavfile
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

import qcompile

MODEL = "openai/whisper-base"
RATE, SECONDS = 16000, 30  # of the sound that Whisper takes at one time


def sound_in(path: str) -> np.ndarray:
    rate, samples = wavfile.read(path)
    samples = samples.reshape(len(samples), -1).mean(1)
    samples -= samples.mean()  # files of 8 bits are unsigned
    return signal.resample_poly(samples / max(abs(samples).max(), 1e-9), RATE, rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--language", default="en")
    options = parser.parse_args()
    try:
        sound = sound_in(options.wav)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.wav}: {error}")

    processor = transformers.AutoProcessor.from_pretrained(options.model)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(options.model).eval()
    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    decoder = qcompile.compile_decoder(model, cache_dtype="float16")

    processor.tokenizer.set_prefix_tokens(options.language, "transcribe", predict_timestamps=False)
    start = time.time()
    parts = np.split(sound, range(RATE * SECONDS, len(sound), RATE * SECONDS))
    sources = [processor(part, sampling_rate=RATE) for part in parts]
    prompts = [processor.tokenizer.prefix_tokens] * len(parts)
    answers = decoder.generate_batch(prompts, 224, source=sources)
    print("".join(processor.batch_decode(answers, skip_special_tokens=True)).strip())
    print(f"{len(sound) / RATE:.1f} s of sound in {time.time() - start:.2f} s")


if __name__ == "__main__":
    main()
