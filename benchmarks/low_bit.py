"""torchao models, tables, bags and caches: prints a table in docs/benchmarks.md."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.ao.nn.quantized as nnq
from torchao import quantization as ao

import qcompile
from benchmarks import networks, rivals
from benchmarks.timing import Call, chosen_rows, print_row, side_by_side
from examples import beam_cache, generate_text


class Row(NamedTuple):
    model: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]
    for_inductor: Callable[..., Any] | None  # None where Dynamo cannot trace the model
    streams_weights: bool = False


def table(bits: int) -> Row:
    model = torch.nn.Sequential(torch.nn.Embedding(30522, 384))
    ao.quantize_(model, generate_text.CONFIGS[bits], lambda layer, _: layer is model[0])
    return Row(model, (torch.randint(30522, (8, 128)),), model)


def bag(bits: int, width: int, weighted: bool = False) -> Row:
    """512 bags of 0 to 60 rows, from half a million."""
    rows, dtype = 500_000, torch.quint8 if bits == 8 else torch.quint4x2
    model = nnq.EmbeddingBag(rows, width, mode="sum", include_last_offset=True, dtype=dtype)
    parameters = torch.rand(rows) + 1, torch.rand(rows)
    model.set_weight(
        torch.quantize_per_channel(torch.rand(rows, width) * 2**bits, *parameters, 0, dtype)
    )
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), torch.randint(61, (512,)).cumsum(0)])
    ids = torch.randint(rows, (int(offsets[-1]),))
    return Row(
        model,
        (ids, offsets, *[torch.rand(len(ids))] * weighted),
        None,
    )


def cache_step() -> Row:
    cache = beam_cache.BeamCache(length=2048)
    return Row(cache, beam_cache.step_inputs(2000), copy.deepcopy(cache))


def cache_reorder() -> Row:
    reorder = beam_cache.BeamCache(length=2048).reorder
    return Row(reorder, (torch.tensor([2, 0, 0, 3]),), reorder)


def dynamic_minilm() -> Row:
    """Inductor gets the float model, which it runs faster than the quantized one."""
    model, batches = networks.minilm(128)
    quantized = copy.deepcopy(model)
    ao.quantize_(quantized, ao.Int8DynamicActivationInt8WeightConfig())
    return Row(quantized, batches[0], model)


def smollm(bits: int, tokens: int) -> Row:
    language_model = generate_text.quantized(bits)

    def logits(ids: torch.Tensor) -> torch.Tensor:
        return language_model(ids, use_cache=False, logits_to_keep=1).logits

    return Row(logits, (torch.arange(tokens)[None] + 99,), logits, tokens == 1)


ROWS: dict[str, Callable[[], Row]] = {
    **{f"table, int{bits}": partial(table, bits) for bits in (8, 4)},
    **{
        f"bag, int{bits} x {width}": partial(bag, bits, width)
        for bits in (8, 4)
        for width in (32, 64, 256)
    },
    "bag, int8 x 128, weighted": partial(bag, 8, 128, True),
    "cache step": cache_step,
    "cache reorder": cache_reorder,
    "minilm, dynamic int8": dynamic_minilm,
    **{
        f"smollm, int{bits} x {n}": partial(smollm, bits, n)
        for bits, n in ((8, 1), (4, 1), (4, 128))
    },
}


def reading(size: int) -> Call:
    """Reads this many bytes, and does next to nothing with them."""
    return torch.ones(size // 4).sum


def measure(name: str) -> None:
    model, inputs, for_inductor, streams_weights = ROWS[name]()
    compiled = qcompile.compile(model, inputs)
    calls = {"qcompile": partial(compiled, *inputs), "eager": partial(model, *inputs)}
    if for_inductor is not None:
        calls["inductor"] = rivals.with_inductor(for_inductor, inputs)
    peers = list(calls)[1:]
    if streams_weights:  # of the word table, only one row is read
        table_bytes = 49152 * 576 * (1 if "int8" in name else 5 / 8)
        calls["reading"] = reading(int(compiled._program.weights.size - table_bytes))
    times = side_by_side(calls)
    share = f"{times['reading'] / times['qcompile']:.0%}" if streams_weights else ""
    speedup = min(times[peer] for peer in peers) / times["qcompile"]
    print_row([name, times["qcompile"], times["eager"], times.get("inductor", ""), speedup, share])


def main() -> None:
    names = chosen_rows(__doc__, ROWS)
    print_row(
        ["Work", "qcompile", "Eager", "Inductor", "x faster peer", "Share of bandwidth"],
        header=True,
    )
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
