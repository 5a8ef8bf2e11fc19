"""Watches eager's native matmuls and convolutions, whose engines may saturate."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from qcompile import torch_private
from qcompile.exporter.fx.native.quantization import native_name

_WATCHED = {f"{op}{relu}" for op in ("linear", "conv1d", "conv2d") for relu in ("", "_relu")}
_UNWATCHED = {
    *(f"conv{rank}d_dynamic" for rank in (1, 2, 3)),
    "conv3d",
    "conv3d_relu",
    "linear_tanh",
    "linear_leaky_relu",
    "conv2d_add",
    "conv2d_add_relu",
    "linear_dynamic",
    "linear_relu_dynamic",
}
_PAIR_LIMIT = 2**15 - 1


class Watch(TorchFunctionMode):
    """`notes` tells of each op whose result exact integer arithmetic contradicts."""

    def __init__(self, module_names: Mapping[int, str]) -> None:
        super().__init__()
        self._module_names, self.notes = module_names, list[str]()
        self.excuse = ""  # why eager's result may be far from the right one

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = native_name(func)
        # These pass unwatched through the same saturating instruction.
        is_narrowed = (
            name
            and "dynamic" in name
            and "transpose" not in name
            and (args[2:3] == (True,) or (kwargs or {}).get("reduce_range"))
        )
        if name and "transpose" in name:
            self.excuse = f"eager's native {name} can be far from the exact result"
        elif name in _UNWATCHED and not is_narrowed and _saturates(torch.backends.quantized.engine):
            self.excuse = f"eager's native {name} may saturate on this CPU"
        if (
            name in _WATCHED
            and result.numel()
            and (found := _saturation(name, args[0], args[1], result))
        ):
            self.excuse = f"eager's native {name} saturated"
            self.notes.append(
                f"eager's {torch.backends.quantized.engine} engine saturated in "
                f"{name}{self._place()}: {found}"
            )
        return result

    def _place(self) -> str:
        owners = (id(entry.frame.f_locals.get("self")) for entry in inspect.stack(0))
        return next(
            (f" ({self._module_names[x]})" for x in owners if self._module_names.get(x)), ""
        )


@cache
def _saturates(engine: str) -> bool:
    """Tries the largest codes in that engine, which is the one in use."""
    x = torch_private.native_from_codes(torch.full((2, 64), 255, dtype=torch.uint8), 1 / 255, 0)
    weight = torch_private.native_from_codes(torch.full((8, 64), 127, dtype=torch.int8), 1 / 127, 0)
    native = torch.ops.quantized
    return bool((native.linear(x, native.linear_prepack(weight), 1.0, 0).int_repr() != 64).any())


def _terms(
    name: str, x: torch.Tensor, packed: Any, weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes as [group, row, term] and [group, column, term], with channels innermost."""
    codes, factors = x.int_repr().double(), weight.int_repr().double()
    if name.startswith("linear"):
        return codes.reshape(1, -1, x.shape[-1]), factors[None]
    image, groups = codes if x.dim() == 4 else codes[:, :, None], packed.groups()
    window = factors.shape[2:], packed.dilation(), packed.padding(), packed.stride()
    rows = F.unfold(image - x.q_zero_point(), *window) + x.q_zero_point()
    rows = rows.unflatten(1, (groups, factors.shape[1], -1)).permute(1, 0, 4, 3, 2)
    return rows.flatten(3).flatten(1, 2), factors.permute(0, 2, 3, 1).reshape(
        groups, len(factors) // groups, -1
    )


def _saturation(name: str, x: torch.Tensor, packed: Any, result: torch.Tensor) -> str | None:
    weight, bias = packed.unpack()
    rows, columns = _terms(name, x, packed, weight)
    if "channel" in str(weight.qscheme()):
        scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    else:
        scales, zeros = (
            torch.tensor(p).expand(len(weight)) for p in (weight.q_scale(), weight.q_zero_point())
        )
    # A double holds each of these sums exactly.
    sums = (rows - x.q_zero_point()) @ (columns - zeros.reshape(len(columns), -1, 1)).mT
    sums = sums.transpose(0, 1).flatten(1)
    real = sums * scales * x.q_scale() + (0 if bias is None else bias.detach())
    limits = torch.iinfo(result.int_repr().dtype)
    exact = (
        (real.relu() if "relu" in name else real) / result.q_scale()
    ).round() + result.q_zero_point()
    given = result.int_repr() if name.startswith("linear") else result.int_repr().movedim(1, -1)
    distance = (given.reshape(exact.shape) - exact.clamp(limits.min, limits.max)).abs()
    if distance.max() <= 1:
        return None
    row, column = divmod(int(distance.argmax()), distance.shape[1])
    group, member = divmod(column, columns.shape[1])
    products = rows[group, row] * columns[group, member]
    pairs = products[1:] + products[:-1]
    if not pairs.numel() or pairs.abs().max() <= _PAIR_LIMIT:
        return None
    return (
        f"{int((distance > 1).sum()):,} of {distance.numel():,} results are up to "
        f"{int(distance.max())} steps from the exact ones. In the worst, whose exact sum is "
        f"{int(sums[row, column]):,}, two products add up to {int(pairs[pairs.abs().argmax()]):,}, "
        "which 16 bits cannot hold"
    )
