"""Sequences that share a decoder's steps and its pool of blocks."""

import gc
import pickle
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchao import quantization as ao

import qcompile
from qcompile.lowering.cpu.attention import paged
from qcompile.runtime.decoder import Decoder
from qcompile.targets import find_target
from tests.exporter.checkpoints import writing
from tests.exporter.decoders.test_decoder import language_model

LENGTH, BLOCK = 600, 64
TEXT = np.random.default_rng(0).integers(3, 200, LENGTH).tolist()
W4A8 = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))


@pytest.fixture(scope="module")
def built():
    torch.manual_seed(0)
    model = language_model(num_hidden_layers=2)
    return model, qcompile.compile_decoder(model, LENGTH).model


@pytest.fixture
def decoder(built):
    return Decoder(built[1])


def block_bytes(decoder):
    (text := Decoder(decoder.model))([1])
    return text.cache_bytes


def counted_steps(decoder, monkeypatch):
    """Gives a list that gets, for each step, its parts' numbers of tokens."""
    steps, compute = [], decoder._cache.compute

    def counting(parts):
        steps.append([x.stop - x.text.cached for x in parts])
        return compute(parts)

    monkeypatch.setattr(decoder._cache, "compute", counting)
    return steps


def alone(decoder, prompt, count):
    return list(Decoder(decoder.model).generate(prompt, count))


@pytest.mark.slow
def test_every_rows_logits_follow_eager(built, decoder):
    expected = built[0](torch.tensor([TEXT])).logits[0]
    decoder(TEXT[:5])
    np.testing.assert_allclose(decoder(TEXT[5:], all_logits=True), expected[5:], rtol=0, atol=2e-3)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("afrd"), st.integers(0, 999), st.integers(1, 150))))
def test_any_steps_forks_and_resets_keep_each_texts_bits(built, actions):
    decoder = Decoder(built[1])
    texts = {decoder.sequence(): []}
    for kind, which, count in actions:
        chosen = list(texts)[which % len(texts)]
        if kind == "f":
            texts[chosen.fork()] = texts[chosen].copy()
        elif kind == "r":
            chosen.reset(kept := which % (chosen.length + 1))
            del texts[chosen][kept:]
        elif kind == "d" and len(texts) > 1:
            del texts[chosen]
        elif news := {
            x: TEXT[which % 400 + at :][: count if x is chosen else 1]
            for at, x in enumerate(texts)
            if x.length + count <= LENGTH
        }:
            for (x, new), logits in zip(news.items(), decoder.step(news), strict=True):
                texts[x] += new
                assert np.array_equal(logits, Decoder(built[1])(texts[x]))


WIDE = {"hidden_size": 128, "intermediate_size": 1600, "num_hidden_layers": 1}
KINDS = {
    "w4a8": {"config": W4A8},
    "w8a8": {"config": ao.Int8DynamicActivationInt8WeightConfig()},
    "w4": {"config": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))},
    "float": {"config": False},
    "bfloat16": {"dtype": torch.bfloat16},
    "sinks": {"family": "gpt_oss", "num_hidden_layers": 3, "intermediate_size": 96},
    "experts": {"family": "mixtral", "num_local_experts": 4, "intermediate_size": 96},
}


def has_the_same_bits_in_any_pieces(decoder):
    whole, text = decoder(TEXT[:300], all_logits=True), decoder.sequence()
    for start, stop in pairwise([0, 1, 3, 6, 10, 15, 23, 32, 49, 82, 255, 257, 299, 300]):
        assert np.array_equal(text(TEXT[start:stop], all_logits=True), whole[start:stop]), start


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "target"),
    [(x, "cpu") for x in KINDS] + [("w4a8", "x86-avx2"), ("w4", "x86-avx2"), ("w4a8", "generic")],
)
def test_bits_do_not_depend_on_the_number_of_rows(kind, target):
    if find_target(target).missing_here():
        pytest.skip(f"needs {target}")
    model = language_model(**WIDE | KINDS[kind])
    has_the_same_bits_in_any_pieces(qcompile.compile_decoder(model, 300, target))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q6_K"])
def test_nor_do_those_of_a_gguf_file(kind, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "max_position_embeddings": 300}
    model = writing.tiny(num_hidden_layers=1, **sizes)
    tensors = writing.tensors_of(model, "llama", quantizes=False)
    for name, (x, _) in tensors.items():
        if x.ndim == 2:
            tensors[name] = writing.random_blocks(kind, x.shape), writing.Kind[kind]
    path = writing.write(tmp_path / "m.gguf", "llama", writing.keys_of(model.config), tensors)
    has_the_same_bits_in_any_pieces(qcompile.compile_decoder(path))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "size", "least_db"), [("float16", 2, 50), ("int8", 1, 28)])
