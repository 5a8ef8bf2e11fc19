"""What the encoder of an encoder-decoder model takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.export import Dim

from qcompile.errors import UnsupportedError

_LONGEST_TEXT, _TYPICAL_TEXT = 8192, 61


class Source(NamedTuple):
    example: torch.Tensor
    dynamic_shape: Any
    most: int  # of the positions that the encoder gives


def source_of(model: Any) -> Source:
    config = getattr(model.config, "encoder", model.config)
    if model.main_input_name == "input_ids":
        most = getattr(config, "max_position_embeddings", _LONGEST_TEXT)
        return Source(
            torch.zeros(min(_TYPICAL_TEXT, most), dtype=torch.int64), {0: Dim.DYNAMIC}, most
        )
    if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        most = config.max_source_positions  # Whisper's, whose convolutions halve its frames
        return Source(torch.zeros(config.num_mel_bins, 2 * most), None, most)
    raise UnsupportedError(
        f"{type(model).__name__}'s encoder takes {model.main_input_name}, and not tokens or "
        "Whisper's features"
    )
