"""PyTorch's three ways from a range of values to a scale and a zero point, as traceable ops."""

from __future__ import annotations

from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx import markers

Tensor = torch.Tensor
# What fbgemm raises a smaller scale to.
SMALLEST_SCALE = 6.1e-5


def like_observer(observer: Any, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    low, high, scheme = observer.quant_min, observer.quant_max, str(observer.qscheme)
    if "float" in scheme:
        raise UnsupportedError("fake quantization with float zero points is not supported")
    least, most, smallest = least.clamp(max=0), most.clamp(min=0), observer.eps.reshape(())
    if "symmetric" not in scheme:
        scale = torch.maximum((most - least) / float(high - low), smallest)
        return scale, (low - (least / scale).round().int()).clamp(low, high)
    zero = 2**15 if observer.dtype == torch.uint16 else 0
    if str(observer.dtype).endswith("uint8"):
        zero = (low + high) // 2 if observer.has_customized_qrange else 128
    scale = torch.maximum(torch.maximum(-least, most) / ((high - low) / 2), smallest)
    return scale, torch.full_like(scale, zero, dtype=torch.int32)


def like_fbgemm(
    least: Tensor, most: Tensor, low: int, high: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    """Each step has the precision that it has in `ChooseQuantizationParams`."""
    span, centred = high - low, (least < 0) & (most > 0) & symmetric
    below, above = -(span // 2 + 1), span // 2
    step = torch.maximum((least / below).abs(), (most / above).abs()).double()
    least = torch.where(centred, (step * below).float(), least).clamp(max=0)
    most = torch.where(centred, (step * above).float(), most).clamp(min=0)
    exact = ((most.double() - least.double()) / span).float()
    exact = torch.where((1 / exact).isinf(), 0.1, exact)
    scale = exact.clamp(min=SMALLEST_SCALE)
    widened = torch.where(most == 0, -scale * span, least * (scale / exact))
    least = torch.where((exact < SMALLEST_SCALE) & (least != 0), widened, least)
    most = torch.where(exact < SMALLEST_SCALE, most * (scale / exact), most)
    first, last = (x.double() / scale.double() for x in (least, most))
    zero = torch.where(abs(low) + first.abs() < abs(high) + last.abs(), low - first, high - last)
    zero = torch.where(least == 0, low, torch.where(centred, (low + high) / 2, zero))
    return scale, zero.round().clamp(low, high).int()


def is_narrowed(reduce_range: bool) -> bool:
    """qnnpack's dynamic ops ignore the request."""
    return reduce_range and torch.backends.quantized.engine != "qnnpack"


def like_aten(x: Tensor, dtype: torch.dtype, reduce_range: bool) -> tuple[Tensor, Tensor]:
    """Those of `quantize_per_tensor_dynamic`. Unlike fbgemm, it keeps the scale in float64."""
    if x.dtype != torch.float32 or markers.codes_dtype(dtype).itemsize != 1:
        raise UnsupportedError("dynamic quantization takes float32, and gives quint8 or qint8")
    codes, share = torch.iinfo(markers.codes_dtype(dtype)), 1 + is_narrowed(reduce_range)
    low, high = codes.min // share, codes.max // share
    least, most = markers.extreme(x, "min").clamp(max=0), markers.extreme(x, "max").clamp(min=0)
    exact = (most.double() - least.double()) / (high - low)
    exact = torch.where((1 / exact.float()).isinf(), 0.1, exact)
    smallest = torch.full_like(least, SMALLEST_SCALE)
    is_small, scale = exact < smallest.double(), torch.maximum(exact, smallest.double())
    span, gain = smallest * (high - low), smallest / exact.float()
    first = torch.where(is_small & (least != 0), torch.where(most == 0, -span, least * gain), least)
    last = torch.where(is_small, torch.where(least == 0, span, most * gain), most)
    first, last = first.double() / scale, last.double() / scale
    zero = torch.where(abs(low) - first.abs() < high - last.abs(), low - first, high - last)
    return scale, zero.round().clamp(low, high).long()