def test_a_narrow_cache_is_small_and_close(dtype, size, least_db):
    model = language_model(num_hidden_layers=2, head_dim=64, initializer_range=0.1)
    decoder = qcompile.compile_decoder(model, 300, cache_dtype=dtype)
    has_the_same_bits_in_any_pieces(decoder)
    assert decoder.cache_bytes == 2 * 2 * 2 * 320 * (64 * size + 4 * (dtype == "int8"))
    expected = model(torch.tensor([TEXT[:300]])).logits[0]
    actual = decoder.sequence()(TEXT[:300], all_logits=True)
    assert least_db < writing.decibels(actual, expected) < 90
    assert qcompile.validate(decoder, model, (TEXT[:20],)).ok


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_scale_for_a_whole_call_is_not_shared_with_other_sequences():
    model = language_model(config=False, num_hidden_layers=1)
    model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    decoder = qcompile.compile_decoder(model, 48)
    together = decoder.step({decoder.sequence(): TEXT[:3], decoder.sequence(): TEXT[3:40]})
    assert np.array_equal(together[0], decoder.sequence()(TEXT[:3]))
    np.testing.assert_allclose(
        together[0], model(torch.tensor([TEXT[:3]])).logits[0, -1], atol=2e-3
    )
    with pytest.raises(qcompile.UnsupportedError, match="mixes the tokens of a call"):
        qcompile.compile_decoder(model, 48, cache_dtype="int8")


def tall_bands_match_short_ones(dtype, target, **options):
    """Whether whole pieces of a prompt, which widen each span once, give the bits of small ones."""
    heads = {"num_attention_heads": 12, "num_key_value_heads": 2, "hidden_size": 96}
    model = language_model(num_hidden_layers=1, max_position_embeddings=1200, **heads, **options)
    decoder, tokens = qcompile.compile_decoder(model, 1200, target, cache_dtype=dtype), TEXT * 2
    text = decoder.sequence()
    pieces = [text(tokens[at : at + 20], all_logits=True) for at in range(0, 1200, 20)]
    return np.array_equal(decoder(tokens, all_logits=True), np.concatenate(pieces))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "target", "options"),
    [
        ("float16", "cpu", {"head_dim": 80}),
        ("int8", "x86-avx2", {"head_dim": 64}),
        ("bfloat16", "generic", {"head_dim": 24, "family": "mistral", "sliding_window": 600}),
    ],
)
def test_widening_a_span_once_keeps_the_bits(dtype, target, options):
    if find_target(target).missing_here():
        pytest.skip(f"needs {target}")
    assert tall_bands_match_short_ones(dtype, target, **options)


@pytest.mark.slow
def test_tall_bands_read_the_widened_span(monkeypatch):
    monkeypatch.setattr(paged._Spans, "_widen", lambda self, wide: None)
    assert not tall_bands_match_short_ones("float16", "cpu", head_dim=16)


def test_memory_follows_the_tokens_and_forks_share_it(decoder):
    size, text = block_bytes(decoder), decoder.sequence()
    text(TEXT[: 2 * BLOCK + 1])
    forks = [text.fork() for _ in range(9)]
    assert decoder.cache_bytes == 3 * size
    forks[0]([5])  # it copies the last block
    assert decoder.cache_bytes == 4 * size
    del forks
    text.reset(BLOCK)
    assert decoder.cache_bytes == size
    del text
    assert decoder.cache_bytes == 0


def test_a_step_past_the_budget_changes_nothing(decoder):
    decoder.cache_budget = 2 * block_bytes(decoder)
    a, b = decoder.sequence(), decoder.sequence()
    decoder.step({a: TEXT[:BLOCK], b: TEXT[:9]})
    with pytest.raises(qcompile.InputError, match="cache_budget"):
        decoder.step({b: [4], a: [3]})
    assert (a.length, b.length) == (BLOCK, 9)
    assert np.array_equal(b([5]), Decoder(decoder.model)([*TEXT[:9], 5]))
    with pytest.raises(qcompile.InputError, match="cache_budget"):
        next(decoder.generate([1]))


def test_under_a_small_budget_answers_take_turns(decoder):
    prompts = [TEXT[at : 2 * at + 40] for at in range(0, 100, 9)]
    expected = [alone(decoder, x, 40) for x in prompts]
    decoder.cache_budget = 4 * block_bytes(decoder)
    assert decoder.generate_batch(prompts, 40) == expected
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda x: list(decoder.generate(x, 40)), prompts)) == expected
    together = zip(*(decoder.generate(x, 40) for x in prompts), strict=True)
    assert list(map(list, zip(*together, strict=True))) == expected
    assert decoder.cache_bytes <= decoder.cache_budget


