"""Indexes and repeats native quantized tensors, one of them in a way that eager refuses."""

import torch

import qcompile


def pick_channels(image: torch.Tensor) -> torch.Tensor:
    return image[:, [2, 0], :, :].repeat(1, 2, 1, 1)


def main() -> int:
    real = torch.rand(1, 3, 32, 32)
    scales, zeros = torch.tensor([0.004, 0.005, 0.006]), torch.zeros(3, dtype=torch.int64)
    for image in (
        torch.quantize_per_tensor(real, 0.004, 0, torch.quint8),
        torch.quantize_per_channel(real, scales, zeros, 1, torch.quint8),
    ):
        compiled = qcompile.compile(pick_channels, (image,))
        result, validation = compiled(image), qcompile.validate(compiled, pick_channels, (image,))
        print(
            f"{result.qscheme()} {list(result.shape)} by "
            f"{compiled.report.kernels[0]}\n{validation}\n"
        )
        if not validation.ok:
            return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
