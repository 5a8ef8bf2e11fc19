"""`qcompile.h`, through ctypes and through programs in C and C++."""

import ctypes
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.export import Dim

import qcompile
from tests.support import c_runner, programs
from tests.support.graphs import native
from tests.support.onnx_graphs import lookup_model, model_of

STORED = Path(__file__).parents[1] / "stored"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="holds x86-64 code")


class Tensor(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "dtype")),
        *((name, ctypes.c_int64) for name in ("element_bytes", "rank")),
        *((name, ctypes.c_int64 * 32) for name in ("shape", "order")),
        ("data", ctypes.c_void_p),
    )


class Description(ctypes.Structure):
    _fields_ = (
        ("target", ctypes.c_char_p),
        *((name, ctypes.c_int) for name in ("input_count", "output_count")),
        *((name, ctypes.POINTER(Tensor)) for name in ("inputs", "outputs")),
    )


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("header")
    names = ("load", "describe", "run", "error")
    text = "".join(f"void* {x}_at(void) {{ return (void*)qcm_{x}; }}\n" for x in names)
    (folder / "h.c").write_text("#include <qcompile.h>\n" + text)
    c_runner.build(folder / "h.c", folder / "h.so", "-shared", "-fPIC")
    library, pointer = ctypes.CDLL(folder / "h.so"), ctypes.c_void_p

    def function(name, *types):
        return ctypes.CFUNCTYPE(*types)(ctypes.CFUNCTYPE(pointer)((f"{name}_at", library))())

    def loaded(compiled):
        compiled.save(folder / "m.qcm")
        model = function("load", pointer, ctypes.c_char_p, ctypes.c_int)(bytes(folder / "m.qcm"), 2)
        about = function("describe", ctypes.POINTER(Description), pointer)(model).contents

        def call(*arrays):
            inputs, outputs = (Tensor * about.input_count)(), (Tensor * about.output_count)()
            for tensor, x in zip(inputs, arrays, strict=True):
                tensor.rank, tensor.shape[: x.ndim], tensor.data = x.ndim, x.shape, x.ctypes.data
            if function("run", ctypes.c_int, *[pointer] * 3)(model, inputs, outputs):
                raise ValueError(function("error", ctypes.c_char_p)().decode())
            return list(map(as_array, outputs))

        return about, call

    return loaded


def as_array(x):
    shape = x.shape[: x.rank]
    data = ctypes.string_at(x.data, int(np.prod(shape)) * x.element_bytes)
    stored = np.frombuffer(data, x.dtype.decode()).reshape(shape)
    return stored.transpose(np.argsort(x.order[: x.rank]))


def test_names_shapes_and_errors(load):
    source, name = lookup_model(), 'a"b\\\n]é中😀'
    source.graph.input[0].name = source.graph.node[1].input[1] = name
    compiled = qcompile.compile(source, dynamic_shapes={"count": (1, 9)})
    (about, call), rows = load(compiled), np.int64([3, -1])
    assert [
        (x.name.decode(), x.dtype, x.shape[: x.rank]) for x in (about.inputs[0], about.outputs[0])
    ] == [(name, b"int64", [-1]), ("picked", b"uint8", [-1, 300])]
    assert about.target.decode() == compiled.target
    assert np.array_equal(call(rows)[0], compiled(rows))
    for bad, message in (
        (np.int64([50]), "index 50 is out of range for an axis of size 50"),
        (np.zeros(10, np.int64), "has 10 on axis 0; the model takes at most 9"),
        (np.int64([[1]]), "must have 1 axes"),
    ):
        with pytest.raises(ValueError, match=message):
            call(bad)


def test_sizes_writes_and_memory_orders(load):
    def model(x, count, gain, cache, total):
        cache[1] = 7.0
        total.mul_(gain)
        return x.t() * count, None, x.shape[0] + count, x[x > 2]

    x, cache, total = np.arange(6, dtype="f").reshape(2, 3), np.zeros(3, "f"), np.ones(2, "f")
    shapes = {0: Dim.DYNAMIC}, Dim.DYNAMIC, None, None, None
    _, call = load(
        qcompile.compile(model, (np.ones((4, 3), "f"), 3, 2.0, cache, total), "cpu", shapes)
    )
    turned, size, picked = call(x, np.array(5), cache, total)
    assert np.array_equal(turned, x.T * 5) and (size, picked.tolist()) == (7, [3, 4, 5])
    assert (cache.tolist(), total.tolist()) == ([0, 7, 0], [2, 2])
    with pytest.raises(ValueError, match="overlaps"):
        call(x, np.array(5), x[0], total)


def test_a_native_tensor_is_codes_scale_and_zero_point(load):
    x = native(2, 9)
    _, call = load(qcompile.compile(lambda x: x[[1, 0]], (x,)))
    codes, scale, zero = call(x.int_repr().numpy(), np.array(0.7), np.array(40))
    assert torch.equal(torch.tensor(codes), x.int_repr().flip(0)) and (scale, zero) == (0.7, 40)


def test_a_loaded_model_outlives_its_file(load, tmp_path_factory):
    compiled, rows = qcompile.compile(lookup_model()), np.int64([3, -1])
    _, call = load(compiled)
    for path in tmp_path_factory.getbasetemp().glob("header*/m.qcm"):
        path.write_bytes(b"")
    assert np.array_equal(call(rows)[0], compiled(rows))


def test_random_ops_draw_anew_at_each_call_and_load(load):
    compiled = qcompile.compile(
        model_of("(float[64] x) => (float[64] y) { y = RandomUniformLike(x) }")
    )
    calls, x = [load(compiled)[1] for _ in range(2)], np.zeros(64, "f")
    assert len({call(x)[0].tobytes() for call in calls * 2}) == 4


@pytest.mark.slow
@on_x86
def test_every_stored_version_runs_from_several_threads_in_cpp(tmp_path):
    source = Path(__file__).with_name("header_threads.c")
    c_runner.build(source, tmp_path / "threads", "-xc++", "-fsanitize=address", compiler="g++")
    for path in STORED.glob("version-?.qcm"):
        subprocess.run([tmp_path / "threads", path], check=True, timeout=120)


@programs.needs(*programs.ARM)
def test_one_file_serves_arm_and_x86(tmp_path):
    compiled = qcompile.compile(lookup_model(), target=["arm-dotprod", "generic"])
    (rows := np.int64([3, -1])).tofile(tmp_path / "in"), compiled.save(tmp_path / "m.qcm")
    for machine in "aarch64", None:
        out = tmp_path / f"out-{machine}"
        c_runner.call(tmp_path / "m.qcm", f"2:{tmp_path}/in", out, machine=machine)
        assert out.read_bytes() == compiled(rows).tobytes()
