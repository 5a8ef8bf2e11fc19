"""Which opset a node is in, and what a model's own functions stand for."""

import onnx.parser
import pytest

import qcompile
from tests.exporter.onnx.single_nodes import assert_close, normal, translated
from tests.support.onnx_graphs import all_as_written

X = normal(2, 3, 4)
SOFTMAX = "y = Softmax<axis = 1>(x)"  # its meaning changed in opset 13


def model_in(imports, nodes, functions=""):
    graph = f"g (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ {nodes} }}"
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> {graph} {functions}"
    )


def function(head, body, imports='"" : 18, "local" : 1', domain="local"):
    return f'<domain: "{domain}", opset_import: [{imports}]> {head} (x) => (y) {{ {body} }}'


def agrees(*parts):
    model = model_in(*parts)
    assert_close(translated(model, X), all_as_written(model, X))


@pytest.mark.parametrize(
    "imports",
    [
        '"ai.onnx" : 12',
        '"ai.onnx" : 13',
        '"" : 12, "" : 13',
        '"" : 13, "" : 12',
        '"" : 13, "ai.onnx" : 12',
        '"ai.onnx" : 12, "" : 13',
        '"" : 13, "ai.onnx" : 9',
        '"" : 13, "unused" : 7',
    ],
)
def test_the_last_import_of_a_domain_counts(imports):
    agrees(imports, SOFTMAX)


def test_microsofts_ops_have_one_version():
    agrees('"" : 13', call := "y = com.microsoft.Gelu(x)")
    with pytest.raises(qcompile.UnsupportedError, match="only version 1"):
        qcompile.compile(model_in('"" : 13, "com.microsoft" : 2', call))


@pytest.mark.parametrize(
    ("imports", "cause"), [('"local" : 1', "names no opset"), ('"" : 0', "there is no opset 0")]
)
def test_standard_ops_need_an_opset(imports, cause):
    with pytest.raises(qcompile.InputError, match=cause):
        qcompile.compile(model_in(imports, SOFTMAX))


def test_a_function_in_another_opset():
    imports, call = '"" : 18, "local" : 1', "y = local.F(x)"
    agrees(imports, call, function("F", SOFTMAX, '"" : 13'))
    with pytest.raises(qcompile.InputError, match="Softmax changed between them"):
        qcompile.compile(model_in(imports, call, function("F", SOFTMAX, '"" : 12')))


def test_a_function_alone_imports_a_domain():
    body = function("F", "y = com.microsoft.Gelu(x)", '"com.microsoft" : 1')
    agrees('"" : 18, "local" : 1', "y = local.F(x)", body)


@pytest.mark.parametrize("call", ["Inner", "Inner<a = 0.5>", "Outer", "Outer<b = 0.5>"])
def test_the_defaults_of_a_functions_attributes(call):
    functions = function("Inner <a: float = 0.25>", "y = LeakyRelu<alpha: float = @a>(x)")
    functions += function("Outer <b>", "y = local.Inner<a: float = @b>(x)")
    (y,) = translated(model_in('"" : 18, "local" : 1', f"y = local.{call}(x)", functions), X)
    assert_close([y], [X.clip(X * (0.5 if "0.5" in call else 0.25))])


def test_a_function_never_replaces_a_known_op():
    body = function("Gelu", "y = Neg(x)", '"" : 18', "com.microsoft")
    agrees('"" : 18, "com.microsoft" : 1', "y = com.microsoft.Gelu(x)", body)
