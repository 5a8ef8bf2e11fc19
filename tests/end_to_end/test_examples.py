import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from scipy import signal
from scipy.io import wavfile

from tests.exporter.checkpoints import writing
from tests.support import programs

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, *arguments, stderr=None, **environment):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(
        command,
        check=True,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        env=os.environ | environment,
    ).stdout


def test_embedding_lookup():
    output = output_of("embedding_lookup.py")
    assert "gather+tile" in output and "unfolded" not in output
    assert "Validation ok: equal to eager, bit for bit" in output


def test_embedding_lookup_offline(tmp_path):
    output = output_of("embedding_lookup.py", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert "stand-in" in output and "Validation ok" in output


def test_native_tensors():
    output = output_of("native_tensors.py")
    assert output.count("\nok") == 2 and "per_channel_affine [1, 4, 32, 32] by slice+tile" in output


def test_classify_photos():
    output = output_of("classify_photos.py", stderr=subprocess.STDOUT)
    assert len(output.splitlines()) == 7, output  # three steps, four photos and no library's noise
    assert "cat" in output and "espresso" in output
    assert output.count("eager agrees") >= 3  # one photo has no fitting class, so two run close


def test_beam_cache():
    assert "the cache equals eager's" in output_of("beam_cache.py")


def test_generate_text():
    assert "Paris" in output_of(
        "generate_text.py", "What is the capital of France?", "--tokens", "12"
    )


def test_perplexity(tmp_path):
    (path, model), text = writing.llama_file(tmp_path / "m.gguf"), "The_ferry_is_late."
    (tmp_path / "text").write_text(text)
    tokens = torch.tensor([list(map(writing.WORDS.index, text))])
    output = output_of("perplexity.py", tmp_path / "text", "--model", path)
    expected = model(tokens, labels=tokens).loss.exp().item()
    assert float(output.split()[1].strip(",")) == pytest.approx(expected, rel=0.03)


def test_calibrate_and_convert():
    output = output_of("calibrate_and_convert.py", "--stages", "1")
    rows = [line.split() for line in output.splitlines() if " conv2d " in line]
    assert "ok: " in output and len(rows) == 11
    assert all(float(to_float) > 10 for *_, to_float, _ in rows)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    programs.require("espeak-ng", "npm")
    tmp_path = tmp_path_factory.mktemp("speech")
    # Mirrors of the model may lack its voices. Its makers also ship them in this package.
    subprocess.run(["npm", "pack", "--silent", "kokoro-js@1.2.1"], cwd=tmp_path, check=True)
    shutil.unpack_archive(tmp_path / "kokoro-js-1.2.1.tgz", tmp_path, "gztar")
    voice, path = tmp_path / "package/voices/af_heart.bin", tmp_path / "speech.wav"
    output_of(
        "speak.py", "This voice was compiled to integer kernels.", "--voice", voice, "-o", path
    )
    return path


def test_speak_and_transcribe(speech):
    words = re.findall(r"\w+", output_of("transcribe.py", speech).splitlines()[0].lower())
    assert " ".join(words) == "this voice was compiled to integer kernels"
    rate, samples = wavfile.read(speech)
    listener = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    heard = listener(signal.resample_poly(samples / 2**15, 16_000, rate).astype("float32"))
    assert "this voice was compiled" in heard["text"].lower()
