"""`generate`: its arguments against transformers' own, and many users of one decoder."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import qcompile
from qcompile.runtime.generation.sampling import Sampler
from qcompile.runtime.generation.settings import Settings, settings_of
from tests.exporter.decoders.test_decoder import language_model

PROMPT = torch.tensor([[5, 9, 100, 9]])


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = language_model(num_hidden_layers=2)
    model.generation_config.eos_token_id = [2, int(model.generate(PROMPT, max_new_tokens=6)[0, -1])]
    return model, qcompile.compile_decoder(model, 200)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 30},
        {"max_length": 7, "pad_token_id": 0, "num_beams": 1, "use_cache": True},
        {"max_new_tokens": 30, "min_new_tokens": 12},
        {"max_new_tokens": 40, "eos_token_id": torch.tensor([1]), "repetition_penalty": 0.6},
        {"max_new_tokens": 40, "min_length": 44, "no_repeat_ngram_size": 1},
        {"max_new_tokens": 9, "suppress_tokens": list(range(90))},
        {"max_new_tokens": 9, "do_sample": False, "temperature": 3.0},
        {"max_new_tokens": 9, "do_sample": True, "top_k": 1},
        {"max_new_tokens": 9, "do_sample": True, "top_k": 0, "min_p": 1.0},
        {"max_new_tokens": 9, "attention_mask": torch.tensor([[0, 0, 1, 1]])},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=3)},
    ],
)
def test_arguments_mean_what_they_do_in_transformers(llama, options):
    model, decoder = llama
    expected = model.generate(input_ids=PROMPT, **options)[0, 4:].tolist()
    assert list(decoder.generate(input_ids=PROMPT, **options)) == expected


def test_the_models_end_tokens_are_stored_and_an_empty_list_means_never(llama):
    decoder = pickle.loads(pickle.dumps(llama[1]))
    assert len(list(decoder.generate(PROMPT, 20))) <= 6
    assert len(list(decoder.generate(PROMPT, 20, eos_token_id=[]))) == 20


def test_the_models_sampling_applies_only_when_asked_for():
    stated = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    assert settings_of({}, stated, 1) == Settings(repetition_penalty=1.1)
    assert settings_of({"do_sample": True}, stated, 1) == Settings(**stated, top_k=50)


def test_each_form_of_a_tokenizers_output(llama):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 5, "b": 9, "_": 0}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    decoder, padded = llama[1], {"padding": "max_length", "max_length": 6, "padding_side": "left"}
    expected = list(decoder.generate([5, 9, 5], 5))
    assert list(decoder.generate(words.encode("a b a"), 5)) == expected
    for form in None, "np", "pt":
        encoded = tokenizer("a b a", return_tensors=form, **padded)
        assert list(decoder.generate(encoded, 5)) == expected
        assert list(decoder.generate(**encoded, max_new_tokens=5)) == expected
        decoder.reset()
        assert int(decoder(encoded).argmax()) == expected[0]


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.85}, [10 / 19, 6 / 19, 3 / 19, 0]),
        ({"min_p": 0.2}, [10 / 19, 6 / 19, 3 / 19, 0]),
        ({"temperature": 0.5, "top_k": 2}, [25 / 34, 9 / 34, 0, 0]),
    ],
)
def test_sampling(options, shares):
    sampler = Sampler(Settings(**{"temperature": 1.0, "seed": 0} | options))
    logits = np.log(np.float32([0.05, 0.15, 0.3, 0.5]))
    counts = np.bincount([sampler(logits) for _ in range(4000)], minlength=4)[::-1]
    np.testing.assert_allclose(counts / 4000, shares, rtol=0.2)


def answer(decoder, prompt, count=12):
    return decoder.generate(prompt, count, eos_token_id=[])


def test_iterators_and_direct_calls_do_not_disturb_each_other(llama):
    decoder, prompts = llama[1], ([5, 6, 7, 8], [190, 100, 3])
    alone = [list(answer(decoder, prompt)) for prompt in prompts]
    together = []
    for pair in zip(*(answer(decoder, prompt) for prompt in prompts), strict=True):
        together.append(pair)
        decoder([1, 2])
        decoder.reset(1)
    assert together == list(zip(*alone, strict=True))


def test_after_generate_the_decoder_holds_that_text(llama):
    decoder = llama[1]
    *_, before, last = answer(decoder, [5, 6], 7)
    paused = answer(decoder, [5, 6], 6)
    next(paused), list(answer(decoder, [9])), list(paused)
    assert decoder.length == 7 and decoder([before]).argmax() == last


def test_threads_get_their_own_answers(llama):
    decoder, prompts = llama[1], [[start, start + 1, 9] for start in range(10, 26)]

    def work(prompt):
        decoder.reset(), decoder(prompt), copy.copy(decoder)
        return list(answer(decoder, prompt, 60))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, prompts)) == list(map(work, prompts))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_goes_on_from_the_same_text(llama, duplicate):
    decoder = llama[1]
    decoder.reset(), decoder(range(30))
    other, expected = duplicate(decoder), decoder([7])
    decoder.reset(), decoder([1] * 40)
    assert other.length == 30 and np.array_equal(other([7]), expected)


def test_a_child_is_not_held_up_by_its_parents_threads(llama):
    decoder = llama[1]
    expected = list(answer(decoder, [5]))
    with ThreadPoolExecutor(1) as pool:
        lock = decoder._cache.lock()
        pool.submit(lock.acquire).result()
        if not (child := os.fork()):
            os._exit(list(answer(decoder, [5])) != expected)
        pool.submit(lock.release).result()
    assert os.waitpid(child, 0)[1] == 0
