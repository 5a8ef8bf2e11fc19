"""Fourier transforms, and complex values."""

import numpy as np
import pytest
import torch
from torch import fft

import qcompile
from tests.support.oracles import check, floats, of_calls, randn


def pairs(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_onnx_stft_of_a_symbolic_length(target):
    model = of_calls(
        "float[1, n, 1] x",
        ["STFT(x, step, window, length)", "STFT<onesided = 0>(x, step, , short)"],
        step=np.int64(5),
        window=np.hanning(20).astype(np.float32),
        length=np.int64(20),
        short=np.int64(16),
    )
    check(model, (floats(1, 20, 1),), (floats(1, 203, 1),), target=target)


@pytest.mark.parametrize("length", [1, 7, 512, 1030, 1031, 2 * 521, 300_000])
def test_onnx_dft_by_a_matrix_by_factors_and_by_chirps(length):
    calls = ["DFT(z, n, one)", "DFT<inverse = 1>(z, n, one)", "DFT<onesided = 1>(x, n)"]
    model = of_calls(
        "float[2, 900, 1] x, float[1, 600, 2, 2] z",
        [*calls, "DFT<onesided = 1, inverse = 1>(z, n, one)"],
        n=np.int64(length),
        one=np.int64(1),
    )

    def in_numpy(x, z):
        x, z = x[..., 0].astype(float), z[..., 0].astype(float) + 1j * z[..., 1]
        spectra = np.fft.fft(z, length, 1), np.fft.ifft(z, length, 1), np.fft.rfft(x, length)
        return [*map(pairs, spectra), np.fft.irfft(z, length, 1)[..., None].astype(np.float32)]

    check(model, (floats(2, 900, 1), floats(1, 600, 2, 2)), oracle=in_numpy)


@pytest.mark.slow
def test_onnx_dft_of_a_symbolic_length():
    model = of_calls("float[2, n, 1] x", ["DFT<onesided = 1>(x)"], opset=17)
    calls = [(floats(2, n, 1),) for n in (1, 64, 5001)]
    check(model, *calls, target="cpu", oracle=lambda x: pairs(np.fft.rfft(x[..., 0].astype(float))))


def test_onnx_windows_and_mel_filters():
    windows = [f"{name}Window(n)" for name in ("Hann", "Hamming", "Blackman")]
    model = of_calls(
        "float[2] x",
        [*windows, "MelWeightMatrix(bands, n, rate, low, high)"],
        n=np.int64(400),
        bands=np.int64(80),
        rate=np.int64(16000),
        low=np.float32(20),
        high=np.float32(7600),
    )
    check(model, (floats(2),))


WINDOW, FILTERS = torch.hann_window(400), torch.rand(80, 201, generator=torch.manual_seed(0))
TURNS = torch.polar(torch.ones(64, 4), torch.outer(torch.arange(64.0), 0.1 ** torch.arange(4)))
SYMBOLIC = ({1: torch.export.Dim.DYNAMIC},)


def whisper_features(audio):
    power = torch.stft(audio, 400, 160, window=WINDOW, return_complex=True)[..., :-1].abs() ** 2
    return (FILTERS @ power).clamp(min=1e-10).log()


def llama_rotation(x):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * TURNS[: x.shape[1]].view(1, -1, 1, 4)).flatten(3)


def low_pass(audio):
    spectrum = torch.stft(audio, 20, 5, window=WINDOW[::20], return_complex=True)
    spectrum[:, 6:] = 0
    return torch.istft(spectrum, 20, 5, window=WINDOW[::20])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shapes", "target"),
    [
        (whisper_features, [(2, 1600), (2, 3333)], "cpu"),
        (llama_rotation, [(2, 5, 3, 8), (2, 9, 3, 8)], "cuda-sim"),
        (low_pass, [(2, 100), (2, 333)], "cpu"),
        (lambda x: fft.fftn(x, dim=(1, 2)).real, [(2, 9, 6), (2, 200, 6)], None),
    ],
)
def test_complex_values_at_symbolic_lengths(model, shapes, target):
    check(model, *((randn(*shape),) for shape in shapes), target=target, shapes=SYMBOLIC)


def as_pairs(results):
    return [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in results]


def test_every_torch_transform():
    def model(x, y):
        z = torch.complex(x, y)
        return as_pairs(
            [
                *(f(x, 9, 1, "ortho") for f in (fft.fft, fft.ifft, fft.rfft, fft.ihfft)),
                *(f(z, 600) for f in (fft.fft, fft.ifft, fft.irfft, fft.hfft)),
                *(f(z, norm="forward") for f in (fft.fft2, fft.ifftn, fft.irfft2, fft.irfftn)),
                fft.rfft2(x, (4, 11)),
                fft.fftshift(fft.rfftn(x)),
                torch.stft(z[0], 4, 1, 3, WINDOW[50:53], False, normalized=True),
            ]
        )

    check(model, (randn(3, 5, 8), randn(5, 8)))


def test_complex_arithmetic_and_moves():
    def model(x, y):
        z, w = torch.complex(x, y), torch.polar(y.abs(), x)
        return as_pairs(
            [
                *(z * w, z + 2j, 1 - z, x * z, z / w, x / z, z / 2j, z / y, z.reciprocal(), -z),
                *(z.angle(), z.sgn(), z.exp(), z.log(), z.sqrt(), z**2, z**0.3, (z * 1e30).abs()),
                *(z.conj().imag, z.conj()[1] * w, z.mH @ w, z.sum(-1), z.mean(), (1j * x).exp()),
                *(torch.cat([z, x], -1), z.where(x > 0, 1j), z[[2, 0]].flip(-1), z.unsqueeze(-1)),
                *(
                    *z.chunk(2, -1),
                    z.permute(-1, 0).flatten(),
                    z.expand(2, -1, -1),
                    z[:1].squeeze(),
                ),
                *(x.to(z.dtype), z.new_zeros(2), torch.einsum("ij,kj->ik", z, w)),
            ]
        )

    check(model, (randn(3, 4), randn(4, 3).T))


def test_writes_reach_the_views_of_a_complex_tensor():
    def model(x):
        pairs = x.clone()
        z = torch.view_as_complex(pairs)
        turned = z.conj()[1]
        z[1:] *= 1j
        z.real.add_(1)
        return pairs, turned.imag

    check(model, (randn(3, 4, 2),))


def test_complex_models_validate_and_stay_in_eager_under_the_backend():
    x = randn(2, 5, 3, 8)
    assert qcompile.validate(qcompile.compile(llama_rotation, (x,)), llama_rotation, (x,)).ok
    backend = torch.compile(llama_rotation, backend="qcompile")
    with pytest.warns(match="complex"):
        torch.testing.assert_close(backend(x), llama_rotation(x))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (fft.fft, "complex64"),
        (lambda x: fft.fft(x).sin().real, "complex"),
        (lambda x: fft.rfft(x.double()).real, "float64"),
    ],
)
def test_complex_refusals(model, cause):
    with pytest.raises(qcompile.UnsupportedError, match=cause):
        check(model, (randn(4),))
