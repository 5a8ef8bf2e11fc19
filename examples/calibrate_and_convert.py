"""Calibrates ResNet-50 with compiled observers, then converts, compiles and validates it."""

import argparse
import copy
import dataclasses

import torch
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import qcompile


def prepared(model: torch.nn.Module, example: torch.Tensor) -> torch.nn.Module:
    """With min/max observers in place of the default histograms."""
    config = x86.get_default_x86_inductor_quantization_config()
    spec = dataclasses.replace(config.input_activation, observer_or_fake_quant_ctr=MinMaxObserver)
    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(dataclasses.replace(config, input_activation=spec, output_activation=spec))
    return prepare_pt2e(torch.export.export(copy.deepcopy(model), (example,)).module(), quantizer)


@torch.no_grad()
def main() -> None:
    import classify_photos as vision
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--stages", type=int, choices=range(1, 5), default=4, help="keep only the first few"
    )
    stages = parser.parse_args().stages
    resnet = transformers.AutoModel.from_pretrained(vision.MODEL)
    model = torch.nn.Sequential(resnet.embedder, *resnet.encoder.stages[:stages]).eval()
    photos = list(vision.samples().values())

    observed = prepared(model, photos[0])
    calibrate = qcompile.compile(observed, (photos[0],))
    for photo in photos:
        calibrate(photo)  # updates the observers of `observed`
    qcompile.testing.assert_calibrated(observed)

    quantized = convert_pt2e(observed)
    compiled = qcompile.compile(quantized, (photos[0],))
    print(qcompile.validate(compiled, quantized, (photos[0],), float_model=model))


if __name__ == "__main__":
    main()
