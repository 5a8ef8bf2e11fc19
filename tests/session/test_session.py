"""`InferenceSession` beside ONNX Runtime's, and onnx's backend interface."""

import os
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.backend.test
import pytest
import torch

import qcompile
from qcompile import api, onnx_backend
from qcompile.errors import VaryingInputError
from qcompile.runtime.calls import threads
from qcompile.session import session as session_module
from qcompile.session import specialising
from tests.support.onnx_graphs import model_of
from tests.support.processes import run_without_compiler

onnxruntime = pytest.importorskip("onnxruntime")  # after onnx_graphs turns telemetry off
CONCAT = "(float[b,s] x, float[b,s] m) => (float[b,t] y) { y = Concat<axis=1>(x, m) }"


def f(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], api.build
    monkeypatch.setattr(api, "build", lambda *args: calls.append(0) or build(*args))
    return calls


def sessions(model):
    data = model.SerializeToString()
    return qcompile.InferenceSession(data), onnxruntime.InferenceSession(data)


def assert_alike(pair, *calls, names=None):
    for feeds in calls:
        ours, theirs = (session.run(names, feeds) for session in pair)
        assert type(ours) is list
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)


@pytest.fixture(scope="module")
def described():
    model = model_of(
        """(int32[n,?,3] x, double s, float[2] w)
        => (int32[a,b,c] y, double z, float[?] v, bool[?,?,?] k)
        { y = Neg(x) z = Neg(s) v = Neg(w) k = Less(x, x) }""",
        w=np.float32([1, 2]),
    )
    model.producer_name, model.doc_string, model.graph.doc_string = "maker", "outer", "inner"
    onnx.helper.set_model_props(model, {"alphabet": "añ中"})
    return model, sessions(model)


def description(session):
    meta = session.get_modelmeta()
    fields = "custom_metadata_map producer_name domain description graph_name graph_description"
    return (
        [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())],
        [getattr(meta, name) for name in (*fields.split(), "version")],
        session.get_providers(),
    )


def test_names_types_shapes_and_metadata_are_onnx_runtimes(described, tmp_path):
    model, (ours, theirs) = described
    qcompile.compile(model).save(tmp_path / "m.qcm")
    stored = [
        qcompile.InferenceSession(tmp_path / "m.qcm"),
        qcompile.InferenceSession((tmp_path / "m.qcm").read_bytes(), native_code=True),
    ]
    for session in ours, *stored:
        assert description(session) == description(theirs)
        assert_alike(
            (session, theirs), {"x": [[[1, -2, 3.5]]], "s": np.array(2.0)}, names=["k", "y"]
        )
    assert [x.name for x in ours.get_overridable_initializers()] == ["w"]


def test_an_initializer_can_be_overridden_and_an_ort_value_fed(described):
    x = onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((2, 1, 3), np.int32))
    feeds = {"x": x, "s": np.array(2.0)}
    assert_alike(described[1], feeds | {"w": f(2)}, feeds, feeds | {"w": -f(2)})


@pytest.mark.parametrize(
    ("names", "change", "message"),
    [
        (["q"], {}, "no output 'q'"),
        ("y", {}, "must be a list"),
        (None, {"q": f(1)}, "no input 'q'"),
        (None, {"x": f(1, 1, 3)}, "'x' must have dtype int32, not float32"),
        (None, {"x": [[[1, 2]]]}, r"shape \['n', None, 3\], not \[1, 1, 2\]"),
        (None, {"x": [[[2**40, 1, 1]]]}, "no array of int32"),
        (None, {"x": [[[1], 2]]}, "no array of int32"),
        (None, {"s": None}, "not NoneType"),
    ],
)
def test_a_wrong_call_is_named_and_builds_nothing(described, builds, names, change, message):
    session = described[1][0]
    with pytest.raises(qcompile.InputError, match=message):
        session.run(names, {"x": [[[1, 2, 3]]], "s": 1.0} | change)
    with pytest.raises(ValueError, match=r"\['s'\] are missing"):
        session.run(None, {"x": [[[1, 2, 3]]]})
    assert not builds


