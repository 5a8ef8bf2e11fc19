"""Native quantized embeddings and embedding bags."""

import pytest
import torch
import torch.ao.nn.quantized as nnq
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.ao import quantization as tq
from torch.export import Dim

import qcompile
from tests.support.graphs import assert_same

ROWS = 1100


def native(kind, bits, width, **options):
    source = getattr(torch.nn, kind)(ROWS, width, **options)
    source.qconfig = (
        tq.float_qparams_weight_only_qconfig
        if bits == 8
        else tq.float_qparams_weight_only_qconfig_4bit
    )
    return getattr(nnq, kind).from_float(source)


def assert_reads_codes(compiled, bits, width):
    assert (
        compiled.report.arena_bytes < 4096 and "vector runs" in compiled.report.kernels[-1].schedule
    )
    if width % 64 == 0:
        assert compiled.entry.program.weights.size < ROWS * (width * bits // 8 + 9)


@pytest.mark.parametrize("width", [64, 50])
@pytest.mark.parametrize("bits", [8, 4])
def test_embedding(bits, width):
    table, ids = native("Embedding", bits, width), torch.randint(ROWS, (4, 9))
    compiled = qcompile.compile(table, (ids,))
    assert_reads_codes(compiled, bits, width)
    # `from_float` forgets that a table has 4 bits, and eager then misreads it.
    table.dtype = torch.quint8 if bits == 8 else torch.quint4x2
    assert_same(compiled(ids), table(ids))


@pytest.mark.slow
@settings(max_examples=10)
@given(
    bits=st.sampled_from([8, 4]),
    width=st.sampled_from([2, 24, 64, 128, 200]),
    weighted=st.booleans(),
    has_end=st.booleans(),
    dtype=st.sampled_from([torch.int64, torch.int32]),
)
def test_bags_of_any_length(bits, width, weighted, has_end, dtype):
    bag = native("EmbeddingBag", bits, width, mode="sum", include_last_offset=has_end)

    def inputs(lengths):
        offsets = torch.tensor([0, *lengths]).cumsum(0).to(dtype)
        ids = torch.randint(ROWS, (sum(lengths),), dtype=dtype)
        return ids, offsets if has_end else offsets[:-1], *[torch.randn(len(ids))] * weighted

    example = inputs([3, 0, 5, 2])
    compiled = qcompile.compile(bag, example, dynamic_shapes=[{0: Dim.AUTO}] * len(example))
    assert_reads_codes(compiled, bits, width)
    for each in (example, inputs([0, 0, 1, 40, 0]), inputs([7] * 300)):
        torch.testing.assert_close(compiled(*each), bag(*each), rtol=1e-5, atol=1e-5)


def test_bad_indices_and_offsets_are_index_errors():
    bag, ids, offsets = (
        native("EmbeddingBag", 8, 16, mode="sum"),
        torch.arange(6),
        torch.tensor([0, 2, 4]),
    )
    compiled = qcompile.compile(bag, (ids, offsets))
    for bad in ([0, 7, 7], [0, 4, 2], [-1, 2, 4]):
        with pytest.raises(IndexError):
            compiled(ids, torch.tensor(bad))
    with pytest.raises(IndexError):
        compiled(ids + ROWS - 5, offsets)
    assert qcompile.validate(compiled, bag, (ids, offsets)).ok


@pytest.mark.parametrize("size", ["byte", "4bit"])
def test_prepacked_tables_and_rows_of_indices(size):
    ops, ids = torch.ops.quantized, torch.randint(50, (5, 3))
    packed = getattr(ops, f"embedding_bag_{size}_prepack")(torch.randn(50, 32))

    def model(ids):
        return getattr(ops, f"embedding_bag_{size}_rowwise_offsets")(packed, ids)

    torch.testing.assert_close(qcompile.compile(model, (ids,))(ids), model(ids))


@pytest.mark.parametrize("mode", ["sum", "mean"])
@torch.no_grad()
def test_float_bags(mode):
    bag, inputs = (
        torch.nn.EmbeddingBag(50, 20, mode=mode),
        (torch.randint(50, (9,)), torch.tensor([0, 4, 4])),
    )
    torch.testing.assert_close(qcompile.compile(bag, inputs)(*inputs), bag(*inputs))
    torch.testing.assert_close(
        torch.compile(bag, backend="qcompile", options={"strict": True})(*inputs), bag(*inputs)
    )
