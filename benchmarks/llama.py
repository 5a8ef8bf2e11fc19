"""llama.cpp as a peer, on weights of the same shapes. Its logits are not comparable."""

import ctypes
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import torch

KINDS = {4: llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, 8: llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0}
_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def _write(model: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    for setting, value in {
        writer.add_block_count: config.num_hidden_layers,
        writer.add_context_length: config.max_position_embeddings,
        writer.add_embedding_length: config.hidden_size,
        writer.add_feed_forward_length: config.intermediate_size,
        writer.add_head_count: config.num_attention_heads,
        writer.add_head_count_kv: config.num_key_value_heads,
        writer.add_layer_norm_rms_eps: config.rms_norm_eps,
        writer.add_vocab_size: config.vocab_size,
        writer.add_tokenizer_model: "none",
    }.items():
        setting(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Context:
    """Has the calls of a qcompile decoder."""

    def __init__(self, weights: Any, length: int, *, flash: bool) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.n_ctx, options.flash_attn_type = length, flash
        self.handle = llama_cpp.llama_init_from_model(weights, options)

    def reset(self, length: int = 0) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.handle), 0, length, -1)

    def __call__(self, tokens: Sequence[int]) -> None:
        given = (ctypes.c_int32 * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self.handle, llama_cpp.llama_batch_get_one(given, len(given))):
            raise RuntimeError("llama.cpp could not decode")
        llama_cpp.llama_synchronize(self.handle)


@contextmanager
def contexts(float_model: Any, bits: int, length: int) -> Iterator[dict[str, Context]]:
    """With and without its flash attention."""
    llama_cpp.llama_log_set(_QUIET, None)
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        plain, narrow = Path(folder, "float.gguf"), Path(folder, "narrow.gguf")
        _write(float_model, plain)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype, options.pure = KINDS[bits], True
        if llama_cpp.llama_model_quantize(bytes(plain), bytes(narrow), ctypes.byref(options)):
            raise RuntimeError("llama.cpp could not quantize the model")
        defaults = llama_cpp.llama_model_default_params()
        weights = llama_cpp.llama_model_load_from_file(bytes(narrow), defaults)
        made = {
            name: Context(weights, length, flash=name == "flash") for name in ("plain", "flash")
        }
        yield made
        for context in made.values():
            llama_cpp.llama_free(context.handle)
        llama_cpp.llama_model_free(weights)
