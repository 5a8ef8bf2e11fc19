"""The other ways to call a session, against ONNX Runtime's own."""

import queue

import numpy as np
import onnxruntime
import pytest

import qcompile
from tests.support.onnx_graphs import model_of

MODEL = model_of(
    "(float[n] x, float[n] y) => (float[n] sum, float[n] gap) { sum = Add(x, y) gap = Sub(x, y) }"
).SerializeToString()
X, Y = np.float32([1, 2, 3]), np.float32([10, 20, 30])
value_of = onnxruntime.OrtValue.ortvalue_from_numpy


@pytest.fixture(scope="module")
def session():
    return qcompile.InferenceSession(MODEL)


def bound_run(session):
    x, gap, binding = X.copy(), np.zeros(3, "f"), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("y", value_of(Y))
    binding.bind_output("gap", "cpu", 0, 1, gap.shape, gap.ctypes.data)
    binding.bind_output("sum")
    x += 1
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    found = [gap.copy(), *binding.copy_outputs_to_cpu()]
    result = binding.get_outputs()[1]
    found += [result.shape(), result.data_type(), result.device_name()]
    binding.clear_binding_outputs()
    binding.bind_cpu_input("y", X)
    binding.bind_ortvalue_output("sum", own := value_of(np.zeros(3, "f")))
    session.run_with_iobinding(binding)
    return [*found, own.numpy().copy()]


def test_a_binding_reads_and_writes_memory_where_it_lies(session):
    np.testing.assert_equal(
        found := bound_run(session), bound_run(onnxruntime.InferenceSession(MODEL))
    )
    assert found[0].tolist() == [-8, -17, -26] and found[-1].tolist() == [3, 5, 7]


def test_a_bad_binding_is_named_and_writes_nothing(session):
    binding, small, whole = session.io_binding(), np.zeros(2, "f"), np.zeros(3, "f")
    for call, cause in [
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (lambda: binding.bind_output("other"), "no output 'other'"),
        (lambda: binding.bind_output("sum", "cuda"), "run on the CPU"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [3], 0), "address"),
        (lambda: binding.bind_input("x", "cpu", 0, 8, [3], X.ctypes.data), "type 8"),
    ]:
        with pytest.raises(qcompile.InputError, match=cause):
            call()
    binding.bind_cpu_input("x", X), binding.bind_cpu_input("y", Y)
    for name, x in ("sum", whole), ("gap", small):
        binding.bind_output(name, "cpu", 0, np.float32, x.shape, x.ctypes.data)
    with pytest.raises(qcompile.InputError, match=r"float32\[3\], but is bound to float32\[2\]"):
        session.run_with_iobinding(binding)
    assert not whole.any()


def test_values_in_and_out(session):
    (first,) = session.run_with_ort_values(["sum"], {"x": value_of(X), "y": value_of(Y)})
    _, gap = session.run_with_ort_values(None, {"x": first, "y": value_of(X)})
    assert gap.numpy().tolist() == Y.tolist() and gap.is_tensor()


def test_a_call_in_the_background_reports_its_results_or_its_error(session):
    answers = queue.Queue()
    session.run_async(["sum"], {"x": X, "y": Y}, lambda *x: answers.put(x), "mine")
    np.testing.assert_equal(answers.get(timeout=60), ([X + Y], "mine", ""))
    session.run_async(None, {"x": X, "y": Y[:2]}, lambda *x: answers.put(x), None)
    results, _, error = answers.get(timeout=60)
    assert not results and error