@pytest.mark.parametrize("is_stored", [False, True])
def test_only_feeds_like_earlier_ones_skip_the_checks(is_stored, monkeypatch, tmp_path):
    model = model_of(
        """(float[n,3] x, int64[k] at) => (float[k,3] y, float[n,3] z)
        { y = Gather(x, at) z = Neg(x) }"""
    )
    qcompile.compile(model).save(tmp_path / "m.qcm")
    ours, theirs = sessions(model)
    pair = qcompile.InferenceSession(tmp_path / "m.qcm") if is_stored else ours, theirs
    feeds, longer = ({"x": f(n, 3), "at": np.int64([1, 0])} for n in (3, 5))
    assert_alike(pair, feeds, longer)
    checks, check = [], session_module.checked_feeds
    monkeypatch.setattr(session_module, "checked_feeds", lambda *x: checks.append(0) or check(*x))
    assert_alike(pair, feeds | {"x": -f(3, 3)}, longer, feeds)
    assert_alike(pair, feeds, names=["z"])
    with pytest.raises(IndexError, match="index 3 is out of range"):
        pair[0].run(None, feeds | {"at": np.int64([1, 3])})
    assert not checks
    assert_alike(pair, feeds | {"x": f(3, 3).T}, feeds | {"x": f(3, 3)[::-1]})
    for wrong, message in [
        (feeds | {"x": f(3, 3).view(np.int32)}, "dtype float32, not int32"),
        (feeds | {"q": f(1)}, "no input 'q'"),
        ({"x": feeds["x"], "q": feeds["at"]}, r"\['at'\] are missing"),
        (feeds | {"x": torch.ones(3, 3)}, "must be an array or a list, not Tensor"),
    ]:
        with pytest.raises(qcompile.InputError, match=message):
            pair[0].run(None, wrong)


def test_one_variant_serves_all_sizes_that_break_the_same_assumption(builds):
    pair = sessions(model_of(CONCAT))
    calls = [{"x": f(b, s), "m": f(b, t)} for b, s, t in [(2, 3, 3), (2, 3, 5), (4, 9, 2)]]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda feeds: assert_alike(pair, feeds), calls * 2))
    with pytest.raises(qcompile.InputError, match="m has 3 on axis 0"):
        pair[0].run(None, {"x": f(2, 3), "m": f(3, 3)})
    assert_alike(pair, calls[1])
    assert len(builds) <= 3


def test_a_size_of_one_broadcasts():
    pair = sessions(model_of("(float[a,3] x, float[b,3] z) => (float[c,3] y) { y = Add(x, z) }"))
    assert_alike(pair, {"x": f(4, 3), "z": f(4, 3)}, {"x": f(4, 3), "z": f(1, 3)})


def test_unknown_ranks_and_operands_that_must_be_constant_wait_for_the_call(monkeypatch):
    monkeypatch.setattr(specialising, "MOST_VARIANTS", 2)
    pair = sessions(
        model_of("(float[] x, int64[1] axes) => (float[] y) { y = ReduceMax(x, axes) }")
    )
    assert_alike(pair, *({"x": f(2, 3), "axes": np.int64([axis])} for axis in (0, 1, -1)))
    assert len(pair[0]._models._variants) == 2
    with pytest.raises(qcompile.InputError, match="no axis 2"):
        pair[0].run(None, {"x": f(2, 3), "axes": np.int64([2])})


@pytest.mark.parametrize("axes", ["Identity(given)", "ArgMin(ids)"])
def test_a_callers_data_is_never_compiled_in(axes, builds, tmp_path, monkeypatch):
    monkeypatch.setenv("QCOMPILE_CACHE_DIR", str(tmp_path))
    pair = sessions(
        model_of(f"""(float[n,4] x, int64[1] given, int64[2] ids) => (float[a] y, int64[2] z)
            {{ axes = {axes}  y = ReduceMax<keepdims=0>(x, axes)  z = Add(ids, ids) }}""")
    )
    secrets = np.int64([[987654321, 123456789], [555666777, 31337313]])
    for n, ids in enumerate(secrets, 2):
        assert_alike(pair, {"x": f(n, 4), "given": np.int64([1]), "ids": ids})
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert len(builds) == (1 if "given" in axes else 2) and b"ELF" in stored
    for number in (*secrets.flat, *(2 * secrets).flat):
        assert np.int32(number).tobytes() not in stored and str(number).encode() not in stored


