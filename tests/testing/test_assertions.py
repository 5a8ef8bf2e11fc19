"""The assertions, the snapshots and the pytest plugin."""

import subprocess
import sys
from collections import OrderedDict

import pytest
import torch

import qcompile
from qcompile import api, testing
from qcompile.dump import Dump
from qcompile.exporter.fx.native import value as native_exporter
from qcompile.passes import pipeline
from qcompile.targets import find_target
from qcompile.testing import snapshots
from tests.support.graphs import codes, dq, native, q
from tests.support.models import pt2e
from tests.support.onnx_graphs import lookup_model, model_of

pytest_plugins = ["pytester"]
X = codes(4, 40)


def chain(scale=0.1, result=0.1):
    return qcompile.compile(lambda x: q(dq(x, scale, 3).flip(0), result, 3), (X,))


def test_each_assertion_can_fail():
    folded, unfolded = chain(), qcompile.compile(lambda x: q(dq(x).flip(0) + dq(x)), (X,))
    testing.assert_fully_folded(folded)
    testing.assert_ops(folded, ["slice"])
    testing.assert_kernels(folded, {"vector runs": 1, "dequantize": 0})
    calls = iter(range(9))
    for failing, message in (
        (lambda: testing.assert_fully_folded(unfolded), "add combines several tensors"),
        (lambda: testing.assert_ops(folded, ["gather"]), r"but they are \['slice'\]"),
        (lambda: testing.assert_ops(folded, {"slice": 2}), "there are {'slice': 1}"),
        (lambda: testing.assert_kernels(folded, []), r"but they are \['slice'\]"),
        (lambda: testing.assert_kernels(folded, {"slice": 0}), "found {'slice': 1}"),
        (lambda: testing.assert_matches_eager(lambda x: x + next(calls), (X,)), "MISMATCH"),
    ):
        with pytest.raises(AssertionError, match=message):
            failing()


def test_a_snapshot_changes_with_any_scale_even_one_that_folds_away():
    texts = [
        snapshots.snapshot_text(model)
        for model in (chain(), chain(), chain(0.2, 0.2), chain(0.1, 0.1000001))
    ]
    assert texts[0] == texts[1] and len(set(texts)) == 3


def test_a_snapshot_does_not_depend_on_the_target_or_on_pytorchs_rounding(monkeypatch):
    def text(adds_first, target):
        monkeypatch.setattr(native_exporter, "_adds_zero_point_first", lambda bulk: adds_first)
        model = qcompile.compile(
            lambda x: torch.quantize_per_tensor(x.dequantize().tanh(), 0.5, 1, x.dtype),
            (native(9),),
            target,
        )
        return snapshots.snapshot_text(model)

    assert text(True, "cpu") == text(False, "generic")


def attention(x):
    return (x @ x.mT / 4).softmax(-1) @ x


def test_a_snapshot_and_assert_ops_catch_a_lost_attention_kernel(monkeypatch, tmp_path):
    x, path = torch.randn(1, 2, 9, 16), tmp_path / "graph.txt"
    compiled = qcompile.compile(attention, (x,))
    snapshots.check(compiled, path, update=True)
    testing.assert_ops(compiled, {"attention": 1, "exp": 0})
    monkeypatch.setattr(pipeline, "fuse_attention", lambda _: None)
    compiled = qcompile.compile(attention, (x,))
    with pytest.raises(AssertionError, match="\n-%attention0"):
        snapshots.check(compiled, path, update=False)
    with pytest.raises(AssertionError):
        testing.assert_ops(compiled, {"attention": 1})


def test_a_snapshot_shows_the_graph_that_is_lowered():
    """With its activations rounded in blocks, for the grouped integer kernel."""
    model = model_of(
        """(float[3, 64] x) => (float[3, 16] y) {
            y = com.microsoft.MatMulNBits<K=64, N=16, bits=4, block_size=32, accuracy_level=4>(
                x, w, s) }""",
        w=codes(16, 2, 16).numpy(),
        s=torch.rand(32).numpy(),
    )
    dump = Dump()
    compiled = api.compile_captured(api.capture(model, None), [find_target("cpu")], dump)
    last = max(name for name in dump.files if name.startswith("graph-"))
    assert " = quantize(" in dump.files[last]
    assert dump.files[last] in snapshots.snapshot_text(compiled)


def parameters_of(compiled):
    return snapshots.snapshot_text(compiled).partition("\nparameters\n")[2].splitlines()


def test_each_scale_has_the_name_of_its_layer():
    x = torch.randn(2, 8)
    layers = OrderedDict(first=torch.nn.Linear(8, 8), second=torch.nn.Linear(8, 4))
    lines = parameters_of(qcompile.compile(pt2e(torch.nn.Sequential(layers), (x,)), (x,)))
    names = [line.partition(": ")[0] for line in lines]
    assert names == sorted(names) and set(names) == set(layers)

    model = lookup_model()
    model.graph.node[0].name = "two\nlines"
    first, second = parameters_of(qcompile.compile(model))
    assert first.startswith("node 'two\\nlines': dequantize: scale float32(0.0299")
    assert second.startswith("node 'picked': quantize: scale float32(0.0199")


def test_the_scales_of_a_branch_are_listed():
    def model(choice, x):
        return torch.cond(choice, lambda x: q(dq(x, 0.25, 3), 0.25, 3), torch.neg, (x,))

    lines = parameters_of(qcompile.compile(model, (torch.tensor(True), X)))
    assert sum("(0.25)" in line for line in lines) == 2


def test_what_editors_do_to_a_snapshot_changes_nothing(tmp_path):
    compiled, path = chain(), tmp_path / "graph.txt"
    text = snapshots.snapshot_text(compiled)
    for data in (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        text.rstrip().encode(),
    ):
        path.write_bytes(data)
        snapshots.check(compiled, path, update=True)
        assert path.read_bytes() == data
    path.write_text(text.replace("version 2", "version 3"))
    with pytest.raises(AssertionError, match="upgrade qcompile"):
        snapshots.check(compiled, path, update=True)


SUITE = """
import pytest, torch, qcompile
@pytest.mark.parametrize("name", ["../a", "../A"])
def test_graph(graph_snapshot, name):
    graph_snapshot(qcompile.compile(lambda x: x * {factor}, (torch.ones(2),)))
"""


def test_the_plugin_writes_compares_and_shows_the_difference(pytester):
    def run(factor, *flags):
        pytester.makepyfile(test_model=SUITE.format(factor=factor))
        return pytester.inline_run("-p", "no:cacheprovider", *flags)

    assert "--qcompile-update" in run(2).getfailures()[0].longreprtext
    run(2, "--qcompile-update").assertoutcome(passed=2)
    assert len(list((pytester.path / "__snapshots__" / "test_model").iterdir())) == 2
    run(2).assertoutcome(passed=2)
    text = run(3.5).getfailures()[0].longreprtext
    assert "-%mul0: float32[2] = mul(%input0, float32(2.0))" in text and "+%mul0" in text


def test_the_plugin_imports_nothing_heavy():
    check = "import sys, qcompile.pytest_plugin; assert not {'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
