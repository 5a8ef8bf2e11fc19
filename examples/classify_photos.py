"""Quantizes pretrained ResNet-50 with PT2E, and classifies photos through the qcompile backend."""

import argparse
import logging
import time
import warnings

import numpy as np
import torch
import transformers
from PIL import Image
from skimage import data

MODEL = "microsoft/resnet-50"
SAMPLES = ("chelsea", "coffee", "rocket", "astronaut")  # photos that ship with scikit-image


class Logits(torch.nn.Module):
    def __init__(self, classifier: torch.nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.classifier(pixels).logits


def as_batch(photo: Image.Image) -> torch.Tensor:
    pixels = torch.from_numpy(np.array(photo.convert("RGB").resize((224, 224)))) / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return pixels.permute(2, 0, 1)[None].contiguous()


def samples() -> dict[str, torch.Tensor]:
    return {name: as_batch(Image.fromarray(getattr(data, name)())) for name in SAMPLES}


def quantized(
    model: torch.nn.Module, calibration: list[tuple[torch.Tensor, ...]]
) -> torch.nn.Module:
    # torchao logs warnings as it is imported, so that waits until `main` has turned them off.
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(
        x86.get_default_x86_inductor_quantization_config()
    )
    observed = prepare_pt2e(torch.export.export(model, calibration[0]).module(), quantizer)
    for inputs in calibration:
        observed(*inputs)
    return convert_pt2e(observed)


def timed(model: torch.nn.Module, batch: torch.Tensor) -> tuple[int, float]:
    start = time.perf_counter()
    best = int(model(batch).argmax())
    return best, (time.perf_counter() - start) * 1e3


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", help="image files; by default, four sample photos")
    paths = parser.parse_args().photos
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    try:
        photos = {path: as_batch(Image.open(path)) for path in paths} or samples()
        print(f"Loading {MODEL} (100 MB) ...", flush=True)
        classifier = transformers.AutoModelForImageClassification.from_pretrained(MODEL).eval()
    except OSError as error:
        raise SystemExit(f"error: {error}") from None

    print("Quantizing ...", flush=True)
    eager = quantized(Logits(classifier), [(batch,) for batch in samples().values()])
    print("Compiling ...", flush=True)
    fast = torch.compile(eager, backend="qcompile", options={"strict": True})
    for _ in range(3):
        fast(next(iter(photos.values())))
    for name, batch in photos.items():
        (ours, our_time), (theirs, their_time) = timed(fast, batch), timed(eager, batch)
        label = classifier.config.id2label[ours].split(",")[0]
        verdict = "agrees" if ours == theirs else f"says {classifier.config.id2label[theirs]}"
        print(f"{name}: {label}, in {our_time:.0f} ms; eager {verdict}, in {their_time:.0f} ms")


if __name__ == "__main__":
    main()
