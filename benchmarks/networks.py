"""Whole int8 networks, speed and accuracy together: prints the table in docs/benchmarks.md."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers

import qcompile
from benchmarks import rivals
from benchmarks.timing import chosen_rows, print_row, side_by_side
from examples import classify_photos as vision
from examples.embedding_lookup import MODEL as MINILM
from examples.embedding_lookup import SENTENCES

Inputs = tuple[torch.Tensor, ...]
Network = tuple[torch.nn.Module, list[Inputs]]  # the first inputs are timed; all calibrate


class HiddenStates(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.encoder(ids, mask).last_hidden_state


def photos(batch: int = 1, size: tuple[int, int] = (224, 224)) -> list[Inputs]:
    resized = [F.interpolate(x, size, mode="bilinear") for x in vision.samples().values()]
    return [(torch.cat((resized * 2)[at : at + batch]),) for at in range(len(resized))]


def resnet(batch: int = 1, size: tuple[int, int] = (224, 224)) -> Network:
    classifier = transformers.AutoModelForImageClassification.from_pretrained(vision.MODEL)
    return vision.Logits(classifier).eval(), photos(batch, size)


def mobilenet() -> Network:
    """Random weights, with batch norm fitted to the photos so that activations have a usual
    range.
    """
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model, inputs = vision.Logits(transformers.MobileNetV2ForImageClassification(config)), photos()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(photos(4)[0][0])
    return model.eval(), inputs


def minilm(length: int) -> Network:
    encoder = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    texts = (" ".join((SENTENCES * 16)[at:]) for at in range(len(SENTENCES)))
    batches = (
        tokenizer(text, max_length=length, truncation=True, return_tensors="pt") for text in texts
    )
    return HiddenStates(encoder).eval(), [(x["input_ids"], x["attention_mask"]) for x in batches]


NETWORKS: dict[str, Callable[[], Network]] = {
    "resnet50": resnet,
    "resnet50-3x161x203": lambda: resnet(3, (161, 203)),
    "mobilenetv2": mobilenet,
    "minilm-512": lambda: minilm(512),
    "minilm-128": lambda: minilm(128),
    "minilm-19": lambda: minilm(19),
}


def decibels(result: object, reference: torch.Tensor) -> float:
    noise = (torch.as_tensor(result) - reference).square().sum()
    return float(10 * torch.log10(reference.square().sum() / noise))


def measure(name: str) -> None:
    model, batches = NETWORKS[name]()
    inputs = batches[0]
    eager = vision.quantized(model, batches)
    start = time.perf_counter()
    compiled = qcompile.compile(eager, inputs)
    seconds = time.perf_counter() - start
    calls = {"qcompile": lambda: compiled(*inputs), "Inductor": rivals.with_inductor(eager, inputs)}
    expected, times = eager(*inputs), side_by_side(calls, seconds=0.2)
    cells = [
        f"{times[who]:.3g} ms, {decibels(call(), expected):.0f} dB" for who, call in calls.items()
    ]
    print_row([name, *cells, times["Inductor"] / times["qcompile"], round(seconds, 1)])


def main() -> None:
    names = chosen_rows(__doc__, NETWORKS)
    print_row(["Network", "qcompile", "Inductor", "x Inductor", "Cold compile, s"], header=True)
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
