"""Observers and fake quantization, restated with no branch on data so that they can be traced.

`torch.ao.quantization` and torchao's PT2E each have their own copy of these classes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx import patches
from qcompile.exporter.fx.native import range_parameters
from qcompile.torch_private import untraced

Tensor = torch.Tensor
_MIN_MAX = {
    f"{moving}{channels}MinMaxObserver"
    for moving in ("", "MovingAverage")
    for channels in ("", "PerChannel")
}
_IDLE = {"FixedQParamsObserver", "NoopObserver", "PlaceholderObserver", "ReuseInputObserver"}
_FAKE = {"FakeQuantize", "FixedQParamsFakeQuantize", "FusedMovingAvgObsFakeQuantize"}
_BASES = {"ObserverBase", "AffineQuantizedObserverBase"}


def kind_of(module: torch.nn.Module) -> str:
    """The class whose `forward` an observer or a fake quantizer runs; empty for other modules."""
    lineage = type(module).__mro__
    if not any(
        x.__name__ in {*_BASES, "FakeQuantizeBase"} and x.__module__.startswith("torch")
        for x in lineage
    ):
        return ""
    return next(x.__name__ for x in lineage if "forward" in vars(x))


def is_min_max(module: torch.nn.Module) -> bool:
    return kind_of(module) in _MIN_MAX


def is_on(flag: Tensor) -> bool:
    with untraced():
        return bool(flag[0])


class Observing:
    def __init__(self) -> None:
        # Per-channel buffers get their size at the first call: each, with what it starts as then.
        self.unsized: dict[int, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def installed(self, modules: Mapping[str, torch.nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in modules.items():
                kind = kind_of(module)
                if kind and kind not in _IDLE:
                    run = (
                        self._observe
                        if kind in _MIN_MAX
                        else self._fake
                        if kind in _FAKE
                        else partial(_refuse, name)
                    )
                    forward = _as_forward(module, run)
                    stack.enter_context(patches.replaced(module, "forward", forward))
            yield

    def _sized(self, buffer: Tensor, shape: torch.Size, value: float) -> Tensor:
        if buffer.shape == shape or (not shape and buffer.numel() == 1):
            return buffer
        if id(buffer) not in self.unsized:
            with untraced():
                initial = torch.full([int(size) for size in shape], value, dtype=buffer.dtype)
            self.unsized[id(buffer)] = buffer, initial
        return self.unsized[id(buffer)][1]

    def _updated(self, observer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().to(observer.min_val.dtype)
        if "PerChannel" in kind_of(observer):
            seen = torch.aminmax(
                x.movedim(observer.ch_axis, 0).reshape(x.shape[observer.ch_axis], -1), dim=1
            )
        else:
            seen = torch.aminmax(x)
        least, most = (
            self._sized(buffer, seen[0].shape, start)
            for buffer, start in ((observer.min_val, math.inf), (observer.max_val, -math.inf))
        )
        if "Moving" in kind_of(observer):
            is_first = (least == math.inf) & (most == -math.inf)
            new = [
                torch.where(is_first, now, old + observer.averaging_constant * (now - old))
                for now, old in zip(seen, (least, most), strict=True)
            ]
        else:
            new = [torch.minimum(seen[0], least), torch.maximum(seen[1], most)]
        return least.copy_(new[0]), most.copy_(new[1])

    def _observe(self, observer: Any, x: Tensor) -> Tensor:
        if not any(isinstance(size, int) and size == 0 for size in x.shape):
            self._updated(observer, x)
        return x

    def _fake(self, module: Any, x: Tensor) -> Tensor:
        observer, scale, zero = module.activation_post_process, module.scale, module.zero_point
        observes, rounds = is_on(module.observer_enabled), is_on(module.fake_quant_enabled)
        chosen = None
        if kind_of(module).startswith("Fused"):
            least, most = (
                self._updated(observer, x) if observes else (observer.min_val, observer.max_val)
            )
            if rounds:
                chosen = range_parameters.like_fbgemm(
                    least, most, observer.quant_min, observer.quant_max, module.is_symmetric_quant
                )
        elif observes and is_min_max(observer):
            chosen = range_parameters.like_observer(observer, *self._updated(observer, x))
        elif observes:
            observer(x)
        if chosen is not None:
            scale, zero = (
                self._sized(buffer, value.shape, start).copy_(value)
                for buffer, value, start in zip((scale, zero), chosen, (1, 0), strict=True)
            )
        if not rounds:
            return x
        limits = observer.quant_min, observer.quant_max
        if module.is_per_channel:
            return torch.fake_quantize_per_channel_affine(x, scale, zero, module.ch_axis, *limits)
        return torch.fake_quantize_per_tensor_affine(x, scale, zero, *limits)


def _as_forward(
    module: torch.nn.Module, run: Callable[[Any, Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    def forward(self: torch.nn.Module, x: Tensor) -> Tensor:  # by these names, its ops are located
        return run(self, x)

    return partial(forward, module)


def _refuse(name: str, module: torch.nn.Module, x: Tensor) -> Tensor:
    raise UnsupportedError(
        f"{name or 'the model'} is a {type(module).__name__}, which cannot be compiled. Configure "
        "min/max observers: QConfig(activation=MinMaxObserver.with_args(...), ...) in "
        "torch.ao.quantization, or observer_or_fake_quant_ctr=MinMaxObserver in a PT2E "
        "QuantizationSpec. Their moving-average and per-channel forms work too."
    )
