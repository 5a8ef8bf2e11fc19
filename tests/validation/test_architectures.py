"""A model that was compiled rightly must never raise an alarm."""

import pytest
import torch
from torchao import quantization

import qcompile
from tests.validation.architectures import IMAGES, TEXT, LastHidden, example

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
