"""Reads a folder's config and tensors. Nothing in it is run or unpickled."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.checkpoints import assembly
from qcompile.exporter.checkpoints.blame import reading
from qcompile.exporter.checkpoints.folders import awq, torchao_tensors
from qcompile.exporter.checkpoints.folders.layer import Layer, Settings
from qcompile.exporter.checkpoints.folders.methods import METHODS, classes_of
from qcompile.exporter.checkpoints.json_files import read_json
from qcompile.exporter.checkpoints.sources import Checkpoint
from qcompile.progress import with_progress

# Older tools keep their settings in a file of their own.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# Through these, a config could name code to fetch, or have transformers quantize again.
_DROPPED = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")
_DROPPED += ("compression_config", "transformers_weights")  # type: ignore[assignment]
_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale", ".k_zero_point", ".v_zero_point", ".kv_scale")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def _harmless(config: Any, most_layers: int) -> Any:
    if not isinstance(config, dict):
        return config
    for key, count in config.items():
        if key.endswith(("layers", "layer")) and isinstance(count, int) and count > most_layers:
            raise InputError(f"its {key} is {count:,}, but there are {most_layers:,} tensors")
    kept = (key for key in config if key not in _DROPPED and not key.startswith("_"))
    return {key: _harmless(config[key], most_layers) for key in kept}


def _settings(folder: Path, config: Settings) -> Settings:
    own = config.get("quantization_config") or config.get("compression_config")
    stated = own or (config.get("text_config") or {}).get("quantization_config") or {}
    if any(stated.get(f"load_in_{bits}bit") for bits in (4, 8)):
        stated = {"quant_method": "bitsandbytes"} | stated
    for name, method in _SETTINGS_FILES.items():
        if (folder / name).exists() and stated.get("quant_method", method) == method:
            return {"quant_method": method} | read_json(folder / name) | stated
    return stated


def _shards(checkpoint: Checkpoint) -> list[Path]:
    folder, found = checkpoint.path, [x for x in checkpoint.files if x.suffix == ".safetensors"]
    if (folder / "model.safetensors") in found:
        return [folder / "model.safetensors"]
    if indices := [x for x in checkpoint.files if x.name == "model.safetensors.index.json"]:
        shards = [
            folder / name for name in sorted(set(read_json(indices[0])["weight_map"].values()))
        ]
        for missing in (x for x in shards if x not in found):
            raise InputError(f"its index names {missing.name!r}, which is not in the folder")
        return shards
    if len(found) > 1:
        raise InputError("it has several safetensors files, and no model.safetensors.index.json")
    return found


def _tensors(shards: list[Path]) -> tuple[dict[str, torch.Tensor], dict[str, Path], dict[str, str]]:
    """With the file of each, and all the files' metadata."""
    tensors, homes, metadata = {}, {}, dict[str, str]()
    for file in shards:
        # A mapped file that is overwritten would kill the process.
        with reading(file), safe_open(file, "pt", backend="pread") as opened:
            metadata |= opened.metadata() or {}
            for key in with_progress(keys := opened.keys(), len(keys), "reading", "tensor"):
                with reading(file, key):
                    tensors[key], homes[key] = opened.get_tensor(key), file
    return tensors, homes, metadata


def _outline(folder: Path, described: Settings, tensor_count: int) -> Any:
    with reading(folder / "config.json"):
        if described.get("model_type") not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"transformers has no model of the type {described.get('model_type')!r}, and a "
                "checkpoint's own code is never run"
            )
        config = transformers.AutoConfig.for_model(**_harmless(described, tensor_count))
        if getattr(config, "attn_logit_softcapping", None):  # the others leave the cap out
            config = type(config).from_dict(config.to_dict(), attn_implementation="eager")
        named = (getattr(transformers, str(x), None) for x in config.architectures or ())
        kinds = [x for x in named if getattr(x, "config_class", None) is type(config)]
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        kind = kinds[0] if kinds else causal or transformers.MODEL_MAPPING[type(config)]
        return assembly.outline(kind, config)


def load(checkpoint: Checkpoint, activations: str | None) -> assembly.Loaded:
    folder, described = checkpoint.path, read_json(checkpoint.path / "config.json")
    settings = _settings(folder, described)
    if (method := settings.get("quant_method")) not in (None, "torchao", *METHODS):
        raise UnsupportedError(
            f"its quant_method, {method!r}, is not supported; {', '.join(METHODS)} and torchao are"
        )
    tensors, homes, metadata = _tensors(_shards(checkpoint))
    outline = _outline(folder, described, len(tensors))
    tensors = {key: x for key, x in tensors.items() if not key.endswith(_CACHE_SCALES)}
    prefix = f"{outline.base_model_prefix}."
    modules = {name.removeprefix(prefix): x for name, x in outline.named_modules()}
    if method == "torchao":
        tensors = torchao_tensors.rebuilt(tensors, metadata)
        if activations:
            tensors = {key: torchao_tensors.as_packed(x) for key, x in tensors.items()}
    elif method:
        layers = METHODS[method].layers(tensors).items()
        for name, key in with_progress(layers, len(layers), "arranging", "layer"):
            module = modules.get(name.removeprefix(prefix))
            layer = Layer(name, tensors, classes_of(module)) if module else Layer(name, tensors)
            with reading(homes[key], key):
                weight = METHODS[method].read(layer, settings)
            # GPT-2's layers hold their matrices turned.
            tensors[f"{name}.weight"] = weight.t() if "Conv1D" in layer.classes else weight
    for key, x in tensors.items():
        if type(x) is torch.Tensor and x.dim() > 1 and x.itemsize == 1 and key.endswith("weight"):
            with reading(homes[key], key):
                raise InputError(f"it is {x.dtype}, but no scales go with it")
    divisors = {
        key: tensors.pop(key) for key in [*tensors] if key.endswith(".scales") and method == "awq"
    }
    model = assembly.filled(outline, tensors, activations)
    for key, scales in divisors.items():
        name = key.removesuffix(".scales")
        model.set_submodule(name, awq.Divided(model.get_submodule(name), scales), strict=True)
    if (file := folder / "generation_config.json") in checkpoint.files and model.can_generate():
        with reading(file):
            model.generation_config = transformers.GenerationConfig.from_dict(
                _harmless(read_json(file), 0)
            )
    return assembly.Loaded(model, lambda: _tokenizer(checkpoint, model.config))


def _tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    if not any(x.name in _TOKENIZER_FILES for x in checkpoint.files):
        return None
    with reading(checkpoint.path):
        return transformers.AutoTokenizer.from_pretrained(
            checkpoint.path, config=config, trust_remote_code=False
        )
