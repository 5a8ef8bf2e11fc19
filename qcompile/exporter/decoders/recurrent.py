"""The recurrent layers of transformers' models, as scans whose state a sequence can own.

Those layers call a few functions that transformers provides for other runtimes to replace. The
rest of each layer is traced as it is.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx import markers, patches

Tensor = torch.Tensor
# Takes the place of a scan's last state, which stays within the scan.
KEPT = object()
_WIDEST_TILE = 64  # with 128 terms, a tile of state fits the first-level cache


def _scanned(queries: Tensor, keys: Tensor, values: Tensor, *rates: Tensor) -> Tensor:
    """All broadcast against [row, group, head, term, column]."""
    width = math.gcd(values.shape[-1], _WIDEST_TILE)

    def tiled(x: Tensor) -> Tensor:
        x = x.float()
        return x.unsqueeze(3) if x.shape[4] == 1 else x.unflatten(4, (-1, width)).transpose(3, 4)

    mixed: Tensor = markers.scan(list(map(tiled, (queries, keys, values, *rates))))
    return mixed.flatten(3)


def _convolved(
    conv1d: torch.nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: Any,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    from transformers.activations import ACT2FN

    if conv1d.dilation != (1,) or conv1d.groups != conv1d.out_channels:
        raise UnsupportedError("a decoder's convolution must be depthwise, and not dilated")
    weights = conv1d.weight[:, 0].t().float()
    recent = markers.recent(hidden_states[0].t().to(conv1d.weight.dtype), len(weights)).float()
    sums = recent[:, 0] * weights[0]
    for at in range(1, len(weights)):
        sums = sums + recent[:, at] * weights[at]
    sums = (sums if conv1d.bias is None else sums + conv1d.bias).to(conv1d.weight.dtype)
    result: Tensor = ACT2FN[activation](sums) if activation else sums
    return result.t()[None].to(hidden_states.dtype)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, object]:
    """The decay `g` is a logarithm, for each head or for each of its terms."""
    rows, groups, terms = key.shape[1:]
    queries, keys = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        queries, keys = (
            x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (queries, keys)
        )
    heads = rows, groups, value.shape[2] // groups
    mixed = _scanned(
        *(x.reshape(rows, groups, 1, terms, 1) for x in (queries * terms**-0.5, keys)),
        value.reshape(*heads, 1, value.shape[3]),
        g.float().exp().reshape(*heads, terms if g.dim() == 4 else 1, 1),
        beta.reshape(*heads, 1, 1),
    )
    return mixed.reshape(value.shape).to(query.dtype), KEPT


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if softplus else dt


def _selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    *matrices: Tensor,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **named: Any,
) -> tuple[Tensor, object]:
    """Mamba: the decay differs for each term of each channel."""
    rates, keys, queries = matrices
    x, steps = hidden_states[0].t(), _step_sizes(dt[0].t(), delta_bias, delta_softplus)
    mixed = _scanned(
        *(each[0].t()[:, None, None, :, None] for each in (queries, keys)),
        (steps.float() * x.float())[:, None, None, None],
        (steps[:, None] * rates.t()).exp()[:, None, None],
    )[:, 0, 0]
    mixed = mixed.to(x.dtype) if named.get("D") is None else mixed.to(x.dtype) + x * named["D"]
    mixed = mixed if named.get("z") is None else mixed * F.silu(named["z"][0].t())
    return mixed.t()[None], KEPT


def _scan_by_heads(
    hidden_states: Tensor,
    dt: Tensor,
    *matrices: Tensor,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **named: Any,
) -> tuple[Tensor, object]:
    """Mamba 2: each head has one decay, and heads share their keys in groups."""
    if named.get("z") is not None:
        raise UnsupportedError("a Mamba 2 layer gates its scan")
    (rates, keys, queries), x = matrices, hidden_states.float()
    rows, groups, terms = keys.shape[1:]
    steps = _step_sizes(dt, dt_bias, dt_softplus).clamp(*dt_limit).float()
    heads = rows, groups, x.shape[2] // groups
    mixed = _scanned(
        *(each.reshape(rows, groups, 1, terms, 1) for each in (queries, keys)),
        (x * steps[..., None]).reshape(*heads, 1, x.shape[3]),
        (steps * rates).exp().reshape(*heads, 1, 1),
    ).reshape(x.shape)
    return mixed if named.get("D") is None else mixed + x * named["D"][:, None], KEPT


_RESTATED: dict[str, Any] = {
    "causal_conv1d_forward": _convolved,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba_selective_scan": _selective_scan,
    "mamba2_chunk_scan": _scan_by_heads,
}


@contextmanager
def as_scans(model: torch.nn.Module) -> Iterator[None]:
    packages = {kind.__module__ for x in model.modules() for kind in type(x).__mro__}
    with ExitStack() as changes:
        for owner in (sys.modules[x] for x in packages if x.startswith("transformers.models.")):
            for name in _RESTATED.keys() & vars(owner).keys():
                changes.enter_context(patches.replaced(owner, name, _RESTATED[name]))
        yield
