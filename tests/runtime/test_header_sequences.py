"""Stepping a decoder's sequence from `qcompile.h`."""

import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import qcompile
from tests.exporter.decoders.test_decoder import language_model, long_rotary_model
from tests.exporter.decoders.test_recurrent import hybrid
from tests.runtime.test_header import STORED, on_x86
from tests.support import c_runner


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequence")
    source = Path(__file__).with_name("header_sequence.c")
    c_runner.build(source, folder / "steps", "-xc++", "-fsanitize=address", compiler="g++")

    def stepped(decoder, *steps):
        decoder.save(folder / "m.qcm")
        words = [",".join(map(str, x)) if isinstance(x, list) else f"-{x}" for x in steps]
        return subprocess.run([folder / "steps", folder / "m.qcm", *words], capture_output=True)

    return stepped


def in_python(decoder, *steps):
    results = [decoder(x) if isinstance(x, list) else decoder.reset(x) for x in steps]
    return np.concatenate([x for x in results if x is not None])


@pytest.mark.slow
def test_steps_have_pythons_bits_and_a_bad_one_changes_nothing(run):
    decoder = qcompile.compile_decoder(language_model(num_hidden_layers=1), 300, cache_dtype="int8")
    good = [at % 200 for at in range(290)], [5], 63, [7, 8]
    done = run(decoder, *good[:2], [1] * 10, [200], 292, *good[2:])
    assert (done.returncode, done.stdout) == (0, in_python(decoder, *good).tobytes())
    causes = "would pass max_length", "token 200", "cannot keep 292"
    assert all(a in b for a, b in zip(causes, done.stderr.decode().splitlines(), strict=True))


@pytest.mark.slow
def test_the_switch_of_rotary_factors_in_both_directions(run):
    decoder = qcompile.compile_decoder(long_rotary_model("phi3"), 48)
    steps = list(range(20)), [3], [4], [5, 6], 9, [7]
    assert run(decoder, *steps).stdout == in_python(decoder, *steps).tobytes()


@pytest.mark.slow
def test_recurrent_state_goes_on_and_is_computed_again_after_a_reset(run):
    decoder = qcompile.compile_decoder(hybrid("qwen3_5_text"), 300)
    steps = [at % 200 for at in range(270)], [5], 271, [6], 63, [7, 8]
    assert run(decoder, *steps).stdout == in_python(decoder, *steps).tobytes()


@on_x86
def test_a_stored_decoder_with_a_cache_of_its_own(run):
    decoder, steps = pickle.loads((STORED / "version-1-decoder.pickle").read_bytes()), ([1, 5], [9])
    assert run(decoder, *steps).stdout == in_python(decoder, *steps).tobytes()


@on_x86
def test_another_model_is_refused(run):
    assert b"not a decoder" in run(qcompile.load(STORED / "version-2.qcm")).stdout
    assert b"has an encoder" in run(qcompile.load(STORED / "version-4-encoder.qcm")).stdout
