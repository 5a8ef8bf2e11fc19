"""The forms that ONNX files take, and what can be wrong with them."""

import hashlib

import numpy as np
import onnx
import pytest

import qcompile
from tests.support.onnx_graphs import as_written, lookup_model, model_of

ROWS = np.int64([3, -1, 0])


def assert_looks_up(source):
    assert np.array_equal(qcompile.compile(source)(ROWS), as_written(lookup_model(), ROWS))


def refused(source, cause, error=qcompile.InputError):
    with pytest.raises(error, match=cause):
        qcompile.compile(source)


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "modèle 1").mkdir()
    path = folder / "model.onnx"
    onnx.save(
        lookup_model(), path, save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def test_external_data(external):
    assert_looks_up(external)
    assert_looks_up(str(external))


def test_a_model_and_its_data_may_be_links_into_one_folder(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(external.with_name(name))
    assert_looks_up(tmp_path / "snapshot" / "model.onnx")


def test_external_data_that_is_cut_a_pointer_or_missing(external):
    data = external.with_name("weights.bin")
    refused(onnx.load(external, load_external_data=False), "pass the model's path")
    data.write_bytes(data.read_bytes()[:999])
    refused(external, "weights.bin' is truncated")
    data.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 15009\n")
    refused(external, "weights.bin' is a Git LFS pointer")
    data.unlink()
    refused(external, "is missing: there is no file .*weights.bin")


def test_external_data_outside_the_folder(external, tmp_path):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("link.bin").symlink_to(outside)
    for location in ("../weights.bin", str(outside), "link.bin"):
        relocate(external, location)
        refused(external, "outside the model's folder")


def test_a_file_that_is_cut_anywhere(tmp_path):
    data, path = lookup_model().SerializeToString(), tmp_path / "model.onnx"
    for size in (0, 1, 2, 100, len(data) // 2, len(data) - 45):
        path.write_bytes(data[:size])
        refused(path, "truncated")


def test_files_that_are_no_model(tmp_path):
    path = tmp_path / "model.onnx"
    refused(path, "there is no file")
    refused(tmp_path, "is a folder")
    refused(tmp_path / "absent.onnx", "there is no file")
    (tmp_path / "model.ort").write_bytes(b"\x14\0\0\0ORTM" + bytes(99))
    refused(tmp_path / "model.ort", "ONNX Runtime's own .ort format")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(path, "Git LFS pointer")
    path.write_text("<!DOCTYPE html><html>Sign in</html>")
    refused(path, "is a web page, and not an ONNX model")
    path.write_bytes(b"GGUF" + bytes(99))
    refused(path, "is a GGUF file")
    path.write_text(onnx.printer.to_text(lookup_model()))
    refused(path, "is an ONNX model in text form")


def test_invalid_graphs():
    refused(model_of("(float[2] x) => (float[2] y) { y = Add(x, nothing) }"), "invalid.*nothing")
    refused(model_of("(float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }"), "invalid")
    model = lookup_model()
    model.graph.initializer[0].raw_data = b"123"
    refused(model, "'table' is damaged")


def test_initializers_listed_as_inputs_are_weights():
    model = lookup_model()
    model.ir_version = 3
    for x in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims))
    assert_looks_up(model)


@pytest.mark.parametrize(
    "name", ["输入/0:ß", 'a"; system("x") //\n\x1b[2J', "i0", "given0", "a + b"]
)
def test_odd_names_stay_text(name, tmp_path):
    model = lookup_model()
    model.graph.input[0].name = model.graph.node[1].input[1] = model.graph.node[1].name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    qcompile.compile(model).save(tmp_path / "model.qcm")
    loaded = qcompile.load(tmp_path / "model.qcm")
    assert np.array_equal(loaded(**{name: ROWS}), as_written(lookup_model(), ROWS))
    assert "\x1b" not in str(loaded.report)


def function(name, body):
    return f'<domain: "local", opset_import: ["" : 21, "local" : 1]> {name} (a) => (b) {{ {body} }}'


def test_local_functions_and_omitted_inputs():
    functions = function("Limit", "h = Constant<value_float = 2.0>()  b = Clip(a, , h)")
    functions += function("Twice", "c = Add(a, a)  b = local.Limit(c)")
    model = model_of("(float[3] x) => (float[3] y) { y = local.Twice(x) }", functions=functions)
    assert qcompile.compile(model)(np.float32([-4, 0.5, 3])).tolist() == [-8, 1, 2]


def test_limits_are_refused_before_anything_grows():
    graph, unsupported = (
        "(float[1] x) => (float[1] y) { y = local.F0(x) }",
        qcompile.UnsupportedError,
    )
    doubling = [
        function(f"F{n}", f"c = local.F{n + 1}(a)  b = local.F{n + 1}(c)") for n in range(30)
    ]
    refused(model_of(graph, functions="".join(doubling)), "more than 100,000 nodes", unsupported)
    refused(
        model_of(graph, functions=function("F0", "b = local.F0(a)")), "at most 32 deep", unsupported
    )
    huge = model_of("(float[1] x) => (float[?, ?] y) { y = Expand(x, s) }", s=[2**40, 2**40])
    refused(huge, "at most 281,474,976,710,656 elements", unsupported)
    refused(model_of("(float[1] x) => (float[1] y) { y = Neg(x) }", 999), "opset 999", unsupported)


@pytest.mark.parametrize("opset", [11, 12, 13, 18])
def test_ops_mean_what_their_opset_says(opset):
    axes = "<axes = [1]>(p)" if opset < 13 else "(p, axes)"
    model = model_of(
        "(float[2, 3, 4] x) => (float[2, 1, 4] y) "
        f"{{ p = Softmax<axis = 1>(x)  y = ReduceSum{axes} }}",
        opset,
        axes=[1],
    )
    x = np.random.default_rng(0).standard_normal((2, 3, 4), "f")
    np.testing.assert_allclose(qcompile.compile(model)(x), as_written(model, x), 1e-5)


def restate(path, **entries):
    """Sets entries of the table's external data, and leaves out those that are None."""
    model = onnx.load(path, load_external_data=False)
    data = model.graph.initializer[0].external_data
    entries = {x.key: x.value for x in data} | entries
    del data[:]
    for key, value in entries.items():
        if value is not None:
            data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())


def test_the_optional_entries_of_external_data(external):
    checksum = hashlib.sha1(external.with_name("weights.bin").read_bytes()).hexdigest()
    restate(external, length=None, offset=None, checksum=checksum, location="./weights.bin")
    assert_looks_up(external)
    restate(external, length="0")
    assert_looks_up(external)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"length": "15001"}, "a length of 15,001 bytes, not 15,000"),
        ({"offset": "-1"}, "the offset -1"),
        ({"offset": "first"}, "'table' is damaged"),
        ({"offset": "99", "length": None}, "is truncated"),
        ({"checksum": "0" * 40}, "does not have the checksum"),
        ({"location": None}, "is missing"),
        ({"location": "a\0b"}, "'table'"),
    ],
)
def test_entries_of_external_data_that_are_wrong(external, entries, cause):
    restate(external, **entries)
    refused(external, cause)
