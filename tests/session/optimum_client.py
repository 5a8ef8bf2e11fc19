"""Exports tiny models with Optimum, and runs its classes on ONNX Runtime and on qcompile.

It is a program, since Optimum needs an older transformers than the other tests have.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import onnxruntime
import torch
import transformers

import qcompile

SIZES = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "pad_token_id": 0}
TOKENS = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 10]])


def exported(kind, model, folder):
    model.save_pretrained(folder / "source")
    kind = getattr(import_module("optimum.onnxruntime"), kind)
    kind.from_pretrained(folder / "source", export=True).save_pretrained(folder)


def answers(folder, binds):
    options, optimum = {"use_io_binding": binds}, import_module("optimum.onnxruntime")
    causal = optimum.ORTModelForCausalLM.from_pretrained(folder / "llama", **options)
    encoder = optimum.ORTModelForFeatureExtraction.from_pretrained(folder / "bert", **options)
    texts = [
        causal.generate(x, attention_mask=(x > 0).long(), max_new_tokens=6)
        for x in (TOKENS[:1], TOKENS)
    ]
    features = encoder(TOKENS, (TOKENS > 0).long(), torch.zeros_like(TOKENS)).last_hidden_state
    return {
        "session": type(causal.session).__module__,
        "texts": [x.tolist() for x in texts],
        "features": features[:, -1, :8].flatten().tolist(),
    }


def main(folder):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, eos_token_id=None)
    exported("ORTModelForCausalLM", transformers.LlamaForCausalLM(config), folder / "llama")
    exported(
        "ORTModelForFeatureExtraction",
        transformers.BertModel(transformers.BertConfig(**SIZES)),
        folder / "bert",
    )
    found = [answers(folder, binds=False)]
    onnxruntime.InferenceSession, onnxruntime.IOBinding = (
        qcompile.InferenceSession,
        qcompile.IOBinding,
    )
    for name in [x for x in sys.modules if x.startswith("optimum.onnxruntime")]:
        del sys.modules[name]  # as if the swap had come first
    found += [answers(folder, binds=x) for x in (False, True)]
    (folder / "answers.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
