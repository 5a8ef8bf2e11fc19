"""One self-contained HTML page that explains a compiled model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from string import Template

from qcompile.ir.graph import Graph, Node
from qcompile.report import Report, printable
from qcompile.runtime.timing import Timing
from qcompile.validation.results import Results
from qcompile.validation.verdict import Validation

_ROW, _LANE, _MOST_LANES = 24, 9, 8


@dataclass(frozen=True)
class _Row:
    result: str
    operands: Sequence[int]
    cells: Sequence[str]


def _text(text: object) -> str:
    return escape(printable(str(text)))


def _cell(text: object, style: str = "") -> str:
    return f'<td class="{style}" title="{_text(text)}">{_text(text)}</td>'


def _bar(label: str, share: float, style: str = "") -> str:
    width = f"--share:{100 * min(max(share, 0), 1):.1f}%"
    return f'<td class="bar {style}" style="{width}">{_text(label)}</td>'


def _kind(result: str) -> str:
    return "float" if "float" in result.partition("[")[0] else "integer"


def _drawing(rows: Sequence[_Row]) -> str:
    """A dot for each row. An edge that skips rows takes the nearest lane that is free."""
    shapes, busy_until = [], [-1] * _MOST_LANES
    x = _LANE * (_MOST_LANES + 1)
    for start, end in sorted(
        ((a, b) for b, row in enumerate(rows) for a in row.operands), key=lambda e: (e[0], e[1])
    ):
        top, bottom, path = (start + 0.5) * _ROW, (end + 0.5) * _ROW, ""
        if end > start + 1:
            lane = next(
                (at for at, until in enumerate(busy_until) if until <= start), _MOST_LANES - 1
            )
            busy_until[lane], side = max(end, busy_until[lane]), x - _LANE * (lane + 1)
            path = f"Q{side} {top} {side} {top + 9}V{bottom - 9}Q{side} {bottom} "
        shapes.append(
            f'<path class="{_kind(rows[start].result)}" d="M{x} {top}{path or "L"}{x} {bottom}"/>'
        )
    shapes += (
        f'<circle class="{_kind(row.result)}" cx="{x}" cy="{(at + 0.5) * _ROW}" r="4"/>'
        for at, row in enumerate(rows)
    )
    size = f'width="{x + _LANE}" height="{len(rows) * _ROW}"'
    return f'<svg {size} aria-hidden="true">{"".join(shapes)}</svg>'


def _graph(headings: dict[str, int], rows: Sequence[_Row]) -> str:
    head = "".join(f'<th style="width:{width}%">{name}</th>' for name, width in headings.items())
    body = "\n".join(f'<tr class="{_kind(row.result)}">{"".join(row.cells)}</tr>' for row in rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="graph">{_drawing(rows)}{table}</div>'


def _before(graph: Graph) -> list[_Row]:
    """A row for each input, and for each source op that depends on one."""
    results, rows = Results(graph), list[_Row]()
    sources: dict[Node, set[int]] = {}
    for node in dict.fromkeys([*graph.inputs, *graph.nodes]):
        sources[node] = set().union(*(sources[operand] for operand in node.inputs))
        if node in graph.inputs or (node in results.keys and node in results.computed):
            origin = node.origin
            cells = (
                _cell(origin.op or "input"),
                _cell(origin.module or origin.location, "path"),
                _cell(node.type),
            )
            rows.append(_Row(str(node.type), sorted(sources[node]), cells))
            sources[node] = {len(rows) - 1}
    return rows


def _after(report: Report, timing: Timing, validation: Validation) -> list[_Row]:
    layers = {layer.name: layer for layer in validation.layers}
    slowest, rows = max(timing.kernels, default=0) or 1, []
    for kernel, seconds in zip(report.kernels, timing.kernels, strict=True):
        layer = next((layers[name] for name in reversed(kernel.sources) if name in layers), None)
        errors = [_cell("")] * 3
        if layer is not None:
            errors = [
                _cell("")
                if snr is None
                else _bar("exact" if math.isinf(snr) else f"{snr:.0f} dB", 1 - snr / 60, "noise")
                for snr in (layer.snr, layer.float_snr)
            ]
            errors.append(_cell("" if layer.clipped is None else f"{layer.clipped:.2%}", "number"))
        cells = [
            _cell(kernel.name),
            _cell(kernel.place, "path"),
            _cell(kernel.result),
            _cell(kernel.schedule),
        ]
        rows.append(
            _Row(
                kernel.result,
                kernel.operands,
                [*cells, _bar(f"{seconds * 1e3:.3f}", seconds / slowest), *errors],
            )
        )
    return rows


def _items(entries: Sequence[str], otherwise: str) -> str:
    return (
        f"<ul>{''.join(f'<li>{_text(x)}</li>' for x in entries)}</ul>"
        if entries
        else f"<p>{otherwise}</p>"
    )


def render(title: str, graph: Graph, report: Report, timing: Timing, validation: Validation) -> str:
    before, after = _before(graph), _after(report, timing, validation)
    figures = {
        "ms a call": f"{timing.call * 1e3:.3g}",
        "source ops": len(before) - len(graph.inputs),
        "kernels": len(after),
        "chains folded": f"{len(report.folded)} of {len(report.folded) + len(report.unfolded)}",
        "bytes of scratch": f"{report.arena_bytes:,}",
        "validation": "ok" if validation.ok else "MISMATCH",
    }
    columns = {
        "Kernel": 21,
        "Layer": 19,
        "Result": 15,
        "Schedule": 19,
        "ms": 8,
        "To source": 7,
        "To float": 6,
        "Clipped": 5,
    }
    return Template(resources.files(__package__).joinpath("page.html").read_text()).substitute(
        title=_text(title),
        figures="".join(
            f"<div><b>{_text(value)}</b>{name}</div>" for name, value in figures.items()
        ),
        method=_text(validation.method),
        findings=_items(
            [*validation.differences, *validation.notes], "Every op keeps its promise."
        ),
        unfolded=_items([f"{x} ({x.location}): {x.reason}" for x in report.unfolded], "None."),
        after=_graph(columns, after),
        before=_graph({"Op": 25, "Layer": 50, "Result": 25}, before),
    )