def test_a_refusal_names_the_inputs_that_decide_it():
    model = model_of(
        """(float[n,c,w] x, float[4,c,k] kernel, int64[1] axes, float[1] gain)
        => (float[] y, float[] z)
        { y = Conv(x, kernel)  g = Mul(x, gain)  z = ReduceMax(g, axes) }"""
    )
    with pytest.raises(VaryingInputError, match="dimension 2 of input 'kernel'") as refusal:
        qcompile.compile(model)
    assert (refusal.value.values, refusal.value.sizes) == ({"axes"}, {("kernel", 2)})


SQUEEZE = """(float[b,c,s] x) => (float[] y) {
    shape = Shape(x)  channels = Gather(shape, one)  is_mono = Equal(channels, one)
    y = If(is_mono) <then_branch = g () => (float[] p) { p = Squeeze(x, one) },
        else_branch = g () => (float[] q) { q = Identity(x) }> }"""


def test_branches_of_different_ranks_fix_only_the_size_that_chooses(builds):
    pair = sessions(model_of(SQUEEZE, one=np.int64([1])))
    assert_alike(pair, *({"x": f(b, c, s)} for c in (1, 3) for b, s in [(2, 5), (4, 3)]))
    assert len(builds) == 2


def test_a_flag_may_choose_a_rank_or_rule_out_a_branch_that_cannot_run():
    def model(otherwise, choice="Identity(flag)"):
        text = f"""(bool flag, float[3,3] x) => (float[] y) {{ c = {choice}
            y = If(c) <then_branch = g () => (float[] p) {{ p = Neg(x) }},
                else_branch = g () => (float[] q) {{ q = {otherwise} }}> }}"""
        return model_of(text)

    calls = [{"flag": np.array(flag), "x": f(3, 3)} for flag in (True, False)]
    assert_alike(sessions(model("ReduceMax<keepdims=0>(x)")), *calls)
    session = qcompile.InferenceSession(model("Det(x)").SerializeToString())
    assert np.array_equal(session.run(None, calls[0])[0], -f(3, 3))
    with pytest.raises(qcompile.UnsupportedError, match="Det"):
        session.run(None, calls[1])
    by_data = model("Det(x)", "Cast<to=9>(top)  top = ReduceMax<keepdims=0>(x)")
    with pytest.raises(qcompile.UnsupportedError, match="Det"):
        qcompile.InferenceSession(by_data.SerializeToString())