def test_a_later_turn_computes_only_its_new_tokens(decoder, monkeypatch):
    first = list(decoder.generate(TEXT[:150], 5))
    list(decoder.generate([9, 9], 2))
    steps, turn = counted_steps(decoder, monkeypatch), [*TEXT[:150], *first, 7, 8]
    assert list(decoder.generate(turn, 2)) == alone(decoder, turn, 2)
    assert steps == [[3], [1]]


def test_a_batch_shares_its_steps(decoder, monkeypatch):
    prompts, steps = [TEXT[at : 2 * at + 1] for at in range(8)], counted_steps(decoder, monkeypatch)
    assert decoder.generate_batch(prompts, 6) == [alone(decoder, x, 6) for x in prompts]
    assert list(map(len, steps)) == [8] * 6
    sampled = decoder.generate_batch(prompts, 6, temperature=2.0, seed=3)
    assert sampled == [list(decoder.generate(x, 6, temperature=2.0, seed=3)) for x in prompts]
    assert [len(x) for x in decoder.generate_batch([TEXT[:-2], [1]], 9)] == [3, 9]
    with pytest.raises(IndexError, match="prompt 1: token 200"):
        decoder.generate_batch([[1], [200]])


def test_waiting_threads_share_a_step(decoder, monkeypatch):
    prompts, queue = [[x] for x in range(3, 9)], decoder._scheduler._queue()
    compute, sizes = decoder._cache.compute, []

    def first_waits_for_all(parts):
        sizes.append(len(parts))
        for _ in range(3000 * (len(sizes) == 1)):
            if len(queue.waiting) < len(prompts):
                threading.Event().wait(0.01)
        return compute(parts)

    answers = [decoder.generate(x, 2) for x in prompts]
    list(map(next, answers))
    monkeypatch.setattr(decoder._cache, "compute", first_waits_for_all)
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(next, answers)) == [alone(decoder, x, 2)[1] for x in prompts]
    assert len(sizes) <= 2 and sum(sizes) == len(prompts)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("is_done", [False, True])
def test_an_interrupted_step_harms_no_other_text(decoder, monkeypatch, error, is_done):
    other, text, compute = decoder.generate([4, 5], 6), decoder.sequence(), decoder._cache.compute
    start, _ = next(other), text([7])

    def failing(parts):
        if is_done:
            compute(parts)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(decoder._cache, "compute", failing)
        for call in lambda: text(TEXT[:99]), lambda: decoder.generate_batch([[4, 5, 6], [9]]):
            with pytest.raises(error):
                call()
    assert [start, *other] == alone(decoder, [4, 5], 6)
    assert np.array_equal(text([8]), Decoder(decoder.model)([7, 8]))


@pytest.mark.slow
def test_64_threads_with_abandoned_iterators_and_forks(decoder):
    decoder.cache_budget = 400 * block_bytes(decoder)

    def work(seed, decoder=decoder):
        choose = random.Random(seed).randrange
        prompt = TEXT[choose(3) :][: choose(1, 200)]
        if seed % 5:
            return list(islice(decoder.generate(prompt, choose(1, 40)), choose(1, 50)))
        (text := decoder.sequence())(prompt)
        return [int(x([choose(200)]).argmax()) for x in (text.fork(), text.fork(), text)]

    with ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(work, range(640)))
    assert answers == [work(seed, Decoder(decoder.model)) for seed in range(640)]


@pytest.mark.slow
def test_memory_is_flat_over_10000_requests(decoder):
    choose = random.Random(0).randrange

    def serve(count):
        for _ in range(count):
            next(decoder.generate([choose(200) for _ in range(choose(1, 9))], 3))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], decoder._cache._pool.capacity

    serve(8000)
    tracemalloc.start()
    try:
        before, after = serve(500), serve(1500)
    finally:
        tracemalloc.stop()
    assert after[0] < before[0] + 50_000 and after[1] == before[1] <= 128


def test_wrong_uses(decoder):
    text, foreign = decoder.sequence(), Decoder(decoder.model).sequence()
    for additions, cause in ({}, "one or more"), ([text], "mapping"), ({foreign: [1]}, "this"):
        with pytest.raises(qcompile.InputError, match=cause):
            decoder.step(additions)
    with pytest.raises(qcompile.InputError, match="pickled"):
        pickle.dumps(text)
    with pytest.raises(qcompile.InputError, match="number of bytes"):
        decoder.cache_budget = "4G"
