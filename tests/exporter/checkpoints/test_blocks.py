"""Each type of GGUF block, against `gguf`'s own decoding."""

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from qcompile.exporter.checkpoints.gguf_files.blocks import BLOCKS
from qcompile.exporter.checkpoints.weights import building
from qcompile.exporter.checkpoints.weights.coding import unpacked
from qcompile.exporter.checkpoints.weights.rounding import InBlocks, Scheme
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight
from qcompile.ir.formats import Integers
from tests.exporter.checkpoints.writing import Kind, random_blocks

ROWS, TERMS = 128, 512
SLACK_BYTES = 1 << 16  # for the places of a row's bits, which a lookup reads


def weights_of(name, shape=(ROWS, TERMS), seed=0):
    blocks = random_blocks(name, shape, seed)
    packed = PackedWeight.of(BLOCKS[name].coding(shape[-1]), [torch.from_numpy(blocks)])
    return packed, torch.from_numpy(gguf.dequantize(blocks, Kind[name])), blocks.nbytes


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6 * float(expected.abs().max()))


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCKS)
@given(seed=st.integers(0, 1 << 16), blocks=st.integers(1, 3))
def test_eager_and_the_ir_decode_as_gguf_does(name, seed, blocks):
    packed, real, _ = weights_of(name, (2, 3, 256 * blocks), seed)
    assert torch.equal(packed.dequantize(), real)
    for _, op in packed.recipe.coding.sources:
        ours = op.numbers(packed.stored0.numpy())
        assert ours.tobytes() == unpacked(op, packed.stored0).view(torch.uint8).numpy().tobytes()


def cases():
    others = {"Q3_K": "generic", "Q5_1": "generic", "Q4_K": "cuda-sim", "IQ4_XS": "cuda-sim"}
    return [(name, "cpu") for name in BLOCKS] + [*others.items()]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target"), cases())
def test_a_tied_table_is_stored_once_and_multiplied_in_integers(name, target):
    packed, real, size = weights_of(name)
    packed = packed.rounding(InBlocks())

    def both(x, rows):
        return F.linear(x, packed), F.embedding(rows, packed)

    x, rows, count = torch.randn(9, TERMS), torch.tensor([5, 0, 127]), {0: Dim.DYNAMIC}
    compiled = qcompile.compile(both, (x, rows), target, (count, count))
    wanted = packed.recipe.coding.form.title
    wanted = f"grouped integers, {wanted}" if target != "cuda-sim" else wanted
    assert any(wanted in kernel.schedule for kernel in compiled.report.kernels)
    assert compiled.entry.program.weight_bytes <= size * 1.1 + SLACK_BYTES // 4
    for data in x, x[:1]:
        sums, picked = compiled(data, rows)
        assert_close(sums, (InBlocks()(data).double() @ real.double().T).float())
        assert_close(sums, both(data, rows)[0])
        assert_close(picked, real[rows])


@pytest.mark.parametrize("name", ["Q4_K", "Q3_K", "Q5_0", "MXFP4"])
def test_a_table_alone_keeps_the_size_of_the_file(name):
    packed, real, size = weights_of(name, (2048, TERMS))
    rows = torch.tensor([[2047, 3], [0, 3]])
    compiled = qcompile.compile(lambda rows: F.embedding(rows, packed), (rows,))
    assert compiled.entry.program.weight_bytes <= size + SLACK_BYTES
    assert_close(compiled(rows), real[rows])
    with pytest.raises(IndexError):
        compiled(rows + 1)


def test_any_other_op_sees_the_real_weights():
    packed, real, _ = weights_of("Q4_0")
    assert torch.equal(packed[3:5] * 2, real[3:5] * 2) and torch.equal(packed.t() + 0, real.T)
    assert packed.bfloat16().dtype == torch.bfloat16 and isinstance(packed.half(), PackedWeight)
    with pytest.raises(qcompile.UnsupportedError, match="cannot be written to"):
        packed.mul_(2)


def test_rounding_does_not_depend_on_the_layout_of_a_batch():
    packed, real, _ = weights_of("Q4_0")
    x = torch.randn(3, 7, TERMS)[:, 2:5]
    expected = InBlocks()(x.reshape(-1, TERMS)) @ real.T
    assert_close(F.linear(x, packed.rounding(InBlocks())).flatten(0, 1), expected)


@given(bits=st.integers(2, 8), count=st.integers(1, 70), seed=st.integers(0, 99))
def test_codes_end_to_end(bits, count, seed):
    codes = np.random.default_rng(seed).integers(0, 1 << bits, (3, count), np.uint8)
    stream = np.packbits(codes[..., None] >> np.arange(bits) & 1, None, "little")
    stored = building.packed(torch.from_numpy(codes), bits)
    assert stored[0, : count * bits // 8].tolist() == stream[: count * bits // 8].tolist()
    assert building.codes_in(stored, Integers(bits), count).tolist() == codes.tolist()


@given(seed=st.integers(0, 99))
def test_float8_activations_round_as_torch_does(seed):
    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(seed)) * torch.logspace(
        -4, 3, 64
    )
    expected = x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(Scheme(True, True, "stored")(x, torch.ones(1, 1)), expected)