def test_a_second_start_finds_its_variant_without_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("QCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(model_of(SQUEEZE, one=np.int64([1])), path := tmp_path / "m.onnx")
    qcompile.InferenceSession(path).run(None, {"x": f(2, 3, 2)})
    again = "import numpy, qcompile; s = qcompile.InferenceSession(sys.argv[1])\n"
    again += "print(s.run(None, {'x': numpy.ones((4, 3, 5), 'f')})[0].shape)"
    same = {name: os.environ.get(name, "") for name in ("PATH", "CC")}
    assert run_without_compiler(again, path, **same) == "(4, 3, 5)\n"


def test_an_oversized_file_is_refused_before_it_is_read(tmp_path, monkeypatch):
    with (path := tmp_path / "large.onnx").open("wb") as file:
        file.truncate(2**31)
    monkeypatch.delattr(os, "pread")
    for opened in (qcompile.InferenceSession, onnx_backend.prepare):
        with pytest.raises(qcompile.InputError, match="over 2 GiB"):
            opened(path)


def test_a_model_that_cannot_run_is_refused_at_once(tmp_path):
    odd = model_of("(float[n] x) => (float[n] y) { y = com.microsoft.Odd(x) }")
    with pytest.raises(qcompile.UnsupportedError, match="Odd"):
        qcompile.InferenceSession(odd.SerializeToString())
    for source in b"", b"junk" * 9, tmp_path / "absent.onnx":
        with pytest.raises(qcompile.InputError, match=r"is empty|not an ONNX model|no file"):
            qcompile.InferenceSession(source)


def test_an_artifact_says_what_to_recompile(tmp_path):
    qcompile.compile(model_of(CONCAT)).save(tmp_path / "m.qcm")
    with pytest.raises(qcompile.InputError, match="different names for dimensions that differ"):
        qcompile.InferenceSession(tmp_path / "m.qcm").run(None, {"x": f(1, 2), "m": f(1, 5)})


def test_an_artifact_from_pytorch_runs_flat(tmp_path):
    def model(pair, gain):
        return {"t": (pair[0] - pair[1]).t(), "none": None, "sum": pair[0] * gain}

    qcompile.compile(model, ((torch.ones(2, 3), torch.ones(2, 3)), 2.0)).save(tmp_path / "m.qcm")
    session, a, b = qcompile.InferenceSession(tmp_path / "m.qcm"), f(2, 3), f(3, 2).T
    assert [x.name for x in session.get_inputs()] == ["pair[0]", "pair[1]"]
    turned, doubled = session.run(None, {"pair[1]": b, "pair[0]": a})
    assert np.array_equal(turned, (a - b).T) and np.array_equal(doubled, 2 * a)


def test_options_set_the_threads_and_other_providers_warn(monkeypatch):
    counts, pool = [], threads.pool
    monkeypatch.setattr(threads, "pool", lambda n: counts.append(pool(n)[-1]) or pool(n))
    options, x = onnxruntime.SessionOptions(), f(1 << 20)
    options.intra_op_num_threads = 3
    data = model_of("(float[n] x) => (float[n] y) { y = Neg(x) }").SerializeToString()
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = qcompile.InferenceSession(data, options, [("CUDAExecutionProvider", {})])
    assert all(np.array_equal(session.run(None, {"x": x})[0], -x) for _ in range(2))
    assert set(counts) == {3}
    with pytest.raises(qcompile.Error, match="terminate"):
        session.run(None, {"x": x}, SimpleNamespace(terminate=True))


def test_a_second_start_needs_no_compiler_and_sees_new_external_data(tmp_path, monkeypatch):
    monkeypatch.setenv("QCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    path, feeds = tmp_path / "m.onnx", {"x": np.ones(2000, np.float32)}
    model = model_of("(float[2000] x) => (float[2000] y) { y = Mul(x, w) }", w=feeds["x"] * 2)
    onnx.save(model, path, save_as_external_data=True, location="weights")
    assert qcompile.InferenceSession(path).run(None, feeds)[0][0] == 2
    again = "import qcompile; s = qcompile.InferenceSession(sys.argv[1])\n"
    again += "print(s.run(None, {'x': [3] * 2000})[0][0])"
    same = {name: os.environ.get(name, "") for name in ("PATH", "CC")}
    assert float(run_without_compiler(again, path, **same)) == 6
    (feeds["x"] * 5).tofile(tmp_path / "weights")
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes().replace(b'"weights"', b'"missing"'))
    assert qcompile.InferenceSession(path).run(None, feeds)[0][0] == 5


def test_a_variant_comes_from_the_file_as_it_was_opened(tmp_path):
    onnx.save(model_of(CONCAT), path := tmp_path / "m.onnx")
    session = qcompile.InferenceSession(path)
    path.rename(moved := tmp_path / "moved")
    assert session.run(None, {"x": f(1, 2), "m": f(1, 5)})[0].shape == (1, 7)
    moved.write_bytes(model_of(CONCAT.replace("x, m)", "m, x)")).SerializeToString())
    with pytest.raises(qcompile.Error, match="has changed since"):
        session.run(None, {"x": f(2, 2), "m": f(2, 5)})


@pytest.mark.slow
def test_onnxs_own_runner_takes_the_backend():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = onnx.backend.test.BackendTest(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    names = ["qlinearconv_cpu", "reduce_sum_keepdims_example_cpu", "top_k_cpu", "add_cuda"]
    result = unittest.TestSuite(cases(f"test_{x}") for x in names).run(unittest.TestResult())
    assert (result.errors, result.failures, result.testsRun, len(result.skipped)) == ([], [], 4, 1)


def test_the_backend_runs_one_node():
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(node, [np.int32([1, 9]), np.int32(4)])["y"].tolist() == [1, 4]
