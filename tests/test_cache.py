import contextlib
import os
import pty
import shutil
import termios
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import qcompile
from qcompile import api, cache, progress
from qcompile.runtime.format import artifact
from qcompile.targets import find_target
from tests.support.graphs import assert_same, codes, dq

X, W = codes(9, 20), codes(8, 20, dtype=torch.int8)


def layer(weight=W, scale=0.5):
    return lambda x: F.linear(dq(x).flip(0), dq(weight, scale, 0))


@pytest.fixture
def builds(monkeypatch, tmp_path):
    monkeypatch.setenv("QCOMPILE_CACHE_DIR", str(tmp_path))
    calls, build = [], api.build
    monkeypatch.setattr(api, "build", lambda *args: calls.append(args) or build(*args))
    return calls


@pytest.mark.slow
def test_a_second_compilation_builds_nothing(builds):
    first, second = (qcompile.compile(layer(), (X,)) for _ in range(2))
    assert len(builds) == 1 and first.report == second.report
    assert_same(first(X), second(X))


def test_any_change_misses(builds, monkeypatch):
    other = W.clone()
    other[7, 19] ^= 1
    for model, target in [
        (layer(), "cpu"),
        (layer(other), "cpu"),
        (layer(scale=0.25), "cpu"),
        (layer(), "generic"),
    ]:
        qcompile.compile(model, (X,), target)
    monkeypatch.setattr(cache, "_compiler_digest", lambda: b"a later release")
    qcompile.compile(layer(), (X,))
    assert len(builds) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:-9],
        lambda b: b[:-1] + bytes([b[-1] ^ 1]),
        lambda b: b[:40] + b[41:],
    ],
)
def test_a_damaged_entry_is_built_again(builds, tmp_path, damage):
    expected = qcompile.compile(layer(), (X,))(X)
    (entry,) = tmp_path.glob("*.entry")
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert_same(qcompile.compile(layer(), (X,))(X), expected)
    assert len(builds) == 2


def test_readers_see_whole_entries_while_writers_race(builds, tmp_path):
    compiled, key = qcompile.compile(layer(), (X,)), "0" * 64

    def write_and_read(_):
        cache.store(key, compiled.entry.signature, compiled.entry.builds[0])
        return cache.load(key, find_target("cpu"))[0].library

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(200))) == {compiled.entry.program.library}
    assert len(list(tmp_path.glob("*.entry"))) == 2 and not list(tmp_path.glob("*.draft"))


def test_the_oldest_entries_go_and_other_files_stay(builds, tmp_path, monkeypatch):
    qcompile.compile(layer(), (X,))
    (old,) = tmp_path.glob("*.entry")
    (mine := tmp_path / "notes.entry").write_bytes(bytes(10**6))
    os.utime(old, (2**33, 2**33))  # not even a clock that is ahead spares it
    limit = old.stat().st_size * 1.5
    monkeypatch.setenv("QCOMPILE_CACHE_LIMIT", f"{limit / 1024:.1f} KiB")
    qcompile.compile(layer(scale=0.25), (X,))
    assert not old.exists() and mine.exists()
    assert sum(x.stat().st_size for x in tmp_path.iterdir() if x != mine) <= limit * 1.01


def test_an_entry_that_cannot_stay_evicts_nothing(builds, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=4000))
    for key, size in ("a", 300), ("b", 300), ("c", 5000):
        cache.store_note(key * 64, "x" * size)
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "b"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=40000))
    cache.store_note("c" * 64, "x" * 5000)
    assert len(list(tmp_path.iterdir())) == 3
    monkeypatch.setenv("QCOMPILE_CACHE_LIMIT", "plenty")
    with pytest.raises(qcompile.InputError, match="QCOMPILE_CACHE_LIMIT"):
        cache.store_note("d" * 64, "")


def test_a_cache_that_cannot_be_written_is_no_error(monkeypatch):
    monkeypatch.setenv("QCOMPILE_CACHE_DIR", f"{__file__}/folder")
    assert qcompile.compile(layer(), (X,))(X).shape == (9, 8)


def test_progress_shows_on_a_terminal_only(monkeypatch, capsys):
    def model(x):
        return [x.roll(shift) for shift in range(1, 9)]

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    qcompile.compile(model, (X,))
    assert "qcompile" not in capsys.readouterr().err
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(terminal, "w") as stream, contextlib.redirect_stderr(stream):
        qcompile.compile(model, (X,))
        stream.flush()
        assert b"qcompile: scheduling" in os.read(screen, 9999)
    os.close(screen)


def test_a_large_entry_is_written_later_and_a_reader_waits_for_it(builds, monkeypatch):
    monkeypatch.setattr(cache, "_WRITTEN_LATER_BYTES", 0)
    may_write, encode = threading.Event(), artifact.encode
    monkeypatch.setattr(artifact, "encode", lambda x: may_write.wait(60) and encode(x))
    first = qcompile.compile(layer(), (X,))
    assert not list(cache._folder().glob("*.entry"))
    threading.Timer(0.5, may_write.set).start()
    assert_same(qcompile.compile(layer(), (X,))(X), first(X))
    assert len(builds) == 1
