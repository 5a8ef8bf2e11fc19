"""Tiny language models in ONNX, in the form that ONNX Runtime GenAI's builder gives them."""

import numpy as np

from tests.support.onnx_graphs import model_of

WORDS, POSITIONS = 288, 700
PASTS = [f"past_key_values.{at}.{role}" for at in range(2) for role in ("key", "value")]


def language_model(dtype="float", options=""):
    """Two layers of four heads, which share keys in pairs."""
    random, kind = np.random.default_rng(0), {"float": np.float32, "float16": np.float16}[dtype]
    turns = np.arange(POSITIONS)[:, None] * 100.0 ** (-np.arange(8) / 8)
    weights = {"cos": np.cos(turns), "sin": np.sin(turns), "table": random.normal(size=(WORDS, 64))}
    weights["head"] = random.normal(size=(64, WORDS)) / 8
    nodes = """sum = ReduceSum<keepdims=0>(attention_mask, axes)  less = Sub(sum, one)
        last = Cast<to=6>(less)  shape = Shape(attention_mask)  size = Gather(shape, one)
        total = Cast<to=6>(size)  x0 = Gather(table, input_ids)"""
    for at in range(2):
        weights[f"w{at}"] = random.normal(size=(64, 128)) / 8
        nodes += f"""
            qkv{at} = MatMul(x{at}, w{at})
            y{at}, "present.{at}.key", "present.{at}.value" = com.microsoft.GroupQueryAttention
                <num_heads=4, kv_num_heads=2, do_rotary=1{options}>
                (qkv{at}, , , "{PASTS[2 * at]}", "{PASTS[2 * at + 1]}", last, total, cos, sin)
            x{at + 1} = Add(x{at}, y{at})"""
    pasts = ", ".join(f'{dtype}[batch, 2, past, kv_cache_dim] "{x}"' for x in PASTS)
    presents = pasts.replace("past_key_values", "present").replace("past", "total")
    return model_of(
        f"""(int64[batch, count] input_ids, int64[batch, total] attention_mask, {pasts})
        => ({dtype}[batch, count, {WORDS}] logits, {presents})
        {{ {nodes}  logits = MatMul(x2, head) }}""",
        axes=[1],
        one=1,
        **{name: x.astype(kind) for name, x in weights.items()},
    )


def feeds_for(tokens, pasts=None, dtype=np.float32):
    pasts = pasts or [np.zeros((1, 2, 0, 16), dtype)] * len(PASTS)
    mask = np.ones((1, pasts[0].shape[2] + len(tokens)), np.int64)
    return {
        "input_ids": np.array([tokens]),
        "attention_mask": mask,
        **dict(zip(PASTS, pasts, strict=True)),
    }
