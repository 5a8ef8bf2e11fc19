"""Selection by order."""

from __future__ import annotations

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.aten.indexing import like
from qcompile.exporter.fx.native import Native, Value, codes_of
from qcompile.exporter.fx.registry import Call, axis_of, translates
from qcompile.exporter.layers.selection import top_k
from qcompile.ir import build
from qcompile.ir.polynomial import Dim


@translates("topk.default", native=True, ignores="sorted")
def topk(
    call: Call, x: Value, count: Dim, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    """The results are sorted in any case."""
    if isinstance(x, Native) and x.axis is not None:
        raise UnsupportedError("not supported on per-channel tensors")
    call.eager_faults.append("eager's topk gives equal elements in no defined order")
    codes = codes_of(x)
    rows = codes if codes.rank else build.flatten(codes)
    found = top_k(rows, axis_of(dim, rows.rank), count if codes.rank else 1, largest=largest)
    values, positions = found if codes.rank else (build.reshape(each, ()) for each in found)
    return [like(x, values), positions]
