"""Random chains and small networks, in the simulator and on a GPU where there is one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim
from torchao import quantization as ao

import qcompile
from qcompile.lowering.cuda.products.weight_only import kernels
from tests.cuda.cubins import machine_code, needs_nvcc
from tests.cuda.devices import OnDevice, on_both
from tests.end_to_end.test_models import decibels
from tests.exporter.decoders.test_decoder import language_model
from tests.passes.test_random_chains import ALL_DTYPES, per_tensor_chain
from tests.support import chains, graphs, models
from tests.support.graphs import assert_one_folded_kernel, assert_same


def check_chain(target, model, *inputs):
    run = OnDevice(model, inputs, target)
    assert_same(run(*inputs), model(*inputs))
    assert_one_folded_kernel(run)


@pytest.mark.slow
@on_both
@settings(max_examples=20)
@given(data=st.data(), x=chains.inputs(ALL_DTYPES))
def test_chains(target, data, x):
    chain = data.draw(chains.chains(x.shape, ("read", "read", "write", "unary")))
    check_chain(target, per_tensor_chain(data, x, chain, ALL_DTYPES), x, *chain.operands)


@pytest.mark.slow
@on_both
@settings(max_examples=6)
@given(data=st.data(), x=chains.inputs())
def test_per_channel_chains(target, data, x):
    chain = data.draw(chains.chains(x.shape))

    def model(x, scales, zeros, *rest):
        return graphs.q(chain(graphs.dq_channels(x, scales, zeros, 0), *rest))

    parameters = graphs.channel_parameters(len(x), torch.float32)
    check_chain(target, model, x, *parameters, *chain.operands)


@pytest.mark.slow
@on_both
@torch.no_grad()
def test_a_convolutional_network(target):
    x = torch.randn(2, 3, 33, 40)
    model = models.pt2e(models.Mobile(), (x,))
    run = OnDevice(model, (x,), target)
    assert sum("tensor cores" in kernel.schedule for kernel in run.report.kernels) >= 3
    assert decibels(run(x), model(x)) > 30
    if target == "cuda-sim":
        validation = qcompile.validate(run.compiled, model, (x,))
        assert validation.ok, validation


@pytest.mark.slow
@on_both
@torch.no_grad()
def test_bert_with_symbolic_batch_and_length(target):
    inputs, shapes = models.tokens(2, 40), [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2
    model = models.pt2e(models.Encoder(), inputs, shapes, is_dynamic=True)
    run = OnDevice(model, inputs, target, shapes)
    assert sum("tensor cores," in kernel.schedule for kernel in run.report.kernels) == 12
    qcompile.testing.assert_kernels(run.compiled, {"attention in": 2})
    for each in (inputs, models.tokens(3, 7)):
        assert decibels(run(*each), model(*each)) > 30


@on_both
def test_scans(target):
    def model(x):
        return x.cumsum(1), x.cumprod(0), *x.cummax(1), *x.cummin(0)

    x = torch.randn(3, 300)
    actual = OnDevice(model, (x,), target, ({1: Dim.AUTO},))(x)
    torch.testing.assert_close(actual, model(x), rtol=1e-4, atol=1e-5)


@on_both
def test_fourier_transforms(target):
    def model(x):
        spectra = torch.fft.rfft(x), torch.fft.fft2(x[:, :12])
        return *map(torch.view_as_real, spectra), torch.fft.irfft(spectra[0] * 2)

    x = torch.randn(2, 1030)  # long enough to be split into factors
    torch.testing.assert_close(OnDevice(model, (x,), target)(x), model(x), rtol=1e-4, atol=1e-3)


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64))
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 1}
    return language_model(
        "llama", config, torch.bfloat16, num_hidden_layers=2, initializer_range=0.04, **sizes
    )


def assert_on_tensor_cores(decoder):
    expected = {"attention in tiles": 2, "4-bit weights on bfloat16": 15, "mat_mul": 15}
    qcompile.testing.assert_kernels(decoder, expected | {"le+cast+where+reduce": 0})  # no mask scan


@pytest.mark.slow
@on_both
def test_a_decoder_follows_eager(target, llama):
    decoder, tokens = qcompile.compile_decoder(llama, 16, target), torch.randint(3, 200, (16,))
    assert_on_tensor_cores(decoder)
    expected = llama(tokens[None]).logits[0].float()
    for start, end in (0, 11), (11, 12), (12, 16), (3, 5):
        decoder.reset(start)
        actual = decoder(tokens[start:end]).cpu()
        torch.testing.assert_close(actual, expected[end - 1], rtol=0, atol=0.04)


@pytest.mark.slow
@needs_nvcc
def test_a_decoder_compiles_without_spills(llama, monkeypatch):
    # The larger tiles take most of the time to compile, and have a test of their own.
    monkeypatch.setitem(kernels._TILES, 1, kernels._TILES[1][-1:])
    assert_on_tensor_cores(decoder := qcompile.compile_decoder(llama, 16, "cuda"))
    products = [kernel for kernel in machine_code(decoder.model) if kernel.count("HMMA")]
    assert products and not any(kernel.spilled_bytes for kernel in products)
