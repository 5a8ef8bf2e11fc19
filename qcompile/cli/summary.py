"""Where a call's time goes, and what a user can do about it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from qcompile.report import Kernel, format_table, printable

_MOST_ROWS, _LONGEST_LAYER, _LEAST_SHARE = 8, 36, 0.01
_Timed = tuple[Kernel, float]
_ADVICE: list[tuple[str, Callable[[Kernel], bool], str]] = [
    (
        "Float weights",
        lambda x: x.arithmetic == "float weights",
        "Quantize these layers, or check whether the quantizer's filter left them out.",
    ),
    (
        "Quantized weights, float activations",
        lambda x: x.arithmetic == "weight-only",
        "That suits a few rows at a time. For more, quantize the activations too: use a dynamic "
        "config in torchao, or accuracy_level=4 in ONNX.",
    ),
    (
        "Products of two float activations",
        lambda x: x.arithmetic == "float",
        "Quantizers usually leave these in float, attention above all. Their time grows with the "
        "square of a sequence's length, so avoid padding.",
    ),
    (
        "Integers widened to 16 bits",
        lambda x: x.arithmetic == "integer" and "16-bit" in x.schedule,
        "The faster routes need constant 8-bit weights, enough channels, and a target other than "
        "generic. Prefer symmetric weights, and name the CPU's own target. An image model's first "
        "layer has too few channels, and can stay as it is.",
    ),
    (
        "Ranges measured at each call",
        lambda x: x.kind == "quantization range",
        "Static quantization needs no such passes, if its accuracy is enough.",
    ),
    (
        "Loops without vectors",
        lambda x: x.schedule.startswith("single elements") and not _reduces(x),
        "Their elements lie apart in memory. Index or slice along an outer axis, or keep the last "
        "axis long.",
    ),
]


@dataclass(frozen=True)
class Group:
    name: str
    seconds: float
    share: float
    kernels: int


@dataclass(frozen=True)
class Advice:
    group: Group
    layers: list[str]  # slowest first
    text: str


@dataclass(frozen=True)
class Summary:
    integer_share: float | None  # of the multiplies in products, at the sizes that were tuned for
    kinds: list[Group]
    modules: list[Group]
    slowest: list[Group]
    advice: list[Advice]

    def __str__(self) -> str:
        lists = {
            "kind of layer": self.kinds,
            "module": self.modules,
            "slowest kernel": self.slowest,
        }
        parts = [
            format_table(
                ("ms", "share", "kernels", heading),
                [
                    (f"{x.seconds * 1e3:.4f}", f"{x.share:.1%}", str(x.kernels), x.name)
                    for x in rows
                ],
            )
            for heading, rows in lists.items()
        ]
        if self.integer_share is not None:
            parts.insert(0, f"{self.integer_share:.1%} of the multiplies run in integers")
        parts += (
            printable(f"{x.group.name}: {x.group.share:.0%} of the time, most in {x.layers[0]}.")
            + f"\n  {x.text}"
            for x in self.advice
        )
        return "\n\n".join(filter(None, parts))


def _reduces(kernel: Kernel) -> bool:
    """Such a kernel's vectors run along the sum."""
    return "reduce" in kernel.name.split("+")


def layer_of(place: str) -> str:
    """An ONNX node's name is often the path of its module, and then its op."""
    if (node := re.fullmatch(r"node '(.*)'", place)) is None:
        return place or "the model"
    return node[1].rpartition("/")[0].strip("/").replace("/", ".") or node[1].lstrip("/")


def _tail(layer: str) -> str:
    return (
        layer if len(layer) <= _LONGEST_LAYER else f"...{layer[-_LONGEST_LAYER:].partition('.')[2]}"
    )


def _module(kernel: Kernel) -> str:
    """The blocks of a stack count as one. Nodes that are merely numbered stay apart."""
    layer = layer_of(kernel.place)
    return re.sub(r"(?<=[._])\d+(?=\.|$)", "*", layer) if "." in layer else layer


def _group(name: str, timed: Sequence[_Timed], whole: float) -> Group:
    seconds = sum(each for _, each in timed)
    return Group(name, seconds, seconds / whole, len(timed))


def _grouped(timed: Iterable[_Timed], key: Callable[[Kernel], str], whole: float) -> list[Group]:
    members: dict[str, list[_Timed]] = {}
    for each in timed:
        members.setdefault(key(each[0]), []).append(each)
    ranked = sorted(members.items(), key=lambda x: -sum(seconds for _, seconds in x[1]))
    if len(ranked) > _MOST_ROWS:
        rest = ranked[_MOST_ROWS - 1 :]
        ranked[_MOST_ROWS - 1 :] = [(f"{len(rest)} others", [x for _, each in rest for x in each])]
    return [_group(name, each, whole) for name, each in ranked]


def summarise(kernels: Sequence[Kernel], seconds: Sequence[float]) -> Summary:
    timed = sorted(zip(kernels, seconds, strict=True), key=lambda x: -x[1])
    whole, multiplies = sum(seconds) or 1, sum(x.multiplies for x in kernels)
    integers = sum(x.multiplies for x in kernels if x.arithmetic == "integer")
    # Winograd's products are 16-bit too, but it was chosen for being faster than bytes.
    advice, fast = [], {x.place for x in kernels if "winograd" in x.name}
    for name, applies, text in _ADVICE:
        found = [x for x in timed if applies(x[0]) and x[0].place not in fast]
        group = _group(name, found, whole)
        # Every product that is left in float is listed, however quick.
        if found and (group.share >= _LEAST_SHARE or found[0][0].arithmetic not in ("", "integer")):
            advice.append(
                Advice(group, list(dict.fromkeys(layer_of(x.place) for x, _ in found)), text)
            )
    return Summary(
        integers / multiplies if multiplies else None,
        _grouped(timed, lambda x: x.kind, whole),
        _grouped(timed, _module, whole),
        [_group(f"{x[0].label}, in {_tail(layer_of(x[0].place))}", [x], whole) for x in timed[:5]],
        sorted(advice, key=lambda x: -x.group.seconds),
    )
