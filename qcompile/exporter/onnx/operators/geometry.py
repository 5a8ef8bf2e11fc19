"""The windows of a convolution or a pooling, and images in the layout that the IR takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.errors import UnsupportedError
from qcompile.ir import build
from qcompile.ir.arithmetic import ceil_divide, floor_divide, maximum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import expect

Integers = Sequence[int] | None


def as_image(x: Node, channels_last: int = 0) -> Node:
    """[N, H, W, C] or [N, D, H, W, C]. A 1-d op is a 2-d one of height one."""
    if x.rank not in (3, 4, 5):
        raise UnsupportedError("only 1-d, 2-d and 3-d images are supported")
    x = x if channels_last else build.to_channels_last(x)
    return build.reshape(x, (x.shape[0], *(1,) * (4 - x.rank), *x.shape[1:]))


def from_image(image: Node, rank: int, channels_last: int = 0) -> Node:
    x = build.reshape(image, (image.shape[0], *image.shape[1 - rank :]))
    return x if channels_last else build.to_channels_first(x)


@dataclass(frozen=True)
class Geometry:
    """The attributes that convolution and pooling share."""

    axes: int  # of the image, less its batch and channels
    auto_pad: str = "NOTSET"
    dilations: Integers = None
    kernel_shape: Integers = None
    pads: Integers = None
    strides: Integers = None

    def __post_init__(self) -> None:
        if self.auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise UnsupportedError(f"the attribute auto_pad={self.auto_pad!r} is not supported")

    def per_axis(self, given: Integers, unit: int) -> list[int]:
        values = [*[unit] * self.axes, *(given or ())][-self.axes :]
        expect(min(values) >= unit, f"{given} must not be below {unit}")
        return values

    @property
    def steps(self) -> tuple[list[int], list[int]]:
        """The strides and the dilations."""
        return self.per_axis(self.strides, 1), self.per_axis(self.dilations, 1)

    def spans(self, kernel: Sequence[int]) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(kernel, self.steps[1], strict=True)]

    def padding(self, image: Node, kernel: Sequence[int]) -> tuple[Sequence[Dim], Sequence[Dim]]:
        """Before and after."""
        if not self.auto_pad.startswith("SAME"):
            pads = () if self.auto_pad == "VALID" else self.pads or ()
            half = len(pads) // 2
            return self.per_axis(pads[:half], 0), self.per_axis(pads[half:], 0)
        axes = zip(image.shape[1:-1], self.steps[0], self.spans(kernel), strict=True)
        return self.split(
            [
                maximum((ceil_divide(size, stride) - 1) * stride + span - size, 0)
                for size, stride, span in axes
            ]
        )

    def split(self, totals: Sequence[Dim]) -> tuple[Sequence[Dim], Sequence[Dim]]:
        less = [floor_divide(total, 2) for total in totals]
        more = [total - half for total, half in zip(totals, less, strict=True)]
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)
