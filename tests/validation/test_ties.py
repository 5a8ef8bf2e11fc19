"""Eager may give equal elements in any order. That is no alarm, and it hides no fault."""

from dataclasses import replace

import pytest
import torch
import transformers

import qcompile
from qcompile.exporter.fx import registry
from qcompile.ir import build
from tests.support.graphs import native


def validated(model, *inputs):
    return qcompile.validate(qcompile.compile(model, inputs), model, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "positions",
    [
        lambda x: x.sort().indices,
        lambda x: torch.argsort(x, 1, True),
        lambda x: x.topk(40, sorted=False).indices,
        lambda x: x.kthvalue(150, keepdim=True).indices,
        lambda x: x.median(1, keepdim=True).indices,
        lambda x: torch.mode(x, dim=1, keepdim=True).indices,
    ],
)
def test_what_follows_from_the_order_of_equal_elements(positions):
    keys, values = torch.randint(4, (3, 300)).float(), torch.randn(3, 300)
    result = validated(lambda x, y: y.gather(1, positions(x)).tanh(), keys, values)
    assert result.ok and not result.notes and result.method.endswith("eager"), result


def test_ties_among_native_codes():
    assert validated(lambda x: x.topk(200), native(2, 900)).ok


def test_a_wrong_sort_is_still_found(monkeypatch):
    entry = registry.TRANSLATORS["aten::sort.default"]

    def descending(call, x, *rest, **named):
        return entry.run(call, build.math("neg", x), *rest, **named)

    monkeypatch.setitem(registry.TRANSLATORS, "aten::sort.default", replace(entry, run=descending))
    result = validated(lambda x: x.sort().indices, torch.randint(4, (300,)))
    assert result.differences[0].startswith("sort")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "experts"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    ],
)
def test_a_mixture_of_experts_is_compared_with_eager_from_end_to_end(name, experts):
    config = transformers.AutoConfig.for_model(
        name,
        **dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 32),
        **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 2),
        num_hidden_layers=1,
        **experts,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        result = validated(lambda x: model(x, use_cache=False).logits, torch.randint(32, (2, 24)))
    assert result.ok and not result.notes and result.method.endswith("dB from eager"), result
