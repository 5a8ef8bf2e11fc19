"""A session on an ONNX language model, whose cache grows in place."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qcompile
from tests.support.onnx_language_models import POSITIONS, feeds_for, language_model


@pytest.fixture(scope="module")
def sessions():
    model = language_model().SerializeToString()
    return qcompile.InferenceSession(model), onnxruntime.InferenceSession(model)


def agreed(sessions, feeds, tolerance=2e-5):
    ours, theirs = (x.run(None, feeds) for x in sessions)
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max(), strict=True)
    return ours


def test_a_loop_copies_no_cache_and_builds_nothing_else(sessions):
    _, *first = agreed(sessions, feeds_for([5, 6, 7]))
    later = first
    for token in range(9):
        _, *later = agreed(sessions, feeds_for([token], later))
    assert all(map(np.shares_memory, first, later)) and later[0].shape == (1, 2, 12, 16)
    with pytest.raises(ValueError, match="read-only"):
        first[0][...] = 0
    del later  # so its tokens may be written over
    views = [x[:, :, :] for x in first]
    assert np.shares_memory(first[0], agreed(sessions, feeds_for([99], views))[1])


STEPS = st.tuples(st.integers(0, 99), st.sampled_from([1, 1, 2, 130]), st.sampled_from("kkdcs"))


@settings(max_examples=40)
@given(st.lists(STEPS, max_size=8))
def test_every_returned_array_stays_as_it_was(sessions, steps):
    """A step goes on from any earlier result, as it is, cut short or with two caches swapped."""
    kept = [agreed(sessions, feeds_for([1, 2]))[1:]]
    copies = [[x.copy() for x in kept[0]]]
    for which, count, action in steps:
        pasts = kept[which % len(kept)]
        pasts = [x[:, :, :-1] for x in pasts] if action == "c" else pasts
        pasts = [pasts[0], pasts[2], pasts[1], pasts[3]] if action == "s" else pasts
        if pasts[0].shape[2] + count < POSITIONS:
            kept.append(agreed(sessions, feeds_for([which] * count, pasts))[1:])
            copies.append([x.copy() for x in kept[-1]])
        if action == "d" and len(kept) > 1:
            del kept[which % len(kept)], copies[which % len(copies)]
    np.testing.assert_equal(kept, copies)


def test_threads_that_go_on_from_one_past(sessions):
    _, *start = sessions[0].run(None, feeds_for([5, 6, 7]))

    def answer(token):
        pasts = start
        for _ in range(20):
            logits, *pasts = sessions[0].run(None, feeds_for([token], pasts))
        return logits

    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(answer, range(16))), list(map(answer, range(16))))


@pytest.mark.slow
def test_padding_batches_and_mistakes_go_to_the_general_build():
    model = language_model().SerializeToString()
    sessions = qcompile.InferenceSession(model), onnxruntime.InferenceSession(model)
    _, *pasts = agreed(sessions, feeds := feeds_for([5, 6, 7]))
    assert sessions[0]._models._general is None
    assert agreed(sessions, {name: np.concatenate([x, x]) for name, x in feeds.items()})[
        1
    ].flags.writeable
    agreed(sessions, feeds_for([8], pasts) | {"attention_mask": np.array([[1, 1, 1, 0]])})
    with pytest.raises(IndexError, match="999"):
        sessions[0].run(None, feeds_for([999], pasts))
    with pytest.raises(IndexError):
        sessions[0].run(None, feeds_for([1] * POSITIONS, pasts))
    with pytest.raises(qcompile.InputError, match="dtype int64"):
        sessions[0].run(None, feeds_for([1.0], pasts))
    with pytest.raises(qcompile.InputError):
        sessions[0].run(None, feeds_for([1], [*pasts[:3], pasts[3][:, :, 1:]]))
    agreed(sessions, feeds_for([8], pasts))


@pytest.mark.slow
def test_float16_with_a_window():
    model = language_model("float16", ", local_window_size=4").SerializeToString()
    sessions = qcompile.InferenceSession(model), onnxruntime.InferenceSession(model)
    _, *first = agreed(sessions, feeds_for(list(range(20)), dtype=np.float16), 4e-3)
    assert np.shares_memory(first[0], agreed(sessions, feeds_for([5], first), 4e-3)[1])
