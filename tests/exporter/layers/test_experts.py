import numpy as np
import pytest
import torch
import transformers
from torch.export import Dim

import qcompile
from qcompile.ir import ops
from tests.support.graphs import codes, dq, schedule_of
from tests.support.onnx_graphs import as_written, decibels, model_of
from tests.support.oracles import check, floats, randn

TARGETS = pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
SWIGLU = 'activation_type="swiglu", swiglu_fusion=1, activation_alpha=1.702, swiglu_limit=2.0'
CALLS = [(floats(n, 32), floats(n, 4)) for n in (1, 2, 37)]


@TARGETS
def test_an_expert_that_no_row_chose_does_not_run(target):
    weights = randn(4, 16, 8)
    weights[2] = torch.nan

    def model(x, ends):
        return torch.nn.functional.grouped_mm(x, weights, offs=ends)

    calls = [(randn(x[-1], 16), torch.tensor(x).int()) for x in ([3, 5, 5, 9], [0, 20, 20, 20])]
    check(model, *calls, target=target, shapes=({0: Dim.DYNAMIC}, None))


def test_quantized_experts_keep_their_weights_as_codes():
    weights = codes(3, 32, 16, dtype=torch.int8)

    def model(x, ends):
        return torch.nn.functional.grouped_mm(dq(x, 1.0, 3), dq(weights, 1.0, 0), offs=ends)

    compiled = check(model, (codes(9, 32), torch.tensor([2, 2, 9]).int()), target="cpu")
    assert "float," not in schedule_of(compiled)
    assert {x.arithmetic for x in compiled.report.kernels if x.multiplies} == {"weight-only"}


@pytest.mark.slow
def test_mixtral_with_any_number_of_tokens():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 99}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(**sizes, **heads, num_local_experts=4, use_cache=False)
    model = transformers.MixtralModel(config).eval()
    calls = [(torch.randint(99, (1, n)),) for n in (6, 19)]
    with torch.no_grad():
        compiled = check(model, *calls, target="cpu", shapes=({1: Dim.DYNAMIC},))
        assert qcompile.validate(compiled, model, calls[0]).ok
    assert sum(isinstance(x.op, ops.Experts) for x in compiled.source.captured.graph.nodes) == 2


def mixture(op, attributes, operands, **weights):
    return model_of(
        f"""(float[n, 32] x, float[n, 4] logits) => (float[n, 32] y) {{
            y = com.microsoft.{op}<k=2, {attributes}>(x, logits, {operands}) }}""",
        **weights,
    )


@pytest.mark.parametrize(
    "attributes",
    [
        'activation_type="gelu", normalize_routing_weights=1',
        'activation_type="relu"',
        f"{SWIGLU}, activation_beta=1.0, normalize_routing_weights=1",
    ],
)
def test_onnx_runtimes_float_mixture(attributes):
    width = 128 if "swiglu" in attributes else 64
    weights = {"a": floats(4, width, 32) / 4, "b": floats(4, width), "c": floats(4, 32, 64)}
    check(mixture("MoE", attributes, "a, b, c", **weights), *CALLS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "block", "normalises", "target"),
    [(4, 32, 1, "cpu"), (8, 0, 0, None), (4, 0, 1, "cuda-sim")],
)
def test_onnx_runtimes_quantized_mixture(bits, block, normalises, target):
    random, weights = np.random.default_rng(0), {"bias": floats(4, 128)}
    for name, (outputs, terms) in {"a": (128, 32), "b": (32, 64)}.items():
        weights[name] = random.integers(0, 256, (4, outputs, terms * bits // 8), np.uint8)
        blocks = [terms // block] if block else []
        weights[f"{name}s"] = random.random((4, outputs, *blocks), np.float32) / 2**bits
    attributes = f"{SWIGLU}, expert_weight_bits={bits}, normalize_routing_weights={normalises}"
    attributes += f", block_size={block}" * bool(block)
    compiled = check(
        mixture("QMoE", attributes, "a, as, bias, b, bs", **weights), *CALLS, target=target
    )
    if target == "cpu":
        assert compiled.entry.program.weights.size < 4 * (128 * 32 + 32 * 64)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "level"), [(4, 4), (8, 0)])
def test_blocks_multiply_in_integers_in_both_layouts_of_swiglu(bits, level):
    random, weights = np.random.default_rng(0), {"bias": floats(4, 128)}
    for name, (outputs, terms) in {"a": (128, 32), "b": (32, 64)}.items():
        weights[name] = random.integers(0, 256, (4, outputs, terms * bits // 8), np.uint8)
        weights[f"{name}s"] = random.random((4, outputs, terms // 32), np.float32) / 2**bits
    attributes = f"{SWIGLU}, expert_weight_bits={bits}, block_size=32, accuracy_level={level}"
    pairs = mixture("QMoE", attributes, "a, as, bias, b, bs", **weights)
    weights |= {x: weights[x][:, np.r_[:128:2, 1:128:2]] for x in ("a", "as", "bias")}
    halves = mixture(
        "QMoE", attributes.replace("fusion=1", "fusion=2"), "a, as, bias, b, bs", **weights
    )
    for compiled in map(qcompile.compile, (halves, pairs)):
        assert schedule_of(compiled).count("grouped integers") == 8
        for call in CALLS:  # a code may round the other way
            assert decibels(compiled(*call), as_written(pairs, *call)) > 55
    assert qcompile.validate(compiled, pairs, CALLS[1]).ok
