"""torchvision's detection ops, with its names and schemas, for where it is not installed.

Its wheels load only beside the CUDA build of PyTorch. Here ONNX Runtime or a plain loop gives
the values, and qcompile sees the ops that it would see with torchvision.
"""

import sys
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from tests.support.onnx_graphs import as_written
from tests.support.oracles import of_calls

_BINS = "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_GEOMETRY = ", ".join(f"SymInt {x}_{y}" for x in ("stride", "pad", "dilation") for y in "hw")


def _in_onnx_runtime(op, *operands):
    names = [f"x{at}" for at, _ in enumerate(operands)]
    kinds = ("float" if x.is_floating_point() else "int64" for x in operands)
    inputs = (f"{t}{list(x.shape)} {n}" for t, x, n in zip(kinds, operands, names, strict=True))
    model = of_calls(", ".join(inputs), [f"{op}({', '.join(names)})"])
    return torch.from_numpy(as_written(model, *(x.contiguous().numpy() for x in operands)))


def _nms(boxes, scores, most):
    kept, left = [], scores.argsort(descending=True, stable=True)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    while len(left):
        best, left = left[0], left[1:]
        sides = boxes[left, 2:].minimum(boxes[best, 2:]) - boxes[left, :2].maximum(boxes[best, :2])
        shared = sides.clamp(min=0).prod(1)
        left = left[~((shared / (areas[best] + areas[left] - shared)).double() > most)]
        kept.append(int(best))
    return torch.tensor(kept, dtype=torch.int64)


def _roi_align(x, rows, scale, height, width, samples, aligned):
    mode = "half_pixel" if aligned else "output_half_pixel"
    op = f"""RoiAlign<spatial_scale={scale}, output_height={height}, output_width={width},
        sampling_ratio={max(samples, 0)}, coordinate_transformation_mode="{mode}">"""
    return _in_onnx_runtime(op, x, rows[:, 1:], rows[:, 0].long())


def _roi_pool(x, rows, scale, height, width):
    op = f"MaxRoiPool<spatial_scale={scale}, pooled_shape={[height, width]}>"
    return (y := _in_onnx_runtime(op, x, rows)), torch.zeros_like(y, dtype=torch.int32)


def _deform(x, weight, offsets, mask, bias, *settings):
    *sizes, groups, parts, is_masked = settings
    op = f"""DeformConv<strides={sizes[:2]}, pads={sizes[2:4] * 2}, dilations={sizes[4:]},
        group={groups}, offset_group={parts}>"""
    return _in_onnx_runtime(op, x, weight, offsets, bias, *[mask] * is_masked)


def _bins(x, rows, scale, height, width, *_):
    return x.new_empty(rows.shape[0], x.shape[1], height, width)


def _picks(boxes, *_):
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


# Each op's schema, its values, and its shapes.
_OPS = {
    "nms": ("(Tensor dets, Tensor scores, float iou_threshold) -> Tensor", _nms, _picks),
    "roi_align": (f"({_BINS}, int sampling_ratio, bool aligned) -> Tensor", _roi_align, _bins),
    "roi_pool": (
        f"({_BINS}) -> (Tensor, Tensor)",
        _roi_pool,
        lambda *x: (_bins(*x), _bins(*x).int()),
    ),
    "deform_conv2d": (
        f"(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, {_GEOMETRY}, "
        "SymInt groups, SymInt offset_groups, bool use_mask) -> Tensor",
        _deform,
        lambda x, weight, offsets, *_: x.new_empty(x.shape[0], len(weight), *offsets.shape[2:]),
    ),
}


def _batched_nms(boxes, scores, idxs, iou_threshold):
    each = [(idxs == label).nonzero()[:, 0] for label in idxs.unique()]
    picks = (x[_nms(boxes[x], scores[x], iou_threshold)] for x in each)
    kept = torch.cat([idxs.new_zeros(0), *picks])
    return kept[scores[kept].argsort(descending=True, stable=True)]


def _deform_conv2d(x, offsets, weight, bias, stride, padding, dilation, mask):
    groups, parts = x.shape[1] // weight.shape[1], offsets.shape[1] // (2 * weight[0, 0].numel())
    factors = x.new_zeros(x.shape[0], 1) if mask is None else mask
    bias = x.new_zeros(len(weight)) if bias is None else bias
    settings = *stride, *padding, *dilation, groups, parts, mask is not None
    return torch.ops.torchvision.deform_conv2d(x, weight, offsets, factors, bias, *settings)


@cache
def _stand_in():
    for name, (schema, values, shapes) in _OPS.items():
        torch.library.define(f"torchvision::{name}", schema)
        torch.library.impl(f"torchvision::{name}", "cpu", values)
        torch.library.register_fake(f"torchvision::{name}", shapes)
    ops = torch.ops.torchvision
    return SimpleNamespace(
        nms=ops.nms,
        batched_nms=_batched_nms,
        roi_align=lambda x, rows, size, scale, *rest: ops.roi_align(x, rows, scale, *size, *rest),
        roi_pool=lambda x, rows, size, scale: ops.roi_pool(x, rows, scale, *size)[0],
        deform_conv2d=_deform_conv2d,
    )


def vision_ops(monkeypatch):
    """`torchvision.ops`, or its stand-in for the length of a test."""
    if find_spec("torchvision"):
        return pytest.importorskip("torchvision.ops")
    monkeypatch.setitem(sys.modules, "torchvision.ops", _stand_in())
    return _stand_in()
