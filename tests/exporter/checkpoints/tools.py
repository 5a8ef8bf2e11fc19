"""Checkpoints as each format's own tool writes them."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.exporter.checkpoints.writing import TEMPLATE, WORDS, tiny

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


def saved(model, folder):
    model.save_pretrained(folder)
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [("a", "b")], chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def edited(folder, change):
    """`change` takes the tensors and the config, and alters them."""
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    change(tensors, config)
    save_file({key: x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def auto_round(folder, form, model=None, **scheme):
    from auto_round import AutoRound

    source = saved(model or tiny(**WIDE), folder / "source")
    settings = {"scheme": "W4A16", "iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
    AutoRound(str(source), **settings | scheme).quantize_and_save(str(folder / "out"), format=form)
    return next((folder / "out").rglob("config.json")).parent


def compressed(folder, scheme, model=None, **config):
    """Also gives the model before it was packed, whose forward rounds as the scheme says."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor

    model = model or tiny(**WIDE)
    group = ct.preset_name_to_scheme(scheme, ["Linear"]) if isinstance(scheme, str) else scheme
    settings = {"config_groups": {"first": group}, "ignore": ["lm_head"]} | config
    ct.apply_quantization_config(model, ct.QuantizationConfig(**settings))
    for layer in (x for x in model.modules() if hasattr(x, "weight_scale")):
        own = layer.quantization_scheme
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        ranges = {"weight": (blocks.amin((1, 3)), blocks.amax((1, 3)), own.weights)}
        if hasattr(layer, "input_scale"):
            ranges["input"] = torch.tensor([-5.0]), torch.tensor([7.0]), own.input_activations
        for name, given in ranges.items():
            found = ct.utils.calculate_qparams(*given)
            for role, value in zip(("scale", "zero_point"), found, strict=True):
                if (held := getattr(layer, f"{name}_{role}", None)) is not None:
                    held.data.copy_(value.reshape(held.shape))
    packed = copy.deepcopy(model)
    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    packed.save_pretrained(folder)
    compressor.update_config(folder)
    return model


def bitsandbytes(folder, model=None, **settings):
    """Also gives a float model with the weights that it decodes."""
    import bitsandbytes as bnb

    oracle = model or tiny(**WIDE)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = loaded(saved(oracle, folder / "source"), quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            real = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            oracle.get_submodule(name).weight.copy_(real)
    return oracle


def words(codes, bits):
    """Along the first axis, lowest bits first, as GPTQ has them."""
    stream = (codes.T[..., None].long() >> torch.arange(bits) & 1).flatten(1).unflatten(1, (-1, 32))
    return (stream << torch.arange(32)).sum(2).to(torch.int32).T.contiguous()


def gptq(folder, model, bits=4, version=2, desc_act=False, lowest_zero=1, **config):
    """Random codes, for what no tool here writes. Gives a float model with their values."""
    model.save_pretrained(folder)

    def quantize(tensors, described):
        for key in [x for x in tensors if "layers" in x and tensors[x].shape[0] > 8]:
            if tensors[key].dim() != 2:
                continue
            (outputs, terms), name = tensors.pop(key).shape, key.removesuffix("weight")
            groups = torch.arange(terms) // 32
            # Layers with the same input get the same order, as calibration gives them.
            shuffled = torch.randperm(
                terms, generator=torch.Generator().manual_seed(terms + len(name))
            )
            groups = groups[shuffled] if desc_act else groups
            codes = torch.randint(1 << bits, (terms, outputs))
            zeros = torch.randint(lowest_zero, 1 << bits, (terms // 32, outputs))
            scales = (torch.rand(zeros.shape) / (2 << bits)).half()
            real[key] = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
            less = words(torch.ones_like(zeros.T), bits) * (version == 1)
            if 32 % bits and version == 1:
                zeros, less = zeros - 1, 0
            own = {"qweight": words(codes, bits), "qzeros": (words(zeros.T, bits) - less).T}
            own |= {"scales": scales, "g_idx": groups.int()}
            tensors |= {name + part: x for part, x in own.items()}
        form = {"checkpoint_format": "gptq" + "_v2" * (version == 2), "desc_act": desc_act}
        described["quantization_config"] = {"quant_method": "gptq", "bits": bits} | form | config

    real = {}
    edited(folder, quantize)
    model.save_pretrained(folder / "float")
    return loaded(edited(folder / "float", lambda tensors, _: tensors.update(real)))
