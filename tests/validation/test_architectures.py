"""A model that was compiled rightly must never raise an alarm."""

import pytest
import torch
from torch.export import Dim
from torchao import quantization

import qcompile
from tests.support import oracles
from tests.validation.architectures import IMAGES, TEXT, LastHidden, example

pytestmark = pytest.mark.slow

NAMES = [*TEXT, *IMAGES]
FORMS = ["dynamic", "weights", "dynamic bfloat16"]


def check(name, form):
    model, x = LastHidden(name), example(name)
    if "bfloat16" in form:
        model, x = model.bfloat16(), x.bfloat16() if x.is_floating_point() else x
    config = (
        quantization.Int8DynamicActivationInt8WeightConfig
        if "dynamic" in form
        else quantization.Int8WeightOnlyConfig
    )
    quantization.quantize_(model, config())
    with torch.no_grad():
        result = qcompile.validate(qcompile.compile(model, (x,)), model, (x,))
    assert result.ok and not result.notes, result
    return result


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("vit", "dynamic"),
        ("llama", "dynamic bfloat16"),
        ("distilbert", "weights"),
        ("swin", "dynamic"),
        ("convnext", "weights"),
        ("gpt2", "weights"),
    ],
)
def test_no_false_alarm(name, form):
    assert "source ops with eager" in check(name, form).method


def check_sizes(name):
    """One build serves another batch, and another length of text."""
    x, is_text = example(name), name in TEXT
    other = torch.randint(2, 99, (3, 21)) if is_text else torch.randn(2, *x.shape[1:])
    shapes = (dict.fromkeys(range(1 + is_text), Dim.DYNAMIC),)
    with torch.no_grad():
        oracles.check(LastHidden(name), (x,), (other,), target="cpu", shapes=shapes)


@pytest.mark.parametrize("name", ["deberta-v2", "detr"])
def test_dynamic_sizes(name):
    check_sizes(name)
