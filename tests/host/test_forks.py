"""A child that is forked while another thread builds can still build."""

import faulthandler
import os
import threading

import numpy as np
import pytest
import torch

import qcompile
from qcompile import api
from qcompile.host import forks
from tests.support.onnx_graphs import model_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def session_call():
    model = model_of("(float[n] a, float[n] b) => (float[m] y) { y = Add(a, b) }")
    session = qcompile.InferenceSession(model.SerializeToString())
    feeds = {"a": np.ones(3, "f"), "b": np.ones(1, "f")}
    return lambda: session.run(None, feeds)[0].tolist() == [2, 2, 2]


def torch_call():
    shapes = ({0: torch.export.Dim.AUTO},)
    compiled = qcompile.compile(lambda x: x[:2] + 1, (torch.ones(5),), dynamic_shapes=shapes)
    return lambda: compiled(torch.ones(1)).tolist() == [2]


def holds_in_a_child(call):
    if not (child := os.fork()):
        try:
            faulthandler.dump_traceback_later(120, exit=True, file=2)
            os._exit(not call())
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("make", [session_call, torch_call])
def test_a_fork_waits_for_a_variant(make, monkeypatch):
    call, has_begun, built, build = make(), threading.Event(), [], api.build

    def watched(*arguments):
        has_begun.set()
        built.append(build(*arguments))
        return built[-1]

    monkeypatch.setattr(api, "build", watched)
    monkeypatch.setattr(forks, "_IDLE_SHARE", 0)
    (builder := threading.Thread(target=call)).start()
    assert has_begun.wait(120)
    assert holds_in_a_child(lambda: len(built) == 1 and call() and len(built) == 1)
    builder.join()


def test_a_build_that_waits_for_the_fork_does_not_block_it(monkeypatch):
    call, build = session_call(), api.build
    has_begun, has_forked = threading.Event(), threading.Event()

    def stalled(*arguments):
        if not has_begun.is_set():
            has_begun.set()
            has_forked.wait()
        return build(*arguments)

    monkeypatch.setattr(api, "build", stalled)
    monkeypatch.setattr(forks, "_STALL_SECONDS", 0.2)
    monkeypatch.setattr(forks, "_IDLE_SHARE", 100)
    (builder := threading.Thread(target=call)).start()
    assert has_begun.wait(120)
    try:
        assert holds_in_a_child(call)
    finally:
        has_forked.set()
        builder.join()
