"""The tensors of one quantized layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from qcompile.errors import InputError

Settings = dict[str, Any]  # a config's `quantization_config`


@dataclass(frozen=True)
class Layer:
    name: str
    tensors: dict[str, torch.Tensor]  # of the whole model. Those that are taken leave it.
    classes: tuple[str, ...] = ("Linear",)  # of its module

    def has(self, key: str) -> bool:
        return f"{self.name}.{key}" in self.tensors

    def take(
        self, key: str, dtype: torch.dtype | None = None, rank: int | None = None
    ) -> torch.Tensor:
        if not self.has(key):
            raise InputError(f"the checkpoint lacks {f'{self.name}.{key}'!r}")
        x = self.tensors.pop(f"{self.name}.{key}")
        if dtype not in (None, x.dtype) or rank not in (None, x.dim()) or not x.numel():
            raise InputError(f"its {key} cannot be {x.dtype}{list(x.shape)}")
        return x

    def take_any(self, key: str) -> torch.Tensor | None:
        return self.take(key) if self.has(key) else None
