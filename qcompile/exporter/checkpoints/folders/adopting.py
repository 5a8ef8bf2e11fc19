"""Models that transformers itself loaded from a quantized checkpoint.

Their layers unpack weights in code that cannot be traced, or replace them by floats at the first
call. But they hold the checkpoint's own tensors, which are read here as they would be from a file.
"""

from __future__ import annotations

import copy
from typing import Any

import torch

from qcompile.exporter.checkpoints.blame import reading
from qcompile.exporter.checkpoints.folders.layer import Layer, Settings
from qcompile.exporter.checkpoints.folders.methods import METHODS, Method, classes_of


def adopted(model: torch.nn.Module) -> torch.nn.Module:
    """A copy with plain layers in place of those, which shares all other tensors."""
    replaced: dict[int, Any] = {}
    for owner in (x for x in model.modules() if "hf_quantizer" in vars(x)):
        given = owner.config.quantization_config  # type: ignore[union-attr]
        settings = given if isinstance(given, dict) else given.to_dict()  # type: ignore[union-attr, operator]
        name = str(getattr(kind := settings.get("quant_method"), "value", kind))
        for path, module in owner.named_modules() if name in METHODS else ():
            with reading(owner.name_or_path or "the model", path):  # type: ignore[arg-type]
                if layer := _plain(path, module, METHODS[name], settings, owner.dtype):
                    replaced[id(module)] = layer
        replaced |= {id(x): x for x in (owner.hf_quantizer, owner.config)}
    if not any(isinstance(x, torch.nn.Module) for x in replaced.values()):
        return model
    shared = {id(x): x for x in (*model.parameters(), *model.buffers())}
    other = copy.deepcopy(model, shared | replaced)
    for module in other.modules():
        vars(module).pop("hf_quantizer", None)
        if hook := vars(module).pop("ct_decompress_hook", None):
            hook.remove()
        if "_original_forward_func" in vars(module):
            from compressed_tensors.offload.module import remove_module_offload

            remove_module_offload(module, onload_tensors=True)
    return other


def _plain(
    path: str, module: torch.nn.Module, method: Method, settings: Settings, dtype: Any
) -> torch.nn.Module | None:
    if any(module.children()):
        return None
    tensors = {f"{path}.{key}": x.cpu() for key, x in method.tensors_of(module).items()}
    if path not in method.layers(tensors):
        return None
    device = next(x.device for x in (*module.parameters(), *module.buffers()))
    weight = method.read(Layer(path, tensors, classes_of(module)), settings).to(device, dtype)
    if isinstance(module, torch.nn.Embedding):
        layer: Any = copy.copy(module)
        vars(layer).update(_parameters={}, _buffers=dict(module.named_buffers()))
        vars(layer).pop("forward", None)
    else:
        layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        if (bias := tensors.get(f"{path}.bias")) is not None:
            layer.bias = torch.nn.Parameter(bias.to(device, dtype), False)
    layer.weight = torch.nn.Parameter(weight, False)
    return layer.train(module.training)
