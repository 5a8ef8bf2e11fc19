"""Quantized folders. The oracle is the tool that wrote each, or its formula."""

import copy
import json

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import load_file
from torchao import quantization as ao

import qcompile
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight
from tests.exporter.checkpoints import tools
from tests.exporter.checkpoints.tools import WIDE, edited, loaded
from tests.exporter.checkpoints.writing import TOKENS, decibels, logits_of, tiny

DOWN = "model.layers.0.mlp.down_proj"


def check(folder, oracle, least_db=100, **options):
    model = qcompile.from_pretrained(folder, **options)
    assert type(model.get_submodule(DOWN).weight) not in (torch.Tensor, torch.nn.Parameter)
    assert decibels(logits_of(model), logits_of(oracle)) > least_db
    return model


def check_kernel(model, schedule, least_db=100):
    """Of one layer, on which rounding cannot have moved a code."""
    layer = model.get_submodule(DOWN)
    x = torch.randn(9, layer.weight.shape[1])
    compiled = qcompile.compile(layer, (x,))
    assert any(schedule in kernel.schedule for kernel in compiled.report.kernels), compiled.report
    assert decibels(compiled(x), layer(x)) > least_db
    return compiled


def by_auto_rounds_own_layers(folder):
    """It runs GPTQ and AWQ layers itself, if the config names it."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors, model = load_file(folder / "model.safetensors"), tiny(**WIDE)
    for name in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        outputs, terms = model.get_submodule(name).weight.shape
        layer = QuantLinear(settings["bits"], settings["group_size"], terms, outputs, False)
        model.set_submodule(name, layer.float())
    model.load_state_dict(tensors, strict=False)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "is_symmetric"), [(2, True), (3, False), (4, False), (8, True)])
def test_gptq_from_auto_round(bits, is_symmetric, tmp_path):
    folder = tools.auto_round(tmp_path, "auto_gptq", bits=bits, sym=is_symmetric, group_size=32)
    model = check(folder, by_auto_rounds_own_layers(folder))
    size = check_kernel(model, f"{bits}-bit weights").entry.program.weight_bytes
    assert size <= 128 * 256 * (bits + 1) / 8 + 1024


@pytest.mark.slow
def test_awq_has_the_same_codes_in_another_layout(tmp_path):
    scheme = {"sym": True, "group_size": 32}
    oracle = by_auto_rounds_own_layers(tools.auto_round(tmp_path / "gptq", "auto_gptq", **scheme))
    check(tools.auto_round(tmp_path, "auto_awq", **scheme), oracle)


@pytest.mark.slow
def test_awq_divides_an_activation(tmp_path):
    folder = tools.auto_round(tmp_path, "auto_awq", sym=False, group_size=32)
    oracle, scales = qcompile.from_pretrained(folder), torch.rand(256) + 0.5
    oracle.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, x: x / scales)
    check(
        edited(folder, lambda x, _: x.update({"model.layers.0.mlp.act_fn.scales": scales})), oracle
    )


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "version"), [(3, 1), (4, 1), (4, 2), (8, 2)])
def test_gptq_with_desc_act(bits, version, tmp_path):
    oracle = tools.gptq(tmp_path, tiny(**WIDE), bits, version, True, lowest_zero=2 - version)
    model = check(tmp_path, oracle)
    assert torch.equal(model.get_submodule(DOWN).weight + 0, oracle.get_submodule(DOWN).weight)
    check_kernel(model, f"{bits}-bit weights")
    check_kernel(check(tmp_path, oracle, 25, activations="int8"), "grouped integers")


def test_a_zero_point_of_zero_in_gptqs_first_version(tmp_path):
    meta = {"quantizer": ["gptqmodel:2.0"]}
    check(tmp_path, tools.gptq(tmp_path, tiny(**WIDE), version=1, lowest_zero=0, meta=meta))
    edited(tmp_path, lambda _, config: config["quantization_config"].pop("meta"))
    with pytest.raises(qcompile.InputError, match=r"qweight.*model\.safetensors.*zero point of 0"):
        qcompile.from_pretrained(tmp_path)


@pytest.mark.slow
def test_gptq_experts_stay_narrow(tmp_path):
    oracle = tools.gptq(tmp_path, tiny("mixtral", num_local_experts=4, **WIDE), desc_act=True)
    model = qcompile.from_pretrained(tmp_path)
    assert isinstance(model.model.layers[0].mlp.experts.gate_up_proj, PackedWeight)
    decoder = qcompile.compile_decoder(tmp_path, 32)
    assert sum("4-bit weights" in x.schedule for x in decoder.report.kernels) == 4 + 2 * 4
    assert decibels(decoder(TOKENS, all_logits=True), logits_of(oracle)) > 90


@pytest.mark.slow
def test_gpt2_has_its_matrices_turned(tmp_path):
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=288)
    oracle = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    oracle.save_pretrained(tmp_path)

    def quantize(tensors, described):
        for key in [x for x in tensors if ".c_" in x and x.endswith("weight")]:
            codes, name = torch.randint(16, tensors.pop(key).shape), key.removesuffix("weight")
            oracle.get_parameter(key).copy_((codes - 8) / 64)
            zeros = torch.full((codes.shape[1], 1), 7)
            tensors |= {
                name + "qweight": tools.words(codes, 4),
                name + "scales": zeros.T * 0 + 1 / 64,
            }
            tensors[name + "qzeros"] = tools.words(zeros, 4).T
        (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": -1}')

    decoder = qcompile.compile_decoder(edited(tmp_path, quantize), 32)
    assert sum("4-bit weights" in x.schedule for x in decoder.report.kernels) == 4
    assert decibels(decoder(TOKENS, all_logits=True), logits_of(oracle)) > 100


def scheme(data=None, **weights):
    data = data and QuantizationArgs(num_bits=8, **data)
    return QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(**weights), input_activations=data
    )


BYTES = {"num_bits": 8, "strategy": "channel"}
SCHEMES = {
    "W4A16": ("W4A16", "4-bit weights"),
    "W4A16_ASYM": ("W4A16_ASYM", "4-bit weights"),
    "W8A16": ("W8A16", "8-bit weights"),
    "3 bits": (scheme(num_bits=3, strategy="group", group_size=32, symmetric=False), "3-bit"),
    "W8A8": ("W8A8", "tiles"),
    "static": (scheme({"strategy": "tensor", "symmetric": False}, **BYTES), "tiles"),
    "asymmetric tokens": (
        scheme({"strategy": "token", "symmetric": False, "dynamic": True}, **BYTES),
        "tiles",
    ),
    "W4A8": ("W4A8", "grouped integers, 4-bit"),
    "FP8": ("FP8", "float8_e4m3fn weights"),
    "FP8_DYNAMIC": ("FP8_DYNAMIC", "float8_e4m3fn weights"),
    "FP8_BLOCK": ("FP8_BLOCK", "float8_e4m3fn weights"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(name, tmp_path):
    group, schedule = SCHEMES[name]
    oracle = tools.compressed(tmp_path, group)
    rounds = oracle.get_submodule(DOWN).quantization_scheme.input_activations is not None
    model, x = check(tmp_path, oracle, 40 if rounds else 100), torch.randn(1, 9, 256) * 3
    with torch.no_grad():
        assert decibels(model.get_submodule(DOWN)(x), oracle.get_submodule(DOWN)(x)) > 100
    compiled = check_kernel(model, schedule)
    if schedule == "tiles":
        assert any(kernel.arithmetic == "integer" for kernel in compiled.report.kernels)


def test_older_compressed_tensors_have_gaps_and_orders(tmp_path):
    oracle = tools.compressed(tmp_path, SCHEMES["3 bits"][0])
    order, codes = torch.randperm(256), torch.randint(8, (128, 256))

    def age(tensors, _):
        def spaced(x):
            runs = torch.nn.functional.pad(x, (0, -x.shape[1] % 10)).unflatten(1, (-1, 10))
            return (runs << torch.arange(0, 30, 3)).sum(2).int()

        zeros, groups = torch.randint(8, (128, 8)), (torch.arange(256) // 32)[order]
        tensors[f"{DOWN}.weight_packed"], tensors[f"{DOWN}.weight_g_idx"] = spaced(codes), groups
        tensors[f"{DOWN}.weight_zero_point"] = spaced(zeros.T).T
        layer = torch.nn.Linear(256, 128, bias=False).requires_grad_(False)
        layer.weight.copy_((codes - zeros[:, groups]) * tensors[f"{DOWN}.weight_scale"][:, groups])
        oracle.set_submodule(DOWN, layer)

    check(edited(tmp_path, age), oracle)


def test_an_encoder(tmp_path):
    config = transformers.BertConfig(vocab_size=99, num_attention_heads=2, **WIDE)
    source = transformers.BertForSequenceClassification(config).eval()
    oracle = tools.compressed(tmp_path, "W4A16", source, ignore=["classifier"])
    model, tokens = qcompile.from_pretrained(tmp_path), TOKENS[None] % 99
    compiled = qcompile.compile(model, (tokens,))
    assert sum("4-bit weights" in x.schedule for x in compiled.report.kernels) == 7
    assert decibels(compiled(tokens).logits, oracle(tokens).logits.detach()) > 90
    with pytest.raises(qcompile.InputError, match="that can generate"):
        qcompile.compile_decoder(tmp_path)


def test_fp8_blocks_with_short_edges(tmp_path):
    oracle = tiny(**WIDE | {"intermediate_size": 160})

    def quantize(tensors, config):
        for key in [x for x in tensors if x.endswith("proj.weight")]:
            rows, terms = tensors[key].shape
            scales = torch.rand(-(-rows // 128), -(-terms // 128)) + 0.5
            tensors[key], tensors[f"{key}_scale_inv"] = tensors[key].to(torch.float8_e4m3fn), scales
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :terms]
            oracle.get_parameter(key).copy_(tensors[key].float() * spread)
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}

    check_kernel(check(edited(tools.saved(oracle, tmp_path), quantize), oracle), "float8_e4m3fn")
    edited(tmp_path, lambda tensors, _: tensors.pop(f"{DOWN}.weight_scale_inv"))
    with pytest.raises(qcompile.InputError, match=r"down_proj.*no scales"):
        qcompile.from_pretrained(tmp_path)


@pytest.mark.parametrize(("kind", "width"), [("nf4", 256), ("fp4", 96)])
def test_bitsandbytes(kind, width, tmp_path):
    settings = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": kind == "nf4"}
    oracle = tools.bitsandbytes(tmp_path, tiny(**WIDE | {"intermediate_size": width}), **settings)
    check_kernel(check(tmp_path, oracle), "4-bit weights from a table")


@pytest.mark.parametrize(
    ("config", "schedule"),
    [
        (ao.Int8WeightOnlyConfig(version=2), "8-bit weights"),
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), "grouped integers"),
        (ao.Float8WeightOnlyConfig(), "float8_e4m3fn weights"),
    ],
    ids=["int8", "int4", "float8"],
)
def test_torchao(config, schedule, tmp_path):
    source = tools.saved(tiny(**WIDE), tmp_path / "source")
    oracle = loaded(source, quantization_config=transformers.TorchAoConfig(config))
    copy.deepcopy(oracle).save_pretrained(tmp_path)
    check_kernel(check(tmp_path, oracle), schedule, 60)
    unrounded = qcompile.from_pretrained(tmp_path, "float").get_submodule(DOWN).weight
    assert decibels(unrounded + 0, oracle.get_submodule(DOWN).weight.dequantize().detach()) > 120


@pytest.mark.slow
def test_floats_keep_their_width_and_shards_are_joined(tmp_path):
    oracle = tiny(**WIDE, tie_word_embeddings=True).bfloat16()
    oracle.save_pretrained(tmp_path, max_shard_size="100KB")
    size = sum(x.stat().st_size for x in tmp_path.glob("model-*"))
    decoder = qcompile.compile_decoder(tmp_path, 32)
    assert decibels(decoder(TOKENS, all_logits=True), logits_of(loaded(tmp_path))) > 100
    assert decoder.model.entry.program.weight_bytes < 1.15 * size and decoder.tokenizer is None
    (shard := min(tmp_path.glob("model-*"))).unlink()
    with pytest.raises(qcompile.InputError, match=f"index names '{shard.name}'"):
        qcompile.from_pretrained(tmp_path)


def loaded_by_transformers(kind, folder):
    if kind == "auto-round":
        named = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
        folder = edited(
            tools.auto_round(folder, "auto_gptq", group_size=32), with_settings(**named)
        )
    elif kind == "bitsandbytes":
        tools.bitsandbytes(folder, bnb_4bit_quant_type="nf4")
    else:
        tools.compressed(folder, "W4A16")
    model = loaded(folder, device_map="cpu")
    model.config.use_cache = False
    return model, logits_of(qcompile.from_pretrained(folder))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto-round", "bitsandbytes", "compressed-tensors"])
def test_a_model_that_transformers_loaded(kind, tmp_path):
    model, expected = loaded_by_transformers(kind, tmp_path)
    before = {key: x.clone() for key, x in model.state_dict().items()}
    decoder = qcompile.compile_decoder(model, 32)
    least_db = 100 if model.dtype == torch.float32 else 45  # auto-round turns it to float16
    assert decibels(decoder(TOKENS, all_logits=True), expected) > least_db
    assert qcompile.validate(decoder, model, (TOKENS,)).ok
    assert all(torch.equal(x, before[key]) for key, x in model.state_dict().items())
    own = logits_of(model)  # which makes some layers rearrange or widen their weights
    compiled = qcompile.compile(model, (TOKENS[None],))
    assert decibels(logits_of(compiled), own) > 30 and decibels(logits_of(compiled), expected) > 40
    for report in decoder.report, compiled.report:
        assert sum("4-bit weights" in x.schedule for x in report.kernels) == 7


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto-round", "bitsandbytes", "bitsandbytes, as stored"])
def test_the_backend_packs_a_model_that_transformers_loaded(kind, tmp_path, built_reports):
    model, expected = loaded_by_transformers(kind.partition(",")[0], tmp_path)
    for layer in model.modules() if "," in kind else ():
        layer.support_avx512bf16_for_cpu = False
    logits_of(model)  # on some CPUs, the first call rearranges the weights
    fast = torch.compile(model, backend="qcompile", options={"strict": True})
    assert decibels(logits_of(fast), expected) > 40
    assert sum("4-bit weights" in x.schedule for each in built_reports for x in each.kernels) == 7


def with_settings(**settings):
    return lambda _, config: config["quantization_config"].update(settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, _: x.pop(f"{DOWN}.qzeros"), "lacks '.*down_proj.qzeros'"),
        (lambda x, _: x.pop("model.norm.weight"), "lacks the tensor 'model.norm.weight'"),
        (lambda x, _: x.update({f"{DOWN}.scales": torch.ones(8, 7)}), "down_proj.*do not fit"),
        (lambda x, _: x[f"{DOWN}.g_idx"].fill_(99), "down_proj.*g_idx"),
        (lambda x, _: x.update({f"{DOWN}.qweight": x[f"{DOWN}.qweight"][:9]}), "does not hold 256"),
        (lambda x, _: x.update({f"{DOWN}.bias": torch.ones(128)}), "bias' has no place"),
        (lambda _, config: config.update(intermediate_size=288), r"is \[.*config calls for"),
        (lambda _, config: config.update(vocab_size=2**40), "config calls for"),
        (lambda _, config: config.update(num_hidden_layers=10**9), "1,000,000,000"),
        (lambda _, config: config.update(model_type="own"), "own code is never run"),
        (with_settings(checkpoint_format="marlin"), "layout 'marlin'"),
        (with_settings(quant_method="hqq"), "quant_method, 'hqq'"),
    ],
)
def test_a_faulty_folder_is_named_with_the_cause(change, words, tmp_path):
    tools.gptq(tmp_path, tiny(**WIDE))
    with pytest.raises(qcompile.Error, match=words) as caught:
        qcompile.from_pretrained(edited(tmp_path, change))
    assert tmp_path.name in str(caught.value)


def test_no_code_or_pickle_runs(tmp_path):
    source, mark = tiny(**WIDE), tmp_path / "ran"
    tools.saved(source, tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    names = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}
    edited(tmp_path, lambda _, config: config.update(auto_map=names, architectures=["pipeline"]))
    assert decibels(logits_of(qcompile.from_pretrained(tmp_path)), logits_of(source)) > 100
    data = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(data[:-9])
    with pytest.raises(qcompile.InputError, match=r"model\.safetensors"):
        qcompile.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(qcompile.InputError, match="only as pickles"):
        qcompile.from_pretrained(tmp_path)
    assert not mark.exists()
