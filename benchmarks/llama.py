"""llama.cpp: it quantizes the benchmarks' GGUF files, and is the peer on them."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch

from tests.exporter.checkpoints import writing, writing_recurrent

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_QUIET, None)
llama_cpp.llama_backend_init()


def write_floats(model: Any, path: Path) -> None:
    if architecture := writing_recurrent.ARCHITECTURES.get(model.config.model_type):
        keys = writing_recurrent.keys_of(model.config)
        tensors = writing_recurrent.tensors_of(model, quantizes=False)
    else:
        architecture, keys = "llama", writing.keys_of(model.config)
        tensors = writing.tensors_of(model, architecture, quantizes=False)
    file = writing.gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writing.add_key(file, f"{architecture}.{key}", value)
    file.add_vocab_size(model.config.vocab_size)
    file.add_tokenizer_model("none")
    for name, (data, _) in tensors.items():
        file.add_tensor(name, data)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def quantize(source: Path, path: Path, kind: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError("llama.cpp could not quantize the model")


class Context:
    """Sequences of equal length, which share each step."""

    def __init__(self, path: Path, sequences: int, length: int, *, flash: bool) -> None:
        defaults = llama_cpp.llama_model_default_params()
        self._weights = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.n_ctx, options.n_seq_max = sequences * (length + 256), sequences
        options.flash_attn_type = flash
        self._handle = llama_cpp.llama_init_from_model(self._weights, options)
        self._batch = llama_cpp.llama_batch_init(options.n_batch, 0, 1)

    def step(self, past: int, texts: Sequence[Sequence[int]], *, all_logits: bool = False) -> None:
        """Each sequence keeps `past` tokens, and adds its text."""
        for which in range(len(texts)):
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._handle), which, past, -1)
        batch, count = self._batch, len(texts[0])
        batch.n_tokens = len(texts) * count
        for row, (which, at) in enumerate(np.ndindex(len(texts), count)):
            batch.token[row], batch.pos[row] = texts[which][at], past + at
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, which
            batch.logits[row] = all_logits or at == count - 1
        if llama_cpp.llama_decode(self._handle, batch):
            raise RuntimeError("llama.cpp could not decode")
        llama_cpp.llama_synchronize(self._handle)

    def logits(self, tokens: Sequence[int], vocabulary: int) -> np.ndarray:
        self.step(0, [tokens], all_logits=True)
        found = llama_cpp.llama_get_logits(self._handle)
        return np.ctypeslib.as_array(found, (len(tokens), vocabulary)).copy()

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)
        llama_cpp.llama_model_free(self._weights)
